"""Streams that hold references back, to reorder them."""

from dataclasses import replace

import numpy as np

from feedline_engine.operators.ordering import BlockShuffle, Reordering, Shuffle
from feedline_engine.order.permutation import permute
from feedline_protocol.hashing import Pass, mix_all
from feedline_protocol.refs import Refs, Relabelled, Stored, join
from feedline_server.planner.compacting import Compactor
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import STRIDE, Backlog, Stream

_STEPS_PER_TURNOVER = 16  # A step copies the whole buffer, so it waits for 1/16 of a buffer of new elements.


class ShuffleStream(Stream):
    """Gives the order of `Shuffle.iterate`, but exchanges many references with the buffer at once."""

    def __init__(self, node: Shuffle, pass_: Pass, source: Stream, scope: Scope) -> None:
        super().__init__(source)
        self._salt, self._source, self._scope = int(node.order_salt(pass_)), source, scope
        self._state = node.resume_state
        self._size = len(node.resume_state.order) if node.resume_state else node.buffer_size
        self._buffer: Refs | None = None
        self._arrived, self._ready = Backlog(), Backlog()
        self._turn = node.resume_state.turn if node.resume_state else 0
        self._drained = False
        self._compactor = Compactor(node, scope)

    def remaining(self) -> int | None:
        left = 0 if self._drained else self._source.remaining()
        held = len(self._arrived) + len(self._ready) + (len(self._buffer) if self._buffer else 0)
        return None if left is None else left + held

    def pull(self, limit: int) -> Refs | None:
        if not self._drained:
            self._compactor.collect()
            self._advance(limit)
        refs = self._ready.take(limit)
        self.ended = self._drained and not self._ready
        return refs

    def close(self) -> None:
        super().close()
        self._compactor.close()
        self._buffer, self._arrived, self._ready, self._drained = None, Backlog(), Backlog(), True

    def _advance(self, limit: int) -> None:
        if self._buffer is None:
            self._fill_buffer()
        if self._buffer is not None:
            step = max(1, len(self._buffer) // _STEPS_PER_TURNOVER)
            short = len(self._ready) < limit
            # While earlier output lasts, the input moves at its pace.
            wanted = max(step, limit) if short else min(len(self._arrived) + limit, max(step, limit))
            self._arrived.fill(self._source, wanted)
            if short and len(self._arrived) >= step:
                self._exchange()
                self._buffer = self._compactor.compacted(self._buffer)
        if self._source.ended:
            self._drain()

    def _fill_buffer(self) -> None:
        goal = len(self._arrived) + STRIDE
        self._arrived.fill(self._source, min(goal, self._size or goal))
        if len(self._arrived) == self._size or self._source.ended:
            self._buffer = self._arrived.take(len(self._arrived))
            if self._buffer is not None and (state := self._state):
                lead, slots = state.order[: state.lead], state.order[state.lead :]
                self._ready.add(self._buffer[lead])
                self._buffer = self._buffer[slots] if len(slots) else None
                self._drained = self._buffer is None
        elif len(self._arrived) == goal:
            self._scope.needs_another_pull = True

    def _exchange(self) -> None:
        arrivals = self._arrived.take(len(self._arrived))
        if arrivals is None or self._buffer is None:
            return
        size, count = len(self._buffer), len(arrivals)
        slots = (mix_all(self._salt, np.arange(self._turn, self._turn + count)) % size).astype(np.int64)
        self._turn += count
        # Number the buffer's elements, then the arrivals. Each arrival evicts the last one to use its slot.
        by_slot = np.argsort(slots, kind="stable")
        follows = slots[by_slot[1:]] == slots[by_slot[:-1]]
        evicted = slots.copy()
        evicted[by_slot[1:][follows]] = size + by_slot[:-1][follows]
        staying, last = np.arange(size), by_slot[np.append(~follows, True)]
        staying[slots[last]] = size + last
        everything = join([self._buffer, arrivals])
        self._ready.add(everything[evicted])
        self._buffer = everything[staying]

    def _drain(self) -> None:
        self._compactor.close()
        self._exchange()
        if self._buffer is not None:
            size = len(self._buffer)
            self._ready.add(self._buffer[permute(np.arange(size), size, self._salt)])
        self._buffer, self._drained = None, True


class BlockShuffleStream(Stream):
    """Gives one block while it gathers the next, at the same pace."""

    gives_stored_rows = True

    def __init__(self, node: BlockShuffle, pass_: Pass, source: Stream, scope: Scope) -> None:
        super().__init__(source)
        self._node, self._pass, self._source, self._scope = node, pass_, source, scope
        self._arrived, self._arrived_bytes = Backlog(), 0
        self._block: Refs | None = None
        self._number = (node.resume_state.first if node.resume_state else 0) - 1
        self._given = 0

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        self._gather(self._node.most_records if self._block is None else self._given + limit)
        if self._block is None and not self._start_block():
            return None
        assert self._block is not None
        length, first = len(self._block), self._given
        self._given = min(length, first + limit)
        refs = self._block[self._node.order(np.arange(first, self._given), length, self._number, self._pass)]
        if self._given == length:
            self._block = None
            self.ended = self._source.ended and not self._arrived
        return refs

    def _is_complete(self) -> bool:
        return len(self._arrived) >= self._node.most_records or self._arrived_bytes >= self._node.most_bytes

    def _gather(self, most: int) -> None:
        while not self._is_complete() and (missing := most - len(self._arrived)) > 0:
            # The sizes so far say how many more will fit, so that little is taken beyond the block.
            each = self._arrived_bytes // len(self._arrived) if self._arrived else self._node.most_bytes
            fitting = (self._node.most_bytes - self._arrived_bytes) // each + 1
            rows = self._source.pull(min(fitting, missing, STRIDE))
            if not isinstance(rows, Stored):
                return
            assert rows.measures is not None
            self._arrived.add(rows)
            self._arrived_bytes += int(rows.measures.sum())

    def _start_block(self) -> bool:
        if not self._is_complete() and not self._source.ended:
            return False
        if not isinstance(rows := self._arrived.peek(self._node.most_records), Stored):
            self.ended = True
            return False
        assert rows.measures is not None
        length = min(len(rows), int(rows.measures.cumsum().searchsorted(self._node.most_bytes)) + 1)
        self._arrived_bytes -= int(rows.measures[:length].sum())
        self._block = replace(rows[:length], measures=None)
        self._arrived.take(length)
        # Copying the remaining references lets go of the block's segments.
        if (rest := self._arrived.take(len(self._arrived))) is not None:
            self._arrived.add(rest[np.arange(len(rest))])
        self._number, self._given = self._number + 1, 0
        if state := self._node.resume_state:
            state.report_block(self._scope.progress_events, length)
        return True

    def close(self) -> None:
        super().close()
        self._arrived, self._block = Backlog(), None


class ReorderingStream(Stream):
    """Gathers whole spans of its input, and then gives their outputs."""

    def __init__(self, node: Reordering, source: Stream, pass_: Pass, scope: Scope) -> None:
        super().__init__(source)
        self._node, self._source, self._pass, self._scope = node, source, pass_, scope
        self._arrived = Backlog()
        self._spans: Refs | None = None  # The spans that are being given. They end at input position `_stop`.
        self._stop = self._given = 0

    def remaining(self) -> int | None:
        left = 0 if self._source.ended else self._source.remaining()
        if left is None:
            return None
        return self._node.outputs_after(self._stop + len(self._arrived) + left) - self._given

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        if self._given == self._node.outputs_after(self._stop):
            self._gather(limit)
        positions = np.arange(self._given, min(self._given + limit, self._node.outputs_after(self._stop)))
        self._given += len(positions)
        self.ended = self._source.ended and not self.remaining()
        if self._spans is None or not len(positions):
            return None
        chosen, keys = self._node.select(positions, self._stop, self._pass)
        refs = self._spans[chosen - (self._stop - len(self._spans))]
        return refs if keys is None else Relabelled(refs, keys)

    def _gather(self, limit: int) -> None:
        length, goal = self._node.span_length(), len(self._arrived) + STRIDE
        if length:
            goal = min(goal, length * -(-limit // self._node.output_count(length)))
        self._arrived.fill(self._source, goal)
        count = len(self._arrived)
        if not self._source.ended:
            count = count - count % length if length else 0
        self._spans, self._stop = self._arrived.take(count), self._stop + count
        self._scope.needs_another_pull |= len(self._arrived) == goal  # A long span takes several turns.

    def close(self) -> None:
        super().close()
        self._arrived, self._spans = Backlog(), None
