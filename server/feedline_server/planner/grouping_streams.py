"""Streams that form groups other than plain batches."""

from itertools import chain

import numpy as np

from feedline_engine.kinds import GroupingByValue
from feedline_engine.operators.windowing import Window
from feedline_engine.order.groupers import Group
from feedline_protocol.elements.collate import objects
from feedline_protocol.hashing import Pass
from feedline_protocol.refs import Grouped, Refs, Stored
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import STRIDE, Backlog, Stream

_ROWS_PER_PULL = 1 << 14


class GroupedByValueStream(Stream):
    """Runs a node's Arranger over the measures that its stage reports."""

    def __init__(self, node: GroupingByValue, measured: Stream, reading: Pass, scope: Scope) -> None:
        super().__init__(measured)
        self._node, self._source, self._scope = node, measured, scope
        self._grouper = node.resumed_grouper(reading, scope.skip)
        self._ready = Backlog()

    def pull(self, limit: int) -> Refs | None:
        if len(self._ready) < limit and self.inputs:
            self._add(self._group())
        refs = self._ready.take(limit)
        self.ended = not self.inputs and not self._ready
        return refs

    def _group(self) -> list[Group]:
        groups, grouper = [], self._grouper
        if isinstance(rows := self._source.pull(_ROWS_PER_PULL), Stored):
            rows = rows.row_by_row()
            assert rows.holds is not None and rows.measures is not None
            handles = zip(rows.addresses.tolist(), rows.rows.tolist(), rows.holds, strict=True)
            for handle, measure in zip(handles, rows.measures, strict=True):
                groups += grouper.offer(handle, measure)
                if grouper.stopped:
                    break
            self._scope.unfinished = True
        if grouper.stopped or self._source.ended:
            self.inputs.pop().close()
            groups += grouper.finish()
        return groups

    def _add(self, groups: list[Group]) -> None:
        if groups:
            members, numbers = zip(*groups, strict=True)
            addresses, rows, holds = zip(*chain.from_iterable(members), strict=True)
            stored = Stored(np.array(addresses), np.array(rows), None, objects(list(holds)))
            self._ready.add(
                Grouped(self._node.id, stored, np.cumsum([0, *map(len, members)]), np.array(numbers))
            )


class WindowStream(Stream):
    def __init__(self, node: Window, source: Stream, scope: Scope) -> None:
        super().__init__(source)
        self._node, self._source, self._scope = node, source, scope
        self._held = Backlog()  # from the start of the next window
        self._gap = 0  # elements before that start, which are yet to be passed over

    def pull(self, limit: int) -> Refs | None:
        node = self._node
        if self._gap and (passed := self._source.pull(min(self._gap, STRIDE))) is not None:
            self._gap -= len(passed)
            self._scope.unfinished = True
        if not self._gap:
            self._held.fill(self._source, min((limit - 1) * node.shift, STRIDE) + node.span)
        whole_only = node.drop_remainder or not self._source.ended
        count, windows = min(limit, node.windows_in(len(self._held), whole_only)), None
        if count and (held := self._held.take(len(self._held))) is not None:
            members, bounds = node.members(np.arange(count), len(held))
            windows = Grouped(node.id, held[members], bounds)
            self._held.add(held[np.arange(count * node.shift, len(held))])
            self._gap = max(0, count * node.shift - len(held))
        self.ended = self._source.ended and not node.windows_in(len(self._held), node.drop_remainder)
        return windows
