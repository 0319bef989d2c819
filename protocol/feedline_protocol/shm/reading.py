"""Reads elements back from the columns that `writing` lays out."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, repeat
from math import prod
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import objects
from feedline_protocol.elements.lazy import (
    Lists,
    Nullable,
    Objects,
    PythonNumbers,
    inner_rows,
    join_rows,
    with_nulls,
)
from feedline_protocol.elements.ragged import Ragged
from feedline_protocol.elements.strings import ENCODINGS, Strings
from feedline_protocol.elements.structure import rebuild
from feedline_protocol.failure import Failure, first_failure
from feedline_protocol.hashing import Indices
from feedline_protocol.shm.writing import Buffer, Column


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
            if any(map(_holds_pickles, parts)):  # A part that cannot be loaded fails its whole element.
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
                row_shapes = all_shapes if rows is None else all_shapes[rows]
                views = map(np.ndarray.reshape, views, row_shapes.tolist())
            return map(np.ndarray.copy, views) if copy else views
        case "python", values:
            array = _view(values, buffer)
            return (array if rows is None else array[rows]).tolist()  # type: ignore[no-any-return]
        case "optional", valid, values:
            flags = _view(valid, buffer)
            filled = read_column(values, buffer, count, rows, copy)
            return with_nulls(filled, flags if rows is None else flags[rows])
        case "lists", *_:
            if rows is None and copy:  # Indices give copies, where a slice gives views.
                rows = np.arange(count)
            lists = read_stacked(column, buffer, count, slice(0, count) if rows is None else rows)
            if lists.form != "objects":
                return lists.items()  # type: ignore[no-any-return]
            # These are batches. Made one at a time, their objects die before the collector has to look at them.
            return (lists[row : row + 1].items()[0] for row in range(len(lists)))
        case "objects", values:
            return read_column(values, buffer, count, rows, copy)
        case "texts", shapes, items:
            return _read_texts(shapes, items, buffer, range(count) if rows is None else rows.tolist())
        case "packed", shapes, (_, values, bounds):
            packed = map(_view(values, buffer).data.__getitem__, _slices(bounds, buffer, rows))
            wanted_shapes = shapes if rows is None else [shapes[row] for row in rows.tolist()]
            return map(np.ndarray.reshape, map(objects, map(msgpack.unpackb, packed)), wanted_shapes)
        case "splits", (values, splits):
            return map(Ragged, *(read_column(half, buffer, count, rows, copy) for half in (values, splits)))
        case "tensor", name, values:
            return map(tensors.from_array, read_column(values, buffer, count, rows, copy), repeat(name))
        case "pickle", values, bounds:
            return map(_unpickle, map(_view(values, buffer).data.__getitem__, _slices(bounds, buffer, rows)))
        case kind, _, _ if kind in ENCODINGS:
            strings = _strings(column, buffer)
            return (strings if rows is None else strings[rows]).items()
    raise ValueError(f"unknown column {column!r:.100}")


def read_stacked(column: Column, buffer: Buffer, count: int, rows: Indices | slice) -> Any:
    """Read rows of text, or of a column that was written from Columns, as arrays. A slice gives views."""
    match column:
        case "dense", *_:
            array = _view(column, buffer)
            return array[rows] if isinstance(rows, slice) else array.take(rows, axis=0)
        case "nest", template, parts:
            stacked = [read_stacked(part, buffer, count, rows) for part in parts]
            return rebuild(_load_template(template), stacked)
        case "tensor", name, values:
            return tensors.from_array(read_stacked(values, buffer, count, rows), name)
        case kind, _, _ if kind in ENCODINGS:
            return _strings(column, buffer)[rows]
        case "optional", valid, values:
            return Nullable(*(read_stacked(part, buffer, count, rows) for part in (values, valid)))
        case "lists", form, bounds, values:
            edges = _view(bounds, buffer)
            inner, chosen = inner_rows(edges, rows)
            return Lists(form, read_stacked(values, buffer, int(edges[-1]), inner), chosen)
        case "python", values:
            return PythonNumbers(read_stacked(values, buffer, count, rows))
    indices = np.arange(*rows.indices(count)) if isinstance(rows, slice) else rows
    read = list(read_column(column, buffer, count, indices, copy=not isinstance(rows, slice)))
    if failure := first_failure(read):
        raise failure.error()
    if column[0] == "objects" or not read:
        return Objects(read)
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


def _read_texts(shapes: Any, items: Column, buffer: Buffer, rows: Iterable[int]) -> Iterator[NDArray[Any]]:
    edges, strings = [0, *accumulate(map(prod, shapes))], _strings(items, buffer)
    for row in rows:
        yield strings[edges[row] : edges[row + 1]].array().reshape(shapes[row])


def _strings(column: Column, buffer: Buffer) -> Strings:
    encoding, values, bounds = column
    return Strings.over(encoding, _view(values, buffer), _view(bounds, buffer))


def _view(dense: Column, buffer: Buffer) -> NDArray[Any]:
    _, dtype, shape, offset = dense
    return np.ndarray(shape, dtype, buffer, offset) if prod(shape) else np.empty(shape, dtype)


def _slices(bounds: Column, buffer: Buffer, rows: Indices | None) -> Iterable[slice]:
    edges = _view(bounds, buffer)
    starts, stops = (edges[:-1], edges[1:]) if rows is None else (edges[rows], edges[rows + 1])
    return map(slice, starts.tolist(), stops.tolist())


@lru_cache(maxsize=256)
def _load_template(template: bytes | None) -> Any:
    return () if template is None else pickle.loads(template)
