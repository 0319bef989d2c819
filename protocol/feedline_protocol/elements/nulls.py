"""Keeps the dtype of a table's column the same in every batch, whether or not that batch holds a null."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from feedline_protocol.elements.collate import as_object_array
from feedline_protocol.elements.lazy import Lists, Nullable, PythonNumbers, batches_as_objects
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.hashing import Indices

#: A column of numbers or times that has nulls. All of its batches are object arrays.
HAS_NULLS = "has nulls"
#: The files do not say whether such a column has nulls. One is an error, since earlier batches were numbers.
MAY_HAVE_NULLS = "may have nulls"
#: Each entry has the keys that lead to a column, and its kind: one of the two above, or the dtype of its lists.
NullColumns: TypeAlias = tuple[tuple[tuple[str, ...], str], ...]


def with_empty_lists(rows: list[Any], columns: NullColumns) -> list[Any]:
    """Put an empty array of the right dtype in place of each null list, for a batch that has nothing else."""
    for path, kind in columns:
        if kind not in (HAS_NULLS, MAY_HAVE_NULLS):
            fill = partial(_unless_null, np.empty(0, kind))
            rows = [_replaced(row, path, fill) for row in rows]
    return rows


def _unless_null(default: Any, value: Any) -> Any:
    return default if value is None else value


def with_steady_dtypes(batch: Any, columns: NullColumns) -> Any:
    for path, kind in columns:
        if kind == HAS_NULLS:
            batch = _replaced(batch, path, as_object_array)
        elif kind == MAY_HAVE_NULLS:
            _replaced(batch, path, partial(_refuse_objects, ".".join(path)))
    return batch


def with_object_specs(spec: Any, columns: NullColumns) -> Any:
    for path, kind in columns:
        if kind == HAS_NULLS:
            spec = _replaced(spec, path, lambda leaf: TensorSpec(getattr(leaf, "shape", None), object))
    return spec


def _refuse_objects(name: str, array: Any) -> None:
    if array.dtype.kind == "O":
        raise ValueError(
            f"the column {name!r} has a null in this batch, and other batches hold numbers. "
            f"Give the reader a value for it, such as fill_nulls={{{name!r}: 0}}."
        )


def object_batches(leaf: Any, bounds: Indices) -> Lists | None:
    """Return the batches of a column that `HAS_NULLS`, with no object made yet, or None if it is of another kind."""
    values = leaf.values if type(leaf) is Nullable else leaf
    if type(values) is not np.ndarray or values.ndim != 1:
        return Lists("objects", leaf, bounds) if batches_as_objects(leaf) else None
    items = PythonNumbers(values.copy()) if values.dtype.kind in "biuf" else values.copy()
    return Lists("objects", Nullable(items, leaf.valid) if type(leaf) is Nullable else items, bounds)


def _replaced(value: Any, path: tuple[str, ...], change: Callable[[Any], Any]) -> Any:
    if not path:
        return change(value)
    if type(value) is not dict or path[0] not in value:
        return value
    return value | {path[0]: _replaced(value[path[0]], path[1:], change)}
