"""How a run of elements lies in a block: a table of columns. docs/protocol.md describes each kind.

A column is a tuple of plain values that says where its buffers are. It travels as msgpack.
"""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from math import prod
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_protocol import pickling, tensors
from feedline_protocol.collate import LARGE, objects
from feedline_protocol.columns import Columns, Values, join_rows
from feedline_protocol.hashing import Indices
from feedline_protocol.ragged import Ragged
from feedline_protocol.structure import is_nested, parts_of, rebuild

Column: TypeAlias = tuple[Any, ...]
Buffer: TypeAlias = NDArray[np.uint8]

ALIGNMENT = 64
INLINE = 1 << 15  # bytes up to which a delivery travels in its message
_MOST_PARTS = 64  # a longer list of plain values is data rather than structure
_NEIGHBOURS = 16
_PLAIN_KINDS = "biufcmM"


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


class Sink(Protocol):
    def put(self, array: NDArray[Any]) -> int:
        """Take an array's bytes, in C order, and return the offset at which they will lie."""


class Gathered:
    """A sink that notes where arrays go, and copies them once the total size is known."""

    def __init__(self, start: int = 0) -> None:
        self.size = start
        self.arrays: list[tuple[int, NDArray[Any]]] = []

    def claim(self, nbytes: int) -> int:
        offset = aligned(self.size)
        self.size = offset + nbytes
        return offset

    def put(self, array: NDArray[Any]) -> int:
        offset = self.claim(array.nbytes)
        self.arrays.append((offset, array))
        return offset

    def copy_to(self, buffer: Buffer) -> Buffer:
        for offset, array in self.arrays:
            np.ndarray(array.shape, array.dtype, buffer, offset)[...] = array
        return buffer


class UnpicklableRows(Exception):
    def __init__(self, errors: dict[int, Exception]) -> None:
        super().__init__(next(iter(errors.values())))
        self.errors = errors


def write_column(values: Values, sink: Sink) -> Column:
    """Lay out one or more elements."""
    if isinstance(values, Columns):
        return _write_stacked(values.arrays, sink)
    first, kinds = values[0], set(map(type, values))
    kind = type(first) if len(kinds) == 1 else object
    if kind is np.ndarray and _one_plain_dtype(values):
        return _write_arrays(values, sink)
    if issubclass(kind, np.number | np.bool_) and _one_plain_dtype(values):
        return _dense(np.array(values), sink)
    if kind in (bool, float) or (kind is int and min(values) >= -(1 << 63) and max(values) < 1 << 63):
        return "python", _dense(np.array(values, kind), sink)
    if kind is bytes:
        return _write_strings("bytes", values, sink)
    if kind is str and (joined := "".join(values)).isascii():
        return (
            "str",
            _dense(np.frombuffer(joined.encode(), np.uint8), sink),
            _bounds(list(map(len, values)), sink),
        )
    if kind is str:
        return _write_strings("str", [text.encode(errors="surrogatepass") for text in values], sink)
    if all(map(tensors.is_tensor, values)) and len({tensor.dtype for tensor in values}) == 1:
        arrays, names = zip(*map(tensors.to_array, values), strict=True)
        return "tensor", names[0], _write_arrays(arrays, sink)
    if kind is Ragged:
        halves = [value.values for value in values], [value.row_splits for value in values]
        return "splits", tuple(write_column(half, sink) for half in halves)
    if _one_structure(kind, values):
        parts = zip(*map(parts_of, values), strict=True)
        return "nest", _template(first), tuple(write_column(list(part), sink) for part in parts)
    return _write_pickles(values, sink)


def _one_plain_dtype(values: list[Any]) -> bool:
    return values[0].dtype.kind in _PLAIN_KINDS and len({value.dtype for value in values}) == 1


def _one_structure(kind: type, values: list[Any]) -> bool:
    first = values[0]
    if kind not in (tuple, list, dict) and not (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return False
    if len(first) > _MOST_PARTS and not hasattr(next(iter(parts_of(first))), "shape"):
        return False
    return len(set(map(tuple if kind is dict else len, values))) == 1


def _template(container: Any) -> bytes | None:
    return None if type(container) is tuple else pickling.dumps(rebuild(container, [None] * len(container)))


def _dense(array: NDArray[Any], sink: Sink) -> Column:
    return "dense", array.dtype.str, array.shape, sink.put(array)


def _write_stacked(arrays: Any, sink: Sink) -> Column:
    if is_nested(arrays):
        return "nest", _template(arrays), tuple(_write_stacked(part, sink) for part in parts_of(arrays))
    if tensors.is_tensor(arrays):
        array, name = tensors.to_array(arrays)
        return "tensor", name, _dense(array, sink)
    return _dense(arrays, sink) if arrays.dtype.kind in _PLAIN_KINDS else write_column(list(arrays), sink)


def _write_arrays(arrays: Sequence[NDArray[Any]], sink: Sink) -> Column:
    dtype, shapes = arrays[0].dtype, [array.shape for array in arrays]
    large = sum(array.nbytes for array in arrays) >= LARGE * len(arrays)
    if large or not shapes[0] or len(set(map(len, shapes))) > 1:
        return "apart", dtype.str, tuple(shapes), tuple(map(sink.put, arrays))
    if len(set(shapes)) == 1:
        return _dense(np.array(arrays, dtype), sink)
    flat = np.concatenate(arrays, axis=None, dtype=dtype)
    bounds = _bounds([array.size for array in arrays], sink)
    return "ragged", _dense(flat, sink), bounds, _dense(np.array(shapes, np.int64), sink)


def _bounds(sizes: list[int], sink: Sink) -> Column:
    return _dense(np.cumsum([0, *sizes], dtype=np.int64), sink)


def _write_strings(kind: str, strings: list[bytes], sink: Sink) -> Column:
    joined = np.frombuffer(b"".join(strings), np.uint8)
    return kind, _dense(joined, sink), _bounds(list(map(len, strings)), sink)


def _write_pickles(values: list[Any], sink: Sink) -> Column:
    pickles, errors = [], {}
    for row, value in enumerate(values):
        try:
            pickles.append(pickling.dumps(value))
        except Exception as error:
            errors[row] = error
    if errors:
        raise UnpicklableRows(errors)
    return _write_strings("pickle", pickles, sink)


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
        case "splits", (values, splits):
            return map(Ragged, *(read_column(half, buffer, count, rows, copy) for half in (values, splits)))
        case "tensor", name, values:
            return map(tensors.from_array, read_column(values, buffer, count, rows, copy), repeat(name))
        case "str", values, bounds if texts := _read_ascii(
            _view(values, buffer), _view(bounds, buffer), rows
        ):
            return texts
        case kind, values, bounds:
            pieces = map(_view(values, buffer).data.__getitem__, _slices(bounds, buffer, rows))
            if kind == "str":
                return map(str, pieces, repeat("utf-8"), repeat("surrogatepass"))
            return map(bytes if kind == "bytes" else pickle.loads, pieces)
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
    return np.array(read) if isinstance(read[0], np.ndarray | np.void) else objects(read)


def _read_ascii(data: Buffer, edges: Indices, rows: Indices | None) -> Iterable[str] | None:
    """Decode neighbouring rows in one go, where a byte is a character."""
    starts, stops = (edges[:-1], edges[1:]) if rows is None else (edges[rows], edges[rows + 1])
    if len(starts) < _NEIGHBOURS or (rows is not None and np.ptp(rows) > 2 * len(rows)):
        return None
    low, high = starts.min(), stops.max()
    text = str(data[low:high].data, "latin-1")
    return (
        map(text.__getitem__, map(slice, (starts - low).tolist(), (stops - low).tolist()))
        if text.isascii()
        else None
    )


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
