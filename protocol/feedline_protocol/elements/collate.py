"""Stacks elements into a batch, leaf by leaf, either all at once or as they arrive."""

from collections.abc import Callable, Iterable
from functools import partial
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.elements import tensors
from feedline_protocol.elements.copying import copy_rows
from feedline_protocol.elements.deferred import Deferred
from feedline_protocol.elements.structure import (
    EXACT_IN_FLOAT,
    ListValue,
    array_bytes,
    as_numbers,
    copy_value,
    fill,
    map_fields,
    zip_fields,
    zip_leaves,
)

ALIGNMENT = 64  # Each array in a block starts at a multiple of this many bytes.
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]

LARGE = 1 << 14  # From this many bytes, an array is worth a copy of its own.
NUMERIC = (np.ndarray, np.number, np.bool_, np.datetime64, np.void, int, float, complex)
_INTEGERS = (int, np.integer)
_PYTHON_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


def objects(values: list[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object, len(values))


def as_object_array(array: NDArray[Any]) -> NDArray[np.object_]:
    """Return a vector of numbers as Python's own. Times stay numpy's, since a cast would make integers of some."""
    return objects(list(array)) if array.dtype.kind in "mM" else array.astype(object, copy=False)


def as_array(leaf: Any) -> NDArray[Any]:
    """Return a leaf as an array. Text gets dtype object, since numpy's string dtypes can truncate it."""
    if type(leaf) is np.ndarray and leaf.dtype.kind not in "SUT":
        return leaf
    if tensors.is_any_tensor(leaf):
        return tensors.to_array(leaf)[0]
    if not isinstance(leaf, NUMERIC):
        return objects([leaf]).reshape(())
    array = np.asarray(leaf)
    return array.astype(object) if array.dtype.kind in "SUT" else array


def common_dtype(arrays: list[NDArray[Any]]) -> np.dtype[Any]:
    return np.result_type(*{array.dtype for array in arrays})


def like_inputs(result: NDArray[Any], inputs: list[Any]) -> Any:
    """Return `result` as a tensor if it was made from tensors."""
    if not all(map(tensors.is_any_tensor, inputs)):
        return result
    same = len({tensor.dtype for tensor in inputs}) == 1
    return tensors.from_array(result, tensors.to_array(inputs[0])[1] if same else result.dtype.name)


def stack(elements: list[Any], allocate: Allocate = np.empty) -> Any:
    return zip_fields(partial(stack_leaves, allocate), elements)


def stack_scalars(values: list[Any], kinds: set[type]) -> NDArray[Any] | None:
    """Stack numbers that are all of one type, or return None."""
    kind = type(values[0])
    dtype = _PYTHON_DTYPES.get(kind, kind)
    if len(kinds) > 1 or not issubclass(dtype, np.number | np.bool_) or issubclass(dtype, np.timedelta64):
        return None
    try:
        return np.fromiter(values, dtype, len(values))
    except OverflowError:
        return None


def stack_leaves(allocate: Allocate, values: list[Any], path: str) -> Any:
    kinds = set(map(type, values))
    if Deferred in kinds:
        return stack_leaves(allocate, [v.array() if type(v) is Deferred else v for v in values], path)
    if (scalars := stack_scalars(values, kinds)) is not None:
        return scalars
    if list in kinds or ListValue in kinds:
        return _stack_lists(allocate, values, path)
    if len(kinds) == 2 and NoneType in kinds:
        (other,) = kinds - {NoneType}
        if issubclass(other, np.generic):
            return _stack_with_nulls(values, other)
    if kinds == {int}:
        return np.array(values, np.uint64) if min(values) >= 0 and max(values) < 1 << 64 else objects(values)
    if not any(issubclass(kind, NUMERIC) for kind in kinds) and not tensors.is_any_tensor(values[0]):
        return objects(values)
    if len(kinds) > 1 and any(abs(int(v)) > EXACT_IN_FLOAT for v in values if isinstance(v, _INTEGERS)):
        whole = all(issubclass(kind, int | np.signedinteger) for kind in kinds)
        if not whole and not any(isinstance(value, np.ndarray) and value.ndim for value in values):
            return objects(values)  # A common dtype would round the large integers.
    plain = kinds == {np.ndarray} and not any(value.dtype.kind in "SUT" for value in values)
    arrays = values if plain else [as_array(value) for value in values]
    shape = arrays[0].shape
    for number, array in enumerate(arrays):
        if array.shape != shape:
            raise ValueError(
                f"element{path} has shape {shape} in sample 0 but {array.shape} in sample {number}. "
                "Give the samples one size before batch(), or pad them."
            )
    batch = allocate((len(arrays), *shape), common_dtype(arrays))
    for row, array in enumerate(arrays):
        batch[row, ...] = array
    return like_inputs(batch, values)


def _stack_with_nulls(values: list[Any], kind: type) -> NDArray[np.object_]:
    """Stack numpy scalars among which are Nones. Numbers become Python's own, and others stay as they are."""
    if issubclass(kind, np.integer | np.floating | np.bool_) and not issubclass(kind, np.timedelta64):
        return objects([None if value is None else value.item() for value in values])
    return objects(values)


def _stack_lists(allocate: Allocate, values: list[Any], path: str) -> Any:
    """Lists of numbers stack as arrays do. Any other list stays whole, whatever its length."""
    arrays = [as_numbers(value) if isinstance(value, list) else value for value in values]
    if all(type(array) is np.ndarray for array in arrays):
        return stack_leaves(allocate, arrays, path)
    return objects(list(map(copy_value, values)))


_BLANK = np.empty(0)


class Stacker:
    """Gives the same result as `stack`, but copies large leaves into the batch while they are in the CPU's cache."""

    def __init__(self, size: int, allocate: Allocate) -> None:
        self._size, self._allocate = size, allocate
        self._like: Any = None  # This has the structure of the first element.
        self._columns: list[_Column] = []  # These are used if a leaf is large and all elements are alike.
        self._whole: list[Any] = []  # Otherwise the elements are kept here.

    def add(self, more: Iterable[Any]) -> None:
        elements = list(more)
        if not self._columns and not self._whole:
            firsts: list[Any] = []
            map_fields(firsts.append, elements[0])
            if any(array_bytes(leaf) >= LARGE for leaf in firsts):
                self._like = map_fields(lambda _: _BLANK, elements[0])
                self._columns = [_Column(leaf, self._size, self._allocate) for leaf in firsts]
        if not self._columns:
            self._whole += elements
            return
        by_leaf: list[list[Any]] = []
        try:
            zip_fields(lambda values, _: by_leaf.append(values[1:]), [self._like, *elements])
        except ValueError:  # The structures differ. `stack` will say in which sample.
            rows = zip(*(column.values() for column in self._columns), strict=True)
            self._whole, self._columns = [*(fill(self._like, row) for row in rows), *elements], []
        else:
            for column, values in zip(self._columns, by_leaf, strict=True):
                column.add(values)

    def result(self) -> Any:
        if not self._columns:
            return stack(self._whole, self._allocate)
        columns = iter(self._columns)
        return zip_leaves(lambda _, path: next(columns).result(self._allocate, path), [self._like])


class _Column:
    """One leaf of every element. Large arrays go into the batch for as long as they are like the first."""

    def __init__(self, first: Any, size: int, allocate: Allocate) -> None:
        self._batch: NDArray[Any] | None = None
        self._placed = 0
        self._rest: list[Any] = []
        self._tensor_dtype: str | None
        array, self._tensor_dtype = tensors.to_array(first) if tensors.is_any_tensor(first) else (first, None)
        if type(array) in (np.ndarray, Deferred) and array.nbytes >= LARGE and array.dtype.kind in "biufc":
            self._batch = allocate((size, *array.shape), common_dtype([array]))
            self._form = array.shape, first.dtype

    def add(self, values: list[Any]) -> None:
        if self._batch is None or self._rest or not self._are_like_first(values):
            self._rest += values
            return
        rows = self._batch[self._placed : self._placed + len(values)]
        if type(values[0]) is Deferred:
            for value, row in zip(values, rows, strict=True):
                value.write(row)
        else:
            arrays = [tensors.to_array(value)[0] for value in values] if self._tensor_dtype else values
            copy_rows(arrays, rows)
        self._placed += len(values)

    def values(self) -> list[Any]:
        placed = () if self._batch is None else self._batch[: self._placed]
        return [*map(self._like_first, placed), *self._rest]

    def result(self, allocate: Allocate, path: str) -> Any:
        if self._batch is not None and not self._rest:
            return self._like_first(self._batch)
        return stack_leaves(allocate, self.values(), path)

    def _are_like_first(self, values: list[Any]) -> bool:
        if self._tensor_dtype:
            same_kind = all(map(tensors.is_any_tensor, values))
        else:
            same_kind = set(map(type, values)) in ({np.ndarray}, {Deferred})
        return same_kind and {(value.shape, value.dtype) for value in values} == {self._form}

    def _like_first(self, array: NDArray[Any]) -> Any:
        return tensors.from_array(array, self._tensor_dtype) if self._tensor_dtype else array
