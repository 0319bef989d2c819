"""A shuffle buffer of references. It gives the order of `Shuffle.iterate`, many elements at a step."""

import numpy as np

from feedline_protocol.hashing import Pass, mix_all
from feedline_protocol.operators.ordering import Shuffle
from feedline_protocol.permutation import permute
from feedline_protocol.refs import Refs, join
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import STRIDE, Backlog, Stream

_STEPS_PER_TURNOVER = 16  # a step copies the whole buffer, so it waits for this part of a new one


class ShuffleStream(Stream):
    def __init__(self, node: Shuffle, reading: Pass, source: Stream, scope: Scope) -> None:
        super().__init__(source)
        self._salt, self._source, self._scope = int(node.order_salt(reading)), source, scope
        self._course = node.course
        self._size = len(node.course.order) if node.course else node.buffer_size
        self._buffer: Refs | None = None
        self._arrived, self._ready = Backlog(), Backlog()
        self._turn = node.course.turn if node.course else 0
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
            if self._buffer is not None and (course := self._course):
                lead, slots = course.order[: course.lead], course.order[course.lead :]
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
