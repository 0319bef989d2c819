"""Streams that pass on some or all of their input's references, in order."""

import numpy as np

from feedline_engine.kinds import Elementwise
from feedline_engine.operators.picking import Counted
from feedline_engine.order.index_set import EVERYTHING, IndexSet
from feedline_engine.plan import Node
from feedline_protocol.hashing import Pass, mix_all
from feedline_protocol.refs import Applied, Positions, Refs, Relabelled
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import STRIDE, OneToOneStream, Stream


class PositionStream(Stream):
    """The positions of an indexed node. Workers locate them, so a task of any size costs the coordinator the same."""

    def __init__(self, node: Node, pass_: Pass, wanted: IndexSet = EVERYTHING) -> None:
        super().__init__()
        self._node, self._pass, self._given = node, pass_, 0
        self._wanted = wanted.before(node.cardinality) if node.cardinality >= 0 else wanted
        self._total = self._wanted.count
        self.ended = self._total == 0

    def remaining(self) -> int | None:
        return None if self._total is None else self._total - self._given

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        first = self._given
        self._given += limit if self._total is None else min(limit, self._total - first)
        self.ended = self._given == self._total
        return Positions(self._node.id, self._wanted.run(first, self._given), self._pass)


class AppliedStream(OneToOneStream):
    def __init__(self, node: Elementwise, source: Stream) -> None:
        super().__init__(source)
        self._node = node

    def made_of(self, refs: Refs, first: int) -> Refs:
        node = self._node
        if not node.numbered and not node.sequential:
            return Applied(node.id, refs)
        return Applied(node.id, refs, node.numbering.at(np.arange(first, first + len(refs))))


class CountedStream(OneToOneStream):
    def __init__(self, node: Counted, source: Stream, scope: Scope) -> None:
        super().__init__(source)
        self._node, self._scope, self.gives_stored_rows = node, scope, source.gives_stored_rows

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        refs = super().pull(limit)
        if self.ended:
            self._node.report(self._scope.progress_events, self.given)
        return refs


class PickStream(Stream):
    def __init__(self, wanted: IndexSet, source: Stream, scope: Scope) -> None:
        super().__init__(source)
        self._wanted, self._source, self._scope = wanted, source, scope
        self._seen = self._given = 0
        self.gives_stored_rows = source.gives_stored_rows
        self._check_end()

    def remaining(self) -> int | None:
        left = self._source.remaining()
        total = self._wanted.count if left is None else self._wanted.count_before(self._seen + left)
        return None if total is None else total - self._given

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        last = self._wanted.nth(self._given + min(limit, self.remaining() or limit) - 1)
        refs = self._source.pull(min(STRIDE, last + 1 - self._seen))
        kept = None
        if refs is not None:
            rows = self._wanted.rows_in(self._seen, len(refs))
            self._seen += len(refs)
            if isinstance(rows, slice) or len(rows):
                kept = refs[rows]
                self._given += len(kept)
            else:
                self._scope.needs_another_pull = True
        self._check_end()
        return kept

    def _check_end(self) -> None:
        if self._source.ended or self.remaining() == 0:
            self.close()


class RenumberedStream(OneToOneStream):
    """Presents rows as the records of `node`, from number `start`."""

    def __init__(self, node: Node, source: Stream, pass_: Pass, start: int = 0) -> None:
        super().__init__(source)
        self._node, self._pass, self._start = node, pass_, start

    def made_of(self, refs: Refs, first: int) -> Refs:
        records = np.arange(len(refs)) + (self._start + first)
        return Relabelled(refs, mix_all(self._pass.keys, records), self._node.id, records)


class DiscardStream(OneToOneStream):
    """Gives a placeholder for each of its source's references, which are then never made."""

    def __init__(self, node: Node, source: Stream) -> None:
        super().__init__(source)
        self._node = node

    def made_of(self, refs: Refs, first: int) -> Refs:
        return Positions(self._node.id, range(len(refs)), Pass(0, 0))
