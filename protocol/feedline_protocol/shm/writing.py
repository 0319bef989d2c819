"""Writes a run of elements as columns. docs/internals/protocol.md describes each kind of column.

A column is a tuple of plain values that says where its buffers are, so that it can be sent as msgpack.
"""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from math import prod
from types import NoneType
from typing import Any, TypeAlias
from weakref import WeakSet

import msgpack
import numpy as np
from numpy.typing import NDArray

from feedline_protocol import pickling
from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import ALIGNMENT, LARGE
from feedline_protocol.elements.columns import Columns, Pile, Values
from feedline_protocol.elements.lazy import LazyColumn, Lists, Nullable, Objects, PythonNumbers
from feedline_protocol.elements.ragged import Ragged
from feedline_protocol.elements.strings import Strings
from feedline_protocol.elements.structure import is_nested, parts_of, rebuild

Column: TypeAlias = tuple[Any, ...]
Buffer: TypeAlias = NDArray[np.uint8]

INLINE = 1 << 15  # A delivery of up to this many bytes is sent in its message, not in a block.
_MAX_PARTS = 64  # A longer container of plain values is treated as data, not as structure.
_PLAIN_KINDS = "biufcmM"

_known_to_load: WeakSet[type] = WeakSet()


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


class BufferLayout:
    """Assigns offsets to arrays, and copies them into a buffer once the total size is known."""

    def __init__(self, start: int = 0) -> None:
        self.size = start
        self.arrays: list[tuple[int, NDArray[Any]]] = []

    def claim(self, nbytes: int) -> int:
        offset = aligned(self.size)
        self.size = offset + nbytes
        return offset

    def put_joined(self, strings: Sequence[bytes | memoryview], nbytes: int) -> int:
        if nbytes < LARGE * len(strings):
            return self.put(np.frombuffer(b"".join(strings), np.uint8))
        return self.put_all([np.frombuffer(string, np.uint8) for string in strings])

    def put_all(self, arrays: list[NDArray[Any]]) -> int:
        """Like `put`, for arrays that lie one after another with no gap."""
        start = offset = self.claim(sum(array.nbytes for array in arrays))
        for array in arrays:
            self.arrays.append((offset, array))
            offset += array.nbytes
        return start

    def put(self, array: NDArray[Any]) -> int:
        """Take an array's bytes, in C order, and return the offset at which they will lie."""
        offset = self.claim(array.nbytes)
        self.arrays.append((offset, array))
        return offset

    def copy_to(self, buffer: Buffer) -> Buffer:
        for offset, array in self.arrays:
            np.ndarray(array.shape, array.dtype, buffer, offset)[...] = array
        return buffer


class UnpicklableRows(Exception):
    """Some rows could not be pickled. `errors` has the exception of each, by its row."""

    def __init__(self, errors: dict[int, Exception]) -> None:
        super().__init__(next(iter(errors.values())))
        self.errors = errors


def write_column(values: Values, sink: BufferLayout) -> Column:
    """Lay out one or more elements."""
    if isinstance(values, Columns):
        return _write_stacked(values.arrays, sink)
    first, kinds = values[0], set(map(type, values))
    kind = type(first) if len(kinds) == 1 else object
    if kind is np.ndarray and _one_plain_dtype(values):
        return _write_arrays(values, sink)
    if kind is np.ndarray and (texts := _write_text_arrays(values, sink)):
        return texts
    if issubclass(kind, np.number | np.bool_) and _one_plain_dtype(values):
        return _dense(np.array(values), sink)
    if kind in (bool, float) or (kind is int and min(values) >= -(1 << 63) and max(values) < 1 << 63):
        return "python", _dense(np.array(values, kind), sink)
    if kind is bytes:
        return _write_strings("bytes", values, sink)
    if kind is str and (lines := Strings.of(values)):
        return _write_stacked(lines, sink)
    if kind is str:
        return _write_strings("str", [text.encode(errors="surrogatepass") for text in values], sink)
    if all(map(tensors.is_tensor, values)) and len({tensor.dtype for tensor in values}) == 1:
        arrays, names = zip(*map(tensors.to_array, values), strict=True)
        return "tensor", names[0], _write_arrays(arrays, sink)
    if kind is Ragged:
        halves = [value.values for value in values], [value.row_splits for value in values]
        return "splits", tuple(write_column(half, sink) for half in halves)
    if len(kinds) == 2 and NoneType in kinds and (optional := _write_optional(values, kinds, sink)):
        return optional
    if _one_structure(kind, values):
        parts = zip(*map(parts_of, values), strict=True)
        return "nest", _template(first), tuple(write_column(list(part), sink) for part in parts)
    return _write_pickles(values, sink)


def _write_optional(values: list[Any], kinds: set[type], sink: BufferLayout) -> Column | None:
    """Lay out numbers, text or arrays among which are Nones, with a placeholder for each of those."""
    (kind,) = kinds - {NoneType}
    known = [value for value in values if value is not None]
    if kind in (bool, int, float, str, bytes):
        placeholder = kind()
    elif (kind is np.ndarray or issubclass(kind, np.number | np.bool_)) and _one_plain_dtype(known):
        placeholder = known[0][:0] if known[0].ndim else known[0]
    else:
        return None
    valid = np.array([value is not None for value in values])
    filled = [placeholder if value is None else value for value in values]
    return "optional", _dense(valid, sink), write_column(filled, sink)


def _one_plain_dtype(values: list[Any]) -> bool:
    return values[0].dtype.kind in _PLAIN_KINDS and len({value.dtype for value in values}) == 1


def _write_text_arrays(arrays: list[NDArray[Any]], sink: BufferLayout) -> Column | None:
    """Lay out object arrays whose items are all `str` or all `bytes`. Return None for any others."""
    if any(array.dtype.kind != "O" for array in arrays):
        return None
    rows = [array.ravel().tolist() for array in arrays]
    shapes = tuple(array.shape for array in arrays)
    kinds = set(map(type, chain.from_iterable(rows)))
    if kinds == {str}:
        # msgpack makes a batch's strings again four times as fast as slicing does, but it refuses surrogates.
        with suppress(UnicodeEncodeError):
            return "packed", shapes, _write_strings("bytes", list(map(msgpack.Packer().pack, rows)), sink)
    if kinds in ({str}, {bytes}):
        return "texts", shapes, write_column(list(chain.from_iterable(rows)), sink)
    return None


def _one_structure(kind: type, values: list[Any]) -> bool:
    first = values[0]
    if kind not in (tuple, list, dict) and not (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return False
    if len(first) > _MAX_PARTS and not hasattr(next(iter(parts_of(first))), "shape"):
        return False
    return len(set(map(tuple if kind is dict else len, values))) == 1


def _template(container: Any) -> bytes | None:
    return None if type(container) is tuple else pickling.dumps(rebuild(container, [None] * len(container)))


def _dense(array: NDArray[Any], sink: BufferLayout) -> Column:
    return "dense", array.dtype.str, array.shape, sink.put(array)


def _write_stacked(arrays: Any, sink: BufferLayout) -> Column:
    if is_nested(arrays):
        return "nest", _template(arrays), tuple(_write_stacked(part, sink) for part in parts_of(arrays))
    if type(arrays) is Pile:
        first, count = arrays.parts[0], sum(map(len, arrays.parts))
        return "dense", first.dtype.str, (count, *first.shape[1:]), sink.put_all(arrays.parts)
    if type(arrays) is Strings:
        bounds = arrays.bounds()
        items = arrays.encoding, _joined(arrays.runs(), int(bounds[-1]), sink), _dense(bounds, sink)
        return items if len(arrays.shape) == 1 else ("texts", (arrays.shape[1:],) * arrays.shape[0], items)
    if isinstance(arrays, LazyColumn):
        return _write_lazy(arrays, sink)
    if tensors.is_tensor(arrays):
        array, name = tensors.to_array(arrays)
        return "tensor", name, _dense(array, sink)
    if arrays.dtype.kind in _PLAIN_KINDS:
        return _dense(arrays, sink)
    if not len(arrays):  # These are the items of lists that are all empty.
        return _write_lazy(Objects([]), sink)
    rows = arrays.tolist() if arrays.dtype.kind == "O" and arrays.ndim == 1 else list(arrays)
    return write_column(rows, sink)


def _write_lazy(column: LazyColumn, sink: BufferLayout) -> Column:
    match column:
        case Nullable(values, valid):
            return "optional", _dense(valid, sink), _write_stacked(values, sink)
        case Lists(form, values, bounds):
            return "lists", form, _dense(bounds, sink), _write_stacked(values, sink)
        case PythonNumbers(values):
            return "python", _dense(values, sink)
    return "objects", write_column(column.items(), sink) if len(column) else _dense(np.empty(0), sink)


def _write_arrays(arrays: Sequence[NDArray[Any]], sink: BufferLayout) -> Column:
    dtype, shapes = arrays[0].dtype, [array.shape for array in arrays]
    large = sum(array.nbytes for array in arrays) >= LARGE * len(arrays)
    if large or not shapes[0] or len(set(map(len, shapes))) > 1:
        return "apart", dtype.str, tuple(shapes), tuple(map(sink.put, arrays))
    if len(set(shapes)) == 1:
        return _dense(np.array(arrays, dtype), sink)
    flat = np.concatenate(arrays, axis=None, dtype=dtype)
    bounds = _bounds([array.size for array in arrays], sink)
    return "ragged", _dense(flat, sink), bounds, _dense(np.array(shapes, np.int64), sink)


def _bounds(sizes: list[int], sink: BufferLayout) -> Column:
    return _dense(np.cumsum([0, *sizes], dtype=np.int64), sink)


def _write_strings(kind: str, strings: list[bytes], sink: BufferLayout) -> Column:
    sizes = list(map(len, strings))
    return kind, _joined(strings, sum(sizes), sink), _bounds(sizes, sink)


def _joined(strings: Sequence[bytes | memoryview], nbytes: int, sink: BufferLayout) -> Column:
    return "dense", "|u1", (nbytes,), sink.put_joined(strings, nbytes)


def _problem_loading(kind: type, data: bytes) -> Exception | None:
    """Unpickle the first value of each type, while an error can still name its element."""
    if kind not in _known_to_load:
        try:
            pickle.loads(data)
        except Exception as error:
            problem = pickle.PicklingError(
                f"{kind.__name__!r} object can be pickled but not unpickled ({error!r})"
            )
            problem.__cause__ = error
            return problem
        _known_to_load.add(kind)
    return None


def _write_pickles(values: list[Any], sink: BufferLayout) -> Column:
    pickles, errors = [], {}
    for row, data in enumerate(pickling.dumps_each(values)):
        if isinstance(data, Exception):
            errors[row] = data
        elif problem := _problem_loading(type(values[row]), data):
            errors[row] = problem
        else:
            pickles.append(data)
    if errors:
        raise UnpicklableRows(errors)
    return _write_strings("pickle", pickles, sink)


class BlockWriter(BufferLayout):
    """A sink for one delivery. Large batches are made in the block; the rest is copied there at the end."""

    def __init__(self, room: Callable[[int], Buffer], has_block: bool) -> None:
        """`room(nbytes)` returns the block with at least that size. Growing it keeps what was written."""
        super().__init__()
        self._grow, self._has_block = room, has_block
        self._mapped: dict[int, Buffer] = {}  # The keys are addresses, which change as the block grows.

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        nbytes = prod(shape) * dtype.itemsize
        if nbytes <= INLINE or dtype.kind not in "biufc":
            return np.empty(shape, dtype)
        offset = self.claim(nbytes)
        buffer = self._room()
        self._mapped[_address(buffer)] = buffer
        return np.ndarray(shape, dtype, buffer, offset)

    def put(self, array: NDArray[Any]) -> int:
        if self._mapped and array.flags.c_contiguous:
            address = _address(array)
            for start, buffer in self._mapped.items():
                if start <= address < start + len(buffer):
                    return address - start
        return super().put(array)

    def finish(self) -> bytes:
        """Return the delivery's bytes if they fit in a message. Otherwise copy them to the block, and return none."""
        if not self._has_block and self.size <= INLINE:
            return self.copy_to(np.zeros(self.size, np.uint8)).tobytes()
        self.copy_to(self._room())
        return b""

    def _room(self) -> Buffer:
        self._has_block = True
        return self._grow(self.size)


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])
