"""Sources of values that the trainer already has."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.fingerprint import file_samples
from feedline.io.stores import redacted
from feedline_engine.source import Source
from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import Allocate, as_array, objects
from feedline_protocol.elements.columns import Columns, stacks_back
from feedline_protocol.elements.copying import private_copy
from feedline_protocol.elements.specs import TensorSpec, spec_of
from feedline_protocol.elements.structure import leaves, map_leaves
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices
from feedline_protocol.shm.reading import read_column
from feedline_protocol.shm.writing import Buffer, BufferLayout, Column, write_column

_COPIED_BELOW = 1 << 20  # An array of so many bytes or more is not copied, so that it is not held twice.
_PACKED_FROM = 1024  # A list of so many items or more travels as a _PackedList.


class Range(Source):
    """Evenly spaced numbers, for `Dataset.range`."""

    frozen = True

    def __init__(self, start: int, step: int, length: int, dtype: np.dtype[Any]) -> None:
        self._start, self._step, self._length, self._dtype = start, step, length, dtype

    def __len__(self) -> int:
        return self._length

    def read(self, indices: Indices) -> Columns:
        values = indices * self._step + self._start
        return Columns(len(indices), values.astype(self._dtype, copy=False))

    def spec(self) -> TensorSpec:
        return TensorSpec((), self._dtype)

    def __sampled_fingerprint__(self) -> Any:
        return "Range", self._start, self._step, self._length, self._dtype


class _PackedList:
    """A list laid out in one buffer, which workers share instead of each unpickling a copy."""

    def __init__(self, items: Sequence[Any]) -> None:
        sink = BufferLayout()
        self._count = len(items)
        self._column: Column = write_column(list(items), sink)
        self._buffer: Buffer = sink.copy_to(np.zeros(sink.size, np.uint8))

    def __len__(self) -> int:
        return self._count

    def take(self, indices: Indices) -> list[Any]:
        return list(read_column(self._column, self._buffer, self._count, indices, copy=True))

    def __fingerprint__(self) -> Any:
        return self.take(np.arange(self._count))


def to_arrays(value: Any, where: str) -> Any:
    """Convert as tf.data does: tuples and dicts are structure, and a list becomes an array."""
    return map_leaves(
        lambda leaf: _to_array(leaf, where), value, lambda part: isinstance(part, tuple | Mapping)
    )


def _to_array(leaf: Any, where: str) -> Any:
    if tensors.is_tensor(leaf):
        return leaf.detach().contiguous()
    if isinstance(leaf, list | range):
        first = next(leaves(list(leaf[:1])), None)
        try:
            array = np.array(leaf, object if isinstance(first, str | bytes) else None)
            if array.dtype.kind in "SU":
                array = np.array(leaf, object)
            if array.dtype.kind == "O" and isinstance(next(iter(array.flat), None), list):
                raise ValueError("its rows differ in length")
        except ValueError as error:
            raise PipelineError(
                f"{where} cannot make an array of a list ({error}). Use from_sequence for rows of differing shapes."
            ) from None
    else:
        array = as_array(np.asarray(leaf) if hasattr(leaf, "__array__") else leaf)
    native = array.dtype.newbyteorder("=")
    return np.array(array, native, order="C", copy=True if array.nbytes < _COPIED_BELOW else None)


class Slices(Source):
    """The rows of arrays, for `from_tensor_slices`."""

    frozen = True
    fingerprint_is_fixed = True
    #: Whether the elements name files, which may move between a checkpoint and its use.
    of_paths = False

    def __init__(self, value: Any) -> None:
        arrays = to_arrays(value, "from_tensor_slices")
        shapes = [tuple(array.shape) for array in leaves(arrays)]
        if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
            raise PipelineError(
                f"from_tensor_slices needs arrays with the same first dimension, but their shapes are {shapes}. "
                "Use from_tensors for a single element."
            )
        self._length: int = shapes[0][0]
        self._spec = map_leaves(lambda spec: TensorSpec(spec.shape[1:], spec.dtype), spec_of(arrays))
        self._stacked = all(map(stacks_back, leaves(arrays)))
        self._arrays = arrays

    def __len__(self) -> int:
        return self._length

    def read(self, indices: Indices) -> Columns | list[Any]:
        return self.read_into(indices, np.empty)

    def read_into(self, indices: Indices, allocate: Allocate) -> Columns | list[Any]:
        allocate = allocate if self._stacked else np.empty
        columns = Columns(
            len(indices), map_leaves(lambda array: _take(array, indices, allocate), self._arrays)
        )
        return columns if self._stacked else list(map(private_copy, columns))

    def spec(self) -> Any:
        return self._spec if self._stacked else None

    def __fingerprint__(self) -> Any:
        return self._arrays

    def __sampled_fingerprint__(self) -> Any:
        if self.of_paths:
            return "Paths", file_samples.of_listing(self._length, self._arrays.__getitem__)
        return "Slices", self._arrays

    def __getstate__(self) -> dict[str, Any]:
        def pack(array: Any) -> Any:
            flat_objects = isinstance(array, np.ndarray) and array.dtype.kind == "O" and array.ndim == 1
            return _PackedList(array) if flat_objects and len(array) >= _PACKED_FROM else array

        return vars(self) | {"_arrays": map_leaves(pack, self._arrays)}


def _take(array: Any, indices: Indices, allocate: Allocate) -> Any:
    if isinstance(array, np.ndarray):
        rows = allocate((len(indices), *array.shape[1:]), array.dtype)
        return array.take(indices, 0, rows, "clip")  # The default mode would copy through a buffer.
    if isinstance(array, _PackedList):
        return objects(array.take(indices))
    values, name = tensors.to_array(array)
    return tensors.from_array(_take(values, indices, allocate), name)


class Single(Source):
    """One element, for `from_tensors`."""

    frozen = True

    def __init__(self, value: Any) -> None:
        arrays = to_arrays(value, "from_tensors")
        self._value = map_leaves(lambda array: array[()] if isinstance(array, np.ndarray) else array, arrays)

    def __len__(self) -> int:
        return 1

    def read(self, indices: Indices) -> list[Any]:
        return [private_copy(self._value) for _ in range(len(indices))]

    def spec(self) -> Any:
        return spec_of(self._value)

    def __sampled_fingerprint__(self) -> Any:
        return "Single", self._value


class Owned(Source):
    """The elements of one window, which `window` gives as a dataset."""

    frozen = True

    def __init__(self, values: list[Any], spec: Any) -> None:
        self._values, self._spec = values, spec

    def __len__(self) -> int:
        return len(self._values)

    def read(self, indices: Indices) -> list[Any]:
        return [private_copy(self._values[index]) for index in indices.tolist()]

    def __sampled_fingerprint__(self) -> Any:
        return "Owned", self._values

    def spec(self) -> Any:
        return self._spec


def _length_of(items: Any, where: str) -> int:
    if not hasattr(items, "__len__") or not hasattr(items, "__getitem__"):
        raise PipelineError(
            f"{where} must have __len__ and __getitem__, and {type(items).__name__} does not."
        )
    return len(items)


def _reads_in_batches(items: Any) -> bool:
    # A Hugging Face transform may pad to the rows of one read, which would make the output depend on timing.
    layout = getattr(items, "format", None)
    transformed = isinstance(layout, dict) and layout.get("type") == "custom"
    return callable(getattr(type(items), "__getitems__", None)) and not transformed


def _read_items(items: Any, indices: Indices) -> Iterable[Any]:
    if isinstance(items, _PackedList):
        return items.take(indices)
    if isinstance(items, range) and max(abs(items.start), abs(items.stop), abs(items.step)) < 1 << 62:
        return (indices * items.step + items.start).tolist()  # type: ignore[no-any-return]
    if len(indices) > 1 and _reads_in_batches(items):
        rows = items.__getitems__(indices.tolist())
        if isinstance(rows, list) and len(rows) == len(indices):  # Some return a collated batch instead.
            return rows
    values = map(items.__getitem__, indices.tolist())
    # A function may write to its input, which must not reach the next epoch.
    return map(private_copy, values) if type(items) in (list, tuple, np.ndarray, np.memmap) else values


class Items(Source):
    """Any object with `__len__` and `__getitem__`, for `from_sequence`."""

    fingerprint_is_fixed = True  # This applies only if `frozen` is true.

    def __init__(self, items: Any) -> None:
        self._length = _length_of(items, "from_sequence's argument")
        self.frozen = type(items) in (list, tuple, range, np.ndarray, np.memmap)
        self._items = list(items) if type(items) is list else items

    def __len__(self) -> int:
        return self._length

    def read(self, indices: Indices) -> Iterable[Any]:
        return _read_items(self._items, indices)

    def describe(self, index: int) -> str:
        if isinstance(self._items, list | tuple | _PackedList):
            (item,) = _read_items(self._items, np.array([index]))
            if isinstance(item, str | os.PathLike):
                return f"index {index} ({redacted(str(item))!r:.200})"
        return f"index {index}"

    def __fingerprint__(self) -> Any:
        return self._items

    def __sampled_fingerprint__(self) -> Any:
        return "Items", self._length, self._items

    def __getstate__(self) -> dict[str, Any]:
        if type(self._items) in (list, tuple) and self._length >= _PACKED_FROM:
            return vars(self) | {"_items": _PackedList(self._items)}
        return vars(self)


class Factory(Source):
    """A sequence that each reading process makes for itself, for `from_factory`."""

    frozen = True

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._length = _length_of(make(), "the result of from_factory's function")
        self._made: tuple[int, Any] | None = (
            None  # The pid of the process that made the object, and the object.
        )

    def __len__(self) -> int:
        return self._length

    def read(self, indices: Indices) -> Iterable[Any]:
        if self._made is None or self._made[0] != os.getpid():
            self._made = os.getpid(), self._make()
        return _read_items(self._made[1], indices)

    def __fingerprint__(self) -> Any:
        return self._make, self._length

    def __sampled_fingerprint__(self) -> Any:
        return "Factory", self._length, self._make

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made": None}
