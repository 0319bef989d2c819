"""Reading elements back from the columns that `layout` writes."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, repeat
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol import tensors
from feedline_protocol.collate import objects
from feedline_protocol.columns import join_rows
from feedline_protocol.failure import Failure, first_failure
from feedline_protocol.hashing import Indices
from feedline_protocol.layout import Buffer, Column
from feedline_protocol.ragged import Ragged
from feedline_protocol.structure import rebuild

_LONG_TEXT = 100  # characters a row, from which slicing beats searching for the ends


def read_column(
    column: Column, buffer: Buffer, count: int, rows: Indices | None = None, copy: bool = False
) -> Iterable[Any]:
    """Return all `count` elements, or those at `rows`. Arrays may be views of `buffer` unless `copy`."""
    match column:
        case "dense", *_:
            array = _view(column, buffer)
            if rows is not None:
                return array[rows]
            return array.copy() if copy else array
        case "nest", template, parts:
            read = [read_column(part, buffer, count, rows, copy) for part in parts]
            if any(map(_holds_pickles, parts)):  # a part that cannot be loaded fails its whole element
                shape = _load_template(template)
                return (first_failure(row) or rebuild(shape, list(row)) for row in zip(*read, strict=True))
            return join_rows(_load_template(template), read, count if rows is None else len(rows))
        case "apart", dtype, shapes, offsets:
            chosen = range(count) if rows is None else rows.tolist()
            views: Iterable[Any] = (np.ndarray(shapes[row], dtype, buffer, offsets[row]) for row in chosen)
            return map(np.ndarray.copy, views) if copy else views
        case "ragged", values, bounds, shapes:
            flat, all_shapes = _view(values, buffer), _view(shapes, buffer)
            views = map(flat.__getitem__, _slices(bounds, buffer, rows))
            if all_shapes.shape[1] > 1:
                views = map(
                    np.ndarray.reshape, views, (all_shapes if rows is None else all_shapes[rows]).tolist()
                )
            return map(np.ndarray.copy, views) if copy else views
        case "python", values:
            array = _view(values, buffer)
            return (array if rows is None else array[rows]).tolist()  # type: ignore[no-any-return]
        case "texts", shapes, items:
            return _read_texts(shapes, items, buffer, range(count) if rows is None else rows.tolist())
        case "splits", (values, splits):
            return map(Ragged, *(read_column(half, buffer, count, rows, copy) for half in (values, splits)))
        case "tensor", name, values:
            return map(tensors.from_array, read_column(values, buffer, count, rows, copy), repeat(name))
        case "terminated", values, bounds:
            return _read_terminated(_view(values, buffer), _view(bounds, buffer), rows)
        case kind, values, bounds:
            pieces = map(_view(values, buffer).data.__getitem__, _slices(bounds, buffer, rows))
            if kind == "str":
                return map(str, pieces, repeat("utf-8"), repeat("surrogatepass"))
            return map(bytes if kind == "bytes" else _unpickle, pieces)
    raise ValueError(f"unknown column {column!r:.100}")


def read_stacked(column: Column, buffer: Buffer, count: int, rows: Indices | slice) -> Any:
    """Read rows of a column that was written from Columns, as their arrays. A slice gives views."""
    match column:
        case "dense", *_:
            array = _view(column, buffer)
            return array[rows] if isinstance(rows, slice) else array.take(rows, axis=0)
        case "nest", template, parts:
            return rebuild(
                _load_template(template), [read_stacked(part, buffer, count, rows) for part in parts]
            )
        case "tensor", name, values:
            return tensors.from_array(read_stacked(values, buffer, count, rows), name)
    read = list(
        read_column(
            column, buffer, count, np.arange(*rows.indices(count)) if isinstance(rows, slice) else rows
        )
    )
    if failure := first_failure(read):
        raise failure.error()
    return np.array(read) if isinstance(read[0], np.ndarray | np.void) else objects(read)


def _holds_pickles(column: Column) -> bool:
    return column[0] == "pickle" or (column[0] == "nest" and any(map(_holds_pickles, column[2])))


def _unpickle(data: memoryview) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        advice = (
            f"it was pickled, but cannot be loaded in this process: {error!r}. Return arrays or other plain "
            "data, and keep handles inside the function or behind Dataset.from_factory."
        )
        return replace(Failure.of(error, "unpickling", "a function's result"), reason=advice)


def _read_texts(
    shapes: Any, items: Column, buffer: Buffer, rows: Iterable[int]
) -> Iterator[NDArray[np.object_]]:
    edges = [0, *accumulate(map(prod, shapes))]
    for row in rows:
        texts = read_column(items, buffer, edges[-1], np.arange(edges[row], edges[row + 1]))
        yield np.fromiter(texts, object, edges[row + 1] - edges[row]).reshape(shapes[row])


def _read_terminated(data: Buffer, edges: Indices, rows: Indices | None) -> list[str]:
    first, last = (0, len(edges) - 2) if rows is None else (rows.min(initial=len(edges)), rows.max(initial=0))
    if rows is not None and not 0 <= last - first < 2 * len(rows):
        spans = zip(edges[rows].tolist(), edges[rows + 1].tolist(), strict=True)
        return [str(data.data[start : stop - 1], "utf-8", "surrogatepass") for start, stop in spans]
    joined = str(data[edges[first] : edges[last + 1] - 1].data, "utf-8", "surrogatepass")
    if rows is not None and joined.isascii() and len(joined) > _LONG_TEXT * len(rows):
        starts, stops = (edges[rows] - edges[first]).tolist(), (edges[rows + 1] - edges[first] - 1).tolist()
        return list(map(joined.__getitem__, map(slice, starts, stops)))
    texts = joined.split("\0")
    if rows is None or (len(rows) == len(texts) and (rows[1:] > rows[:-1]).all()):
        return texts
    return list(map(texts.__getitem__, (rows - first).tolist()))


def _view(dense: Column, buffer: Buffer) -> NDArray[Any]:
    _, dtype, shape, offset = dense
    return np.ndarray(shape, dtype, buffer, offset) if prod(shape) else np.empty(shape, dtype)


def _slices(bounds: Column, buffer: Buffer, rows: Indices | None) -> Iterable[slice]:
    edges = _view(bounds, buffer)
    starts, stops = (edges[:-1], edges[1:]) if rows is None else (edges[rows], edges[rows + 1])
    return map(slice, starts.tolist(), stops.tolist())


@lru_cache(maxsize=256)
def _load_template(template: bytes | None) -> tuple[Any, ...] | list[Any] | Mapping[Any, Any]:
    return () if template is None else pickle.loads(template)
