"""Streams that gather references into groups, or deal them out among ranks."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from feedline_engine.kinds import GroupingByValue
from feedline_engine.operators.batching import Batch
from feedline_engine.operators.picking import picked
from feedline_engine.operators.trainers import Distribute
from feedline_engine.operators.windowing import Window
from feedline_engine.order.groupers import Group
from feedline_engine.order.index_set import IndexSet
from feedline_engine.order.resume_states import RankResumeState
from feedline_engine.plan import Node
from feedline_protocol.elements.collate import objects
from feedline_protocol.hashing import Pass
from feedline_protocol.refs import Grouped, Refs, Stored
from feedline_server.planner.compacting import Compactor
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import STRIDE, Backlog, Stream

_ROWS_PER_PULL = 1 << 14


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


class GroupedByValueStream(Stream):
    """Runs a node's Grouper over the measures that its stage reports."""

    def __init__(self, node: GroupingByValue, measured: Stream, pass_: Pass, scope: Scope) -> None:
        super().__init__(measured)
        self._node, self._source, self._scope = node, measured, scope
        self._grouper = node.resumed_grouper(pass_, scope.skip)
        self._ready, self._compactor = Backlog(), Compactor(node, scope)

    def pull(self, limit: int) -> Refs | None:
        self._compactor.collect()
        if len(self._ready) < limit and self.inputs:
            self._add(self._group())
            if self.inputs and self._compactor.is_due:
                self._compact()
        refs = self._ready.take(limit)
        self.ended = not self.inputs and not self._ready
        return refs

    def _group(self) -> list[Group]:
        groups, grouper = [], self._grouper
        if isinstance(rows := self._source.pull(_ROWS_PER_PULL), Stored):
            assert rows.measures is not None
            for handle, measure in zip(_handles_of(rows), rows.measures, strict=True):
                groups += grouper.offer(handle, measure)
                if grouper.stopped:
                    break
            self._scope.needs_another_pull = True
        if grouper.stopped or self._source.ended:
            self.inputs.pop().close()
            self._compactor.close()
            groups += grouper.finish()
        return groups

    def _add(self, groups: list[Group]) -> None:
        if groups:
            members, numbers = zip(*groups, strict=True)
            bounds = np.cumsum([0, *map(len, members)])
            self._ready.add(Grouped(self._node.id, _rows_of(chain(*members)), bounds, np.array(numbers)))

    def _compact(self) -> None:
        """Move the waiting rows, since those of a rare bucket would each keep a whole segment for long."""
        waiting, _ = self._grouper.save()
        moved = self._compactor.compacted(_rows_of(waiting))
        assert isinstance(moved, Stored)
        for handle, new in zip(waiting, _handles_of(moved), strict=True):
            handle[:] = new

    def close(self) -> None:
        super().close()
        self._compactor.close()


def _handles_of(rows: Stored) -> Iterator[list[Any]]:
    """Give each row's address, number and segment, in a list so that the row can move while a grouper has it."""
    rows = rows.row_by_row()
    assert rows.holds is not None
    return map(list, zip(rows.addresses.tolist(), rows.rows.tolist(), rows.holds, strict=True))


def _rows_of(handles: Iterable[list[Any]]) -> Stored:
    addresses, rows, holds = list(zip(*handles, strict=True)) or ((), (), ())
    return Stored(np.array(addresses, np.int64), np.array(rows, np.int64), None, objects(list(holds)))


class WindowStream(Stream):
    def __init__(self, node: Window, source: Stream, scope: Scope) -> None:
        super().__init__(source)
        self._node, self._source, self._scope = node, source, scope
        self._held = Backlog()  # The references from the start of the next window.
        self._gap = 0  # So many elements before that start are yet to be skipped.

    def pull(self, limit: int) -> Refs | None:
        node = self._node
        if self._gap and (passed := self._source.pull(min(self._gap, STRIDE))) is not None:
            self._gap -= len(passed)
            self._scope.needs_another_pull = True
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


class RankStream(Stream):
    """Gives one rank's elements of `distribute`."""

    def __init__(self, node: Distribute, lower: Callable[[Node], Stream]) -> None:
        super().__init__(lower(node.input))
        self._node, self._lower, self._source = node, lower, self.inputs[0]
        self._state = node.resume_state or RankResumeState(0, node.input)
        self._arrived, self._seen = Backlog(), self._state.first
        self._early: Refs | None = None  # The first round, which padding repeats.
        self._again: Stream | None = None  # After a resume, this reads the one padding element again.

    def pull(self, limit: int) -> Refs | None:
        node = self._node
        most = min(limit, STRIDE // node.parts + 1)
        least = self._state.least if self._seen == self._state.first else 0
        self._arrived.fill(self._source, max(least, most * node.parts))
        if len(self._arrived) < least:
            self.ended = self._source.ended
            return None
        rounds = min(most, len(self._arrived) // node.parts)
        if (dealt := self._arrived.take(rounds * node.parts)) is None:
            return self._last_round() if self._source.ended and not self.ended else None
        if not self._seen and node.remainder != "drop":
            self._early = dealt[np.arange(node.parts)]
        self._seen += len(dealt)
        least_for_a_round = node.parts if node.remainder == "drop" else 1
        self.ended = self._source.ended and len(self._arrived) < least_for_a_round
        own = dealt if node.parts == 1 else dealt[np.arange(node.part, len(dealt), node.parts)]
        return node.flagged(own, True)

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
        if not self._state.first:
            return node.flagged((self._early or rest)[np.array([position])], False)
        if self._again is None:
            self._again = self._lower(picked(self._state.whole_input, IndexSet.only(np.array([position]))))
            self.inputs.append(self._again)
        refs = self._again.pull(1)
        self.ended = refs is not None or self._again.ended
        return refs and node.flagged(refs, False)

    def close(self) -> None:
        super().close()
        self._arrived, self._early = Backlog(), None
