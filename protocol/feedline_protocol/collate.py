"""Stacking elements into a batch, leaf by leaf."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_protocol import tensors
from feedline_protocol.structure import EXACT_IN_FLOAT, ListValue, as_numbers, copy_value, zip_fields

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]

LARGE = 1 << 14  # bytes from which an array is worth handling on its own
NUMERIC = (np.ndarray, np.number, np.bool_, np.datetime64, np.void, int, float, complex)
_PYTHON_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


def objects(values: list[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object, len(values))


def as_array(leaf: Any) -> NDArray[Any]:
    """Return a leaf as an array that holds all of it: text goes into objects, which nothing truncates."""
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
    if (scalars := stack_scalars(values, kinds)) is not None:
        return scalars
    if list in kinds or ListValue in kinds:
        return _stack_lists(allocate, values, path)
    if kinds == {int}:
        return np.array(values, np.uint64) if min(values) >= 0 and max(values) < 1 << 64 else objects(values)
    if not any(issubclass(kind, NUMERIC) for kind in kinds) and not tensors.is_any_tensor(values[0]):
        return objects(values)
    if len(kinds) > 1 and any(
        isinstance(v, int | np.integer) and abs(int(v)) > EXACT_IN_FLOAT for v in values
    ):
        whole = all(issubclass(kind, int | np.signedinteger) for kind in kinds)
        if not whole and not any(isinstance(value, np.ndarray) and value.ndim for value in values):
            return objects(values)  # a common dtype would round them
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


def _stack_lists(allocate: Allocate, values: list[Any], path: str) -> Any:
    """Lists of numbers stack as arrays do. Any other list stays whole, whatever its length."""
    arrays = [as_numbers(value) if isinstance(value, list) else value for value in values]
    if all(type(array) is np.ndarray for array in arrays):
        return stack_leaves(allocate, arrays, path)
    return objects(list(map(copy_value, values)))
