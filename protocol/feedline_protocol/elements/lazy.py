"""Columns that are not one array, such as those with nulls or lists. Their rows become objects only when needed.

Each is a leaf of `Columns`. A column inside one may be an array, `Strings`, another of these, or a dict of columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.elements.collate import objects
from feedline_protocol.elements.strings import Strings
from feedline_protocol.elements.structure import is_nested, leaves, map_leaves, parts_of, rebuild, rough_size
from feedline_protocol.hashing import Indices
from feedline_protocol.indices import runs

#: What each row of `Lists` is: a Python list, a slice of an array, or an object array.
Form: TypeAlias = Literal["list", "array", "objects"]


class LazyColumn(ABC):
    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, rows: Indices | slice) -> Self: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def items(self) -> list[Any]:
        """Return the value of each row."""


@dataclass(slots=True, eq=False)
class Nullable(LazyColumn):
    """A row is None unless it is `valid`. `values` has a placeholder there."""

    values: Any
    valid: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.valid)

    def __getitem__(self, rows: Indices | slice) -> "Nullable":
        return Nullable(pick(self.values, rows), self.valid[rows])

    @property
    def nbytes(self) -> int:
        return column_bytes(self.values) + len(self)

    def items(self) -> list[Any]:
        return with_nulls(rows_of(self.values, len(self)), self.valid)


@dataclass(slots=True, eq=False)
class Lists(LazyColumn):
    """Row i holds the `values` from `bounds[i]` up to `bounds[i + 1]`. The bounds start at 0."""

    form: Form
    values: Any
    bounds: Indices

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, rows: Indices | slice) -> "Lists":
        inner, bounds = inner_rows(self.bounds, rows)
        return Lists(self.form, pick(self.values, inner), bounds)

    @property
    def nbytes(self) -> int:
        return column_bytes(self.values) + self.bounds.nbytes

    def items(self) -> list[Any]:
        flat, count = self.values, int(self.bounds[-1])
        if self.form != "array":
            flat = objects_of(flat, count) if self.form == "objects" else list(rows_of(flat, count))
        return [flat[start:stop] for start, stop in pairwise(self.bounds.tolist())]


@dataclass(slots=True, eq=False)
class PythonNumbers(LazyColumn):
    """An array whose rows are `bool`, `int` or `float`, and not numpy's scalars."""

    values: NDArray[Any]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Indices | slice) -> "PythonNumbers":
        return PythonNumbers(self.values[rows])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def items(self) -> list[Any]:
        return self.values.tolist()  # type: ignore[no-any-return]


@dataclass(slots=True, eq=False)
class Objects(LazyColumn):
    """Rows that are objects already. With it, one such column does not turn the others into rows too."""

    values: list[Any]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Indices | slice) -> "Objects":
        if isinstance(rows, slice):
            return Objects(self.values[rows])
        return Objects([self.values[n] for n in rows.tolist()])

    @property
    def nbytes(self) -> int:
        return rough_size(self.values)

    def items(self) -> list[Any]:
        return self.values


def pick(column: Any, rows: Indices | slice) -> Any:
    return map_leaves(lambda leaf: leaf[rows], column)


def inner_rows(bounds: Indices, rows: Indices | slice) -> tuple[Indices | slice, Indices]:
    """Return where the items of some rows lie, and those rows' own bounds."""
    if isinstance(rows, slice):
        start, stop, _ = rows.indices(len(bounds) - 1)
        return slice(int(bounds[start]), int(bounds[stop])), bounds[start : stop + 1] - bounds[start]
    return runs(bounds[rows], bounds[rows + 1] - bounds[rows])


def with_nulls(rows: Iterable[Any], valid: NDArray[np.bool_]) -> list[Any]:
    found = list(rows)
    for row in np.flatnonzero(~valid).tolist():
        found[row] = None
    return found


def column_bytes(column: Any) -> int:
    return sum(map(_leaf_bytes, leaves(column)))


def _leaf_bytes(leaf: Any) -> int:
    text = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "O" and leaf.size
    return int(leaf.size * rough_size(leaf.flat[0]) if text else leaf.nbytes)


def join_rows(like: Any, parts: list[Iterable[Any]], count: int) -> Iterable[Any]:
    """Yield containers of the kind of `like`, each with the next value of every part."""
    rows: Iterable[Any] = zip(*parts, strict=False) if parts else repeat((), count)
    if type(like) is tuple:
        return rows
    if isinstance(like, Mapping):
        return map(dict, map(zip, repeat(tuple(like)), rows))
    return map(rebuild, repeat(like), rows)


def rows_of(column: Any, count: int) -> Iterable[Any]:
    if type(column) is np.ndarray:
        return column
    if is_nested(column):
        return join_rows(column, [rows_of(part, count) for part in parts_of(column)], count)
    if type(column) is Strings:
        return column.items() if len(column.shape) == 1 else column.array()
    return column.items() if isinstance(column, LazyColumn) else column


def objects_of(column: Any, count: int) -> NDArray[np.object_]:
    """Return the rows as an object array."""
    if type(column) is PythonNumbers:
        return column.values.astype(object)
    if type(column) is Nullable:
        found = objects_of(column.values, count)
        found[~column.valid] = None
        return found
    return objects(list(rows_of(column, count)))


def batches_as_objects(leaf: Any) -> bool:
    """Whether stacking any of a leaf's rows gives an object array of them."""
    if type(leaf) is Nullable:
        return batches_as_objects(leaf.values)
    return (type(leaf) is Strings and len(leaf.shape) == 1) or (type(leaf) is Lists and leaf.form == "list")
