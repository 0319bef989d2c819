"""Makes many batches straight from columns, as stacking or padding their rows would, but with no object for a row.

Each function here raises a ValueError where it cannot, and the caller then batches the rows.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from feedline_protocol.elements.collate import Allocate, stack
from feedline_protocol.elements.columns import Columns
from feedline_protocol.elements.lazy import LazyColumn, Lists, Nullable, Objects, batches_as_objects, rows_of
from feedline_protocol.elements.nulls import HAS_NULLS, MAY_HAVE_NULLS, NullColumns, object_batches
from feedline_protocol.elements.padding import check_filler, for_each_leaf, padded_dims, padding_for
from feedline_protocol.elements.ragged import Ragged
from feedline_protocol.elements.strings import Strings, as_objects
from feedline_protocol.elements.structure import map_leaves
from feedline_protocol.hashing import Indices


class _Batched:
    """A column whose batches have been made already."""

    def __init__(self, batches: Lists) -> None:
        self.batches = batches


def stacked(columns: Columns, bounds: Indices, nulls: NullColumns) -> Columns:
    arrays = _with_null_batches(columns, bounds, nulls)
    return Columns(len(bounds) - 1, map_leaves(partial(_stacked, bounds), arrays))


def padded(
    columns: Columns, bounds: Indices, nulls: NullColumns, allocate: Allocate, shapes: Any, values: Any
) -> Columns:
    arrays = _with_null_batches(columns, bounds, nulls)
    pad = partial(_padded, bounds, allocate)
    return Columns(len(bounds) - 1, for_each_leaf(pad, arrays, shapes, values, pads=True))


def ragged(columns: Columns, bounds: Indices, nulls: NullColumns, splits_dtype: str) -> Columns:
    arrays = _with_null_batches(columns, bounds, nulls)
    return Columns(len(bounds) - 1, map_leaves(partial(_ragged, bounds, splits_dtype), arrays))


def _with_null_batches(columns: Columns, bounds: Indices, nulls: NullColumns) -> Any:
    """Return the arrays, in which each column that has nulls is batched already, as object arrays."""
    if not nulls:
        return columns.arrays
    arrays = map_leaves(lambda leaf: leaf, columns.arrays)  # This copies the dicts, which change below.
    for path, kind in nulls:
        parent = arrays
        for key in path[:-1]:
            parent = parent.get(key) if type(parent) is dict else None
        if type(parent) is not dict or (leaf := parent.get(path[-1])) is None:
            raise ValueError(path)
        if kind == HAS_NULLS:
            if (batches := object_batches(leaf, bounds)) is None:
                raise ValueError(path)
            parent[path[-1]] = _Batched(batches)
        elif kind == MAY_HAVE_NULLS and isinstance(leaf, LazyColumn):
            raise ValueError(path)
    return arrays


def _stacked(bounds: Indices, leaf: Any) -> Any:
    if type(leaf) is _Batched:
        return leaf.batches
    sizes = np.diff(bounds)
    if not isinstance(leaf, LazyColumn) and (sizes == sizes[0]).all():
        return leaf.reshape((len(sizes), int(sizes[0]), *leaf.shape[1:]))
    if batches_as_objects(leaf):
        return Lists("objects", leaf, bounds)
    batch = _stack_lazy if isinstance(leaf, LazyColumn) else as_objects
    return Objects([batch(leaf[start:stop]) for start, stop in pairwise(bounds.tolist())])


def _stack_lazy(leaf: Any) -> Any:
    if type(leaf) is Nullable and type(leaf.values) is np.ndarray and leaf.values.ndim == 1:
        if leaf.valid.all():
            return leaf.values.copy()
        if batches := object_batches(leaf, np.array([0, len(leaf)])):
            return batches.items()[0]
    # Lists stack differently as a dict's values, which is where a table's columns lie.
    return stack([{"": value} for value in rows_of(leaf, len(leaf))])[""]


def _scalars(bounds: Indices, leaf: Any) -> Any:
    """Batch a column that holds no sequences. The batches are not views, since the rows may lie in a cache."""
    values = leaf.values if type(leaf) is Nullable else leaf
    if type(leaf) is not _Batched and (type(values) not in (np.ndarray, Strings) or len(values.shape) != 1):
        raise ValueError("the column holds sequences")
    return _stacked(bounds, leaf.copy() if type(leaf) is np.ndarray else leaf)


def _vectors(bounds: Indices, leaf: Any) -> list[Lists] | None:
    """Return each batch's rows if they are vectors of numbers, with an empty one for a null."""
    lists = leaf.values if type(leaf) is Nullable else leaf
    if type(lists) is np.ndarray and lists.ndim == 2 and lists is leaf:
        lists = Lists("array", lists.reshape(-1), np.arange(len(lists) + 1) * lists.shape[1])
    if type(lists) is not Lists or lists.form != "array":
        return None
    if lists.values.ndim != 1 or lists.values.dtype.kind not in "biuf":
        return None
    if type(leaf) is Nullable:
        placeholders = np.diff(lists.bounds)[~leaf.valid]
        if placeholders.any() or not np.logical_or.reduceat(leaf.valid, bounds[:-1]).all():
            raise ValueError("a batch holds only nulls")
    return [lists[start:stop] for start, stop in pairwise(bounds.tolist())]


def _padded(bounds: Indices, allocate: Allocate, leaf: Any, shape: Any, value: Any) -> Any:
    if (batches := _vectors(bounds, leaf)) is None:
        padded_dims(shape, 0)
        return _scalars(bounds, leaf)
    (fixed,) = padded_dims(shape, 1)
    dtype, value = padding_for(batches[0].values.dtype, value)
    filler = 0 if value is None else check_filler(value, dtype, None, "")
    made = []
    for rows in batches:
        lengths = np.diff(rows.bounds)
        longest = int(lengths.max())
        if fixed is not None and longest > fixed:
            raise ValueError("a row is too long")
        batch = allocate((len(rows), longest if fixed is None else fixed), dtype)
        batch[...] = filler
        starts = np.arange(len(rows)) * batch.shape[1] - rows.bounds[:-1]
        batch.reshape(-1)[starts.repeat(lengths) + np.arange(len(rows.values))] = rows.values
        made.append(batch)
    return Objects(made)


def _ragged(bounds: Indices, splits_dtype: str, leaf: Any) -> Any:
    if (batches := _vectors(bounds, leaf)) is None:
        return _scalars(bounds, leaf)
    return Objects([Ragged(rows.values, rows.bounds.astype(splits_dtype)) for rows in batches])
