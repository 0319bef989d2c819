"""Moving the last rows out of nearly empty segments, since one waiting row keeps its whole segment allocated."""

from dataclasses import replace
from functools import partial

import numpy as np

from feedline_engine.plan import Node
from feedline_protocol.refs import Refs, Stored, leaves, with_leaves
from feedline_server.planner.scope import Scope
from feedline_server.planner.storing import StoredStream, StoringStage
from feedline_server.planner.stream import STRIDE, Backlog, QueueStream

# A shuffle buffer then holds about twice its own size, and a third as many rows are copied as are made.
_SPARSE = 1 / 4
_LEAST_BYTES = 16 << 20  # Less than this is not worth a task.


class _CopyingStage(StoringStage):
    def made_nodes(self) -> list[Node]:
        return []


class Compactor:
    """Has workers copy the rows that one operator holds in sparse segments, and then swaps the copies in."""

    def __init__(self, node: Node, scope: Scope) -> None:
        self._node, self._scope = node, scope
        self._queue, self._copies = QueueStream(), Backlog()
        self._stream: StoredStream | None = None
        self._moving: Stored | None = None
        self._next_look = _LEAST_BYTES

    def collect(self) -> None:
        """Take the copies that are ready, so that more can be made."""
        if self._stream and self._moving is not None:
            self._copies.fill(self._stream, min(len(self._moving), len(self._copies) + STRIDE))

    @property
    def is_due(self) -> bool:
        """Whether `compacted` has anything to do."""
        if self._moving is None:
            return self._scope.made_bytes >= self._next_look
        return len(self._copies) == len(self._moving)

    def compacted(self, held: Refs) -> Refs:
        """Return references to the same elements, and begin to copy those that are now in sparse segments."""
        if self._moving is not None and self.is_due:
            copies = self._copies.take(len(self._moving))
            assert isinstance(copies, Stored)
            held = with_leaves(held, partial(_swapped, self._moving, copies.row_by_row()))
            self._moving = None
        if self._moving is None and self.is_due:
            self._next_look = self._scope.made_bytes + _LEAST_BYTES
            if (sparse := _in_sparse_segments(held)) is not None:
                self._move(sparse)
        return held

    def _move(self, rows: Stored) -> None:
        if not self._stream:
            self._stream = StoredStream(_CopyingStage(self._scope, self._node, self._queue))
            self._stream.stage.unordered = False
        self._moving = rows
        self._queue.waiting.add(rows)
        self._scope.agenda.add(self._stream.stage)

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._queue, self._copies, self._stream, self._moving = QueueStream(), Backlog(), None, None


def _in_sparse_segments(held: Refs) -> Stored | None:
    """Return the rows that are worth moving, in the order in which they lie."""
    parts = [replace(leaf.row_by_row(), measures=None) for leaf in leaves(held) if isinstance(leaf, Stored)]
    if not parts:
        return None
    rows = Stored._join(parts)
    assert rows.holds is not None
    _, first, which, counts = np.unique(
        rows.addresses, return_index=True, return_inverse=True, return_counts=True
    )
    segments = rows.holds[first]
    sparse = counts < _SPARSE * np.array([segment.movable_rows for segment in segments])
    if sum(segment.size for segment in segments[sparse]) < _LEAST_BYTES:
        return None
    (chosen,) = sparse[which].nonzero()
    return rows[chosen[np.lexsort((rows.rows[chosen], rows.addresses[chosen]))]]


def _swapped(originals: Stored, copies: Stored, leaf: Refs) -> Refs:
    if not isinstance(leaf, Stored):
        return leaf
    rows = leaf.row_by_row()
    assert rows.holds is not None and copies.holds is not None
    # A segment's rank and a row's number there make one sorted key.
    known = np.unique(originals.addresses)
    keys = known.searchsorted(originals.addresses) << 32 | originals.rows
    at = np.minimum(keys.searchsorted(known.searchsorted(rows.addresses) << 32 | rows.rows), len(keys) - 1)
    moved = (originals.addresses[at] == rows.addresses) & (originals.rows[at] == rows.rows)
    return replace(
        rows,
        addresses=np.where(moved, copies.addresses[at], rows.addresses),
        rows=np.where(moved, copies.rows[at], rows.rows),
        holds=np.where(moved, copies.holds[at], rows.holds),
    )
