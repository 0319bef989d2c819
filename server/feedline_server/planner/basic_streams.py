"""Streams that keep their input's order."""

from collections.abc import Callable

import numpy as np

from feedline_protocol.hashing import Pass
from feedline_protocol.kinds import Elementwise
from feedline_protocol.operators.batching import Batch
from feedline_protocol.operators.ordering import Repeat, Slice
from feedline_protocol.plan import INFINITE, Node
from feedline_protocol.refs import Applied, Grouped, Positions, Refs
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import STRIDE, Backlog, Stream


class PositionStream(Stream):
    """An indexed node. Workers do its arithmetic, so a task costs the coordinator the same at any size."""

    def __init__(self, node: Node, reading: Pass, total: int) -> None:
        super().__init__()
        self._node, self._reading, self._total, self._position = node, reading, total, 0
        self.ended = total == 0

    def remaining(self) -> int | None:
        return None if self._total == INFINITE else self._total - self._position

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        start = self._position
        self._position += min(limit, self.remaining() or limit)
        self.ended = self.remaining() == 0
        return Positions(self._node.id, range(start, self._position), self._reading)


class AppliedStream(Stream):
    def __init__(self, node: Elementwise, source: Stream) -> None:
        super().__init__(source)
        self._node, self._source, self._position = node, source, 0

    def remaining(self) -> int | None:
        return self._source.remaining()

    def pull(self, limit: int) -> Refs | None:
        refs = self._source.pull(limit)
        self.ended = self._source.ended
        if refs is None:
            return None
        start, self._position = self._position, self._position + len(refs)
        return Applied(self._node.id, refs, np.arange(start, self._position) if self._node.numbered else None)


class BatchStream(Stream):
    def __init__(self, node: Batch, source: Stream) -> None:
        super().__init__(source)
        self._node, self._source, self._members = node, source, Backlog()

    def remaining(self) -> int | None:
        left = self._source.remaining()
        return None if left is None else -(-(left + len(self._members)) // self._node.size)

    def pull(self, limit: int) -> Refs | None:
        size = self._node.size
        self._members.fill(self._source, limit * size)
        count = min(len(self._members), limit * size)
        if self._node.drop_remainder or not self._source.ended:
            count -= count % size
        members = self._members.take(count)
        self.ended = self._source.ended and len(self._members) < (size if self._node.drop_remainder else 1)
        if members is None:
            return None
        return Grouped(self._node.id, members, np.append(np.arange(0, count, size), count))


class SliceStream(Stream):
    def __init__(self, node: Slice, source: Stream, scope: Scope) -> None:
        super().__init__(source)
        self._node, self._source, self._scope = node, source, scope
        self._seen, self._wanted = 0, node.start  # the input's position, and the next one to keep
        self._check_end()

    def remaining(self) -> int | None:
        left = self._source.remaining()
        stops = [
            stop
            for stop in (self._node.stop, None if left is None else self._seen + left)
            if stop is not None
        ]
        return len(range(self._wanted, min(stops), self._node.step)) if stops else None

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        step, limit = self._node.step, min(limit, self.remaining() or limit)
        refs = self._source.pull(min(STRIDE, self._wanted - self._seen + (limit - 1) * step + 1))
        kept = None
        if refs is not None:
            first = self._wanted - self._seen
            self._seen += len(refs)
            if first < len(refs):
                kept = refs[first:] if step == 1 else refs[np.arange(first, len(refs), step)]
                self._wanted += len(kept) * step
            else:
                self._scope.unfinished = True
        self._check_end()
        return kept

    def _check_end(self) -> None:
        if self._source.ended or self.remaining() == 0:
            self.close()


class RepeatStream(Stream):
    def __init__(self, node: Repeat, open_pass: Callable[[int], Stream], scope: Scope) -> None:
        super().__init__()
        self._node, self._open_pass, self._scope = node, open_pass, scope
        self._passes = node.passes()
        self._pass_was_empty = False
        self._next_pass()

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        refs = self.inputs[0].pull(limit)
        self._pass_was_empty &= refs is None
        if self.inputs[0].ended:
            self.inputs.pop().close()
            self._next_pass()
            self._scope.unfinished = True
        return refs

    def _next_pass(self) -> None:
        number = next(self._passes, None)
        if number is None or (self._pass_was_empty and self._node.times is None):
            self.ended = True
        else:
            self.inputs.append(self._open_pass(number))
            self._pass_was_empty = True
