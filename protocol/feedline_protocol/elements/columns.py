"""Holds many elements as one array per leaf, so that no Python object is made for a row until it is needed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import Allocate
from feedline_protocol.elements.lazy import (
    LazyColumn,
    Lists,
    Nullable,
    Objects,
    PythonNumbers,
    column_bytes,
    pick,
    rows_of,
)
from feedline_protocol.elements.strings import Strings, as_objects
from feedline_protocol.elements.structure import (
    leaves,
    map_leaves,
    rough_size,
    zip_fields,
    zip_leaves,
)
from feedline_protocol.hashing import Indices

_WORTH_STACKING = 1 << 14  # Copying an element of more bytes costs more than a call for it.
_WORTH_PILING = 1 << 15  # Joining arrays of more bytes costs more than writing each.


@dataclass(frozen=True, slots=True)
class Columns:
    """Many records as one array per field, which a source can return in place of a list.

    Batching then makes no Python object for a row. Iterating over it gives the rows.

    Args:
        length: The number of records.
        arrays: What `batch` would make of the records: an array, or a tuple or dict of arrays, with `length` rows
            each. Text is an object array, and no other objects are allowed.

    Examples:
        >>> [int(row["x"]) for row in fl.Columns(2, {"x": np.array([7, 8])})]
        [7, 8]
    """

    length: int
    arrays: Any  # The built-in readers also put `Strings` and lazy columns here.

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return iter(rows_of(self.arrays, self.length))


@dataclass(frozen=True, slots=True)
class Pile:
    """Arrays that stand for their concatenation. This is only ever a leaf of Columns that are about to be written."""

    parts: list[NDArray[Any]]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.parts)


Values: TypeAlias = list[Any] | Columns


def rough_bytes(values: Values) -> int:
    if isinstance(values, Columns):
        return column_bytes(values.arrays)
    return len(values) * rough_size(values[-1]) if values else 0


def is_plain(columns: Columns) -> bool:
    """Whether every leaf is an array or a tensor, so that the columns are also their own batch."""
    return not any(isinstance(leaf, Strings | LazyColumn) for leaf in leaves(columns.arrays))


def stacks_back(leaf: Any) -> bool:
    """Whether stacking a leaf's rows gives the leaf again. An object other than text may count as structure."""
    if not isinstance(leaf, np.ndarray):
        return tensors.is_tensor(leaf)
    if leaf.dtype.kind == "O" and leaf.ndim == 1:
        return set(map(type, leaf)) <= {str, bytes}
    return bool(leaf.dtype.isnative)


def as_columns(values: Values) -> Columns | None:
    """Return the same elements as columns, if all are alike and made of small numpy values."""
    if isinstance(values, Columns):
        lazy = any(isinstance(leaf, LazyColumn) for leaf in leaves(values.arrays))
        return None if lazy else Columns(len(values), map_leaves(as_objects, values.arrays))
    if len(values) < 2 or rough_size(values[0]) > _WORTH_STACKING or len(set(map(type, values))) > 1:
        return None
    try:
        return Columns(len(values), zip_fields(_stack_alike, values))
    except ValueError:
        return None


def _stack_alike(values: list[Any], path: str) -> Any:
    first = values[0]
    numeric = isinstance(first, np.number | np.bool_) or (
        type(first) is np.ndarray and first.ndim and first.dtype.kind in "biufc"
    )
    if not numeric or len(set(map(type, values))) > 1 or len({value.dtype for value in values}) > 1:
        raise ValueError(path)
    return np.array(values)


def concatenate(parts: list[Values], allocate: Allocate = np.empty) -> Values:
    """Join runs of elements. They stay columns if they all are, and are alike."""
    return _join(parts, partial(_concatenate, allocate))


def pile(parts: list[Values]) -> Values:
    """Like `concatenate`, for elements that will only be written: large arrays are not copied."""
    return _join(parts, _pile)


def _join(parts: list[Values], join: Callable[[list[Any]], Any]) -> Values:
    if len(parts) == 1:
        return parts[0]
    stacked = [part.arrays for part in parts if isinstance(part, Columns)]
    if stacked and len(stacked) == len(parts):
        with suppress(ValueError):
            return Columns(sum(map(len, parts)), zip_leaves(partial(_join_alike, join), stacked))
    return list(chain.from_iterable(parts))


def scatter(parts: list[Values], places: list[Indices]) -> Values:
    """Join runs of elements so that those of `parts[i]` end up at the indices `places[i]`."""
    joined = concatenate(parts)
    if len(parts) == 1 or all(before[-1] < after[0] for before, after in pairwise(places)):
        return joined
    return take(joined, np.argsort(np.concatenate(places), kind="stable"))


def take(values: Values, rows: Indices) -> Values:
    if isinstance(values, Columns):
        return Columns(len(rows), pick(values.arrays, rows))
    return [values[row] for row in rows.tolist()]


def _join_alike(join: Callable[[list[Any]], Any], arrays: list[Any], path: str) -> Any:
    if any(isinstance(array, LazyColumn) for array in arrays):
        return _join_lazy(arrays)
    if Strings in map(type, arrays):
        if len({type(each) is Strings and (each.encoding, each.shape[1:]) for each in arrays}) == 1:
            return Strings.joined(arrays)
        arrays = list(map(as_objects, arrays))
    if any(type(array) is not np.ndarray or array.dtype != arrays[0].dtype for array in arrays):
        raise ValueError(path)
    return join(arrays)


def _join_lazy(parts: list[Any]) -> LazyColumn:
    """Join runs of a column. Where they are held in different ways, its rows become objects."""
    kinds = set(map(type, parts))
    with suppress(ValueError):
        if Nullable in kinds:
            parts = [p if type(p) is Nullable else Nullable(p, np.ones(len(p), bool)) for p in parts]
            return Nullable(_join_values(parts), np.concatenate([part.valid for part in parts]))
        if kinds == {PythonNumbers}:
            return PythonNumbers(_join_values(parts))
        if kinds == {Lists} and len({part.form for part in parts}) == 1:
            sizes = np.concatenate([[0], *(np.diff(part.bounds) for part in parts)])
            return Lists(parts[0].form, _join_values(parts), sizes.cumsum())
    return Objects([row for part in parts for row in rows_of(part, len(part))])


def _join_values(parts: list[Any]) -> Any:
    return zip_leaves(partial(_join_alike, partial(_concatenate, np.empty)), [part.values for part in parts])


def _pile(arrays: list[NDArray[Any]]) -> Any:
    large = sum(array.nbytes for array in arrays) >= _WORTH_PILING * len(arrays)
    if large and arrays[0].dtype.kind in "biufc" and len({array.shape[1:] for array in arrays}) == 1:
        return Pile(arrays)
    return _concatenate(np.empty, arrays)


def _concatenate(allocate: Allocate, arrays: list[NDArray[Any]]) -> NDArray[Any]:
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    return np.concatenate(arrays, out=allocate(shape, arrays[0].dtype))
