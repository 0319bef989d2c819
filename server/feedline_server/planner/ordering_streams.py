"""Streams that reorder or divide references: a shuffle buffer, and one rank's share."""

from collections.abc import Callable

import numpy as np

from feedline_engine.operators.ordering import Shuffle
from feedline_engine.operators.picking import picked
from feedline_engine.operators.trainers import Distribute
from feedline_engine.order.index_set import IndexSet
from feedline_engine.order.permutation import permute
from feedline_engine.order.resume_states import RankResumeState
from feedline_engine.plan import Node
from feedline_protocol.hashing import Pass, mix_all
from feedline_protocol.refs import Refs, join
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import STRIDE, Backlog, Stream

_STEPS_PER_TURNOVER = 16  # a step copies the whole buffer, so it waits for this part of a new one


class ShuffleStream(Stream):
    def __init__(self, node: Shuffle, reading: Pass, source: Stream, scope: Scope) -> None:
        super().__init__(source)
        self._salt, self._source, self._scope = int(node.order_salt(reading)), source, scope
        self._resume_state = node.resume_state
        self._size = len(node.resume_state.order) if node.resume_state else node.buffer_size
        self._buffer: Refs | None = None
        self._arrived, self._ready = Backlog(), Backlog()
        self._turn = node.resume_state.turn if node.resume_state else 0
        self._drained = False

    def remaining(self) -> int | None:
        left = 0 if self._drained else self._source.remaining()
        held = len(self._arrived) + len(self._ready) + (len(self._buffer) if self._buffer else 0)
        return None if left is None else left + held

    def pull(self, limit: int) -> Refs | None:
        if not self._drained:
            self._advance(limit)
        refs = self._ready.take(limit)
        self.ended = self._drained and not self._ready
        return refs

    def close(self) -> None:
        super().close()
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
        if self._source.ended:
            self._drain()

    def _fill_buffer(self) -> None:
        goal = len(self._arrived) + STRIDE
        self._arrived.fill(self._source, min(goal, self._size or goal))
        if len(self._arrived) == self._size or self._source.ended:
            self._buffer = self._arrived.take(len(self._arrived))
            if self._buffer is not None and (resume_state := self._resume_state):
                lead, slots = resume_state.order[: resume_state.lead], resume_state.order[resume_state.lead :]
                self._ready.add(self._buffer[lead])
                self._buffer, self._drained = (self._buffer[slots], False) if len(slots) else (None, True)
        elif len(self._arrived) == goal:
            self._scope.unfinished = True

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
        self._exchange()
        if self._buffer is not None:
            size = len(self._buffer)
            self._ready.add(self._buffer[permute(np.arange(size), size, self._salt)])
        self._buffer, self._drained = None, True


class RankStream(Stream):
    def __init__(self, node: Distribute, lower: Callable[[Node], Stream]) -> None:
        super().__init__(lower(node.input))
        self._node, self._lower, self._source = node, lower, self.inputs[0]
        self._resume_state = node.resume_state or RankResumeState(0, node.input)
        self._arrived, self._seen = Backlog(), self._resume_state.first
        self._early: Refs | None = None  # the first round, for padding
        self._again: Stream | None = None  # or, after a resume, the one element that pads

    def pull(self, limit: int) -> Refs | None:
        node = self._node
        most = min(limit, STRIDE // node.parts + 1)
        least = self._resume_state.least if self._seen == self._resume_state.first else 0
        self._arrived.fill(self._source, max(least, most * node.parts))
        if len(self._arrived) < least:
            self.ended = self._source.ended
            return None
        if (dealt := self._arrived.take(min(most, len(self._arrived) // node.parts) * node.parts)) is None:
            return self._last_round() if self._source.ended and not self.ended else None
        if not self._seen and node.remainder != "drop":
            self._early = dealt[np.arange(node.parts)]
        self._seen += len(dealt)
        self.ended = self._source.ended and (
            not self._arrived or (len(self._arrived) < node.parts and node.remainder == "drop")
        )
        return node.flagged(
            dealt if node.parts == 1 else dealt[np.arange(node.part, len(dealt), node.parts)], True
        )

    def _last_round(self) -> Refs | None:
        node, left = self._node, len(self._arrived)
        if left and not self._seen and node.remainder == "drop":
            raise node.too_few(left)
        position, rest = node.padding(self._seen + left, left), self._arrived.peek(left)
        self.ended = True
        if position is None or rest is None:
            return None
        if node.part < left:
            return node.flagged(rest[np.array([node.part])], True)
        if not self._resume_state.first:
            return node.flagged((self._early or rest)[np.array([position])], False)
        if self._again is None:
            self._again = self._lower(
                picked(self._resume_state.whole_input, IndexSet.only(np.array([position])))
            )
            self.inputs.append(self._again)
        refs = self._again.pull(1)
        self.ended = refs is not None or self._again.ended
        return refs and node.flagged(refs, False)

    def close(self) -> None:
        super().close()
        self._arrived, self._early = Backlog(), None
