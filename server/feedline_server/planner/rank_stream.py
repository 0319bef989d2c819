"""One rank's share of a stream. It gives the order of `Distribute.iterate`."""

from collections.abc import Callable

import numpy as np

from feedline_protocol.courses import RankCourse
from feedline_protocol.operators.picking import picked
from feedline_protocol.operators.trainers import Distribute
from feedline_protocol.plan import Node
from feedline_protocol.refs import Refs
from feedline_protocol.wanted import Wanted
from feedline_server.planner.stream import STRIDE, Backlog, Stream


class RankStream(Stream):
    def __init__(self, node: Distribute, lower: Callable[[Node], Stream]) -> None:
        super().__init__(lower(node.input))
        self._node, self._lower, self._source = node, lower, self.inputs[0]
        self._course = node.course or RankCourse(0, node.input)
        self._arrived, self._seen = Backlog(), self._course.first
        self._early: Refs | None = None  # the first round, for padding
        self._again: Stream | None = None  # or, after a resume, the one element that pads

    def pull(self, limit: int) -> Refs | None:
        node = self._node
        most = min(limit, STRIDE // node.parts + 1)
        least = self._course.least if self._seen == self._course.first else 0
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
        if not self._course.first:
            return node.flagged((self._early or rest)[np.array([position])], False)
        if self._again is None:
            self._again = self._lower(picked(self._course.whole_input, Wanted.only(np.array([position]))))
            self.inputs.append(self._again)
        refs = self._again.pull(1)
        self.ended = refs is not None or self._again.ended
        return refs and node.flagged(refs, False)

    def close(self) -> None:
        super().close()
        self._arrived, self._early = Backlog(), None
