"""Batching sequences of differing lengths: padded, or ragged."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.collate import Allocate, as_array, common_dtype, like_inputs, stack
from feedline_protocol.ragged import Ragged
from feedline_protocol.structure import is_nested, map_leaves, outline, rebuild, same_container, zip_leaves

Dims = tuple[int | None, ...]
_SCALARS = (int, float, str, bytes, np.generic)


def _holds_sequences(value: Any) -> bool:
    return is_nested(value) and not (type(value) is list and (not value or isinstance(value[0], _SCALARS)))


def with_arrays(element: Any) -> Any:
    """Here a list of numbers or words, as tokenisers return, is a sequence rather than structure."""
    return element if type(element) is np.ndarray else map_leaves(_sequence, element, _holds_sequences)


def _sequence(leaf: Any) -> Any:
    if type(leaf) is not list:
        return leaf
    return np.array(leaf, np.int64 if not leaf else object if isinstance(leaf[0], str | bytes) else None)


def shared_dtype(arrays: list[NDArray[Any]]) -> np.dtype[Any]:
    """Empty rows have no say: `np.array([])` is of floats."""
    return common_dtype([array for array in arrays if array.size] or arrays)


def for_each_leaf(fn: Callable[..., Any], like: Any, *settings: Any) -> Any:
    """Call `fn(leaf, *settings)`. A setting has the structure of `like`, or is one value for all of it."""
    if not is_nested(like):
        return fn(like, *settings)
    for setting in settings:
        if is_nested(setting) and not same_container(
            like, type(like)(setting) if type(like) is tuple else setting
        ):
            raise ValueError(
                f"the element is {outline(like)}, but its padding is given as {outline(setting)}"
            )
    keys = like if isinstance(like, Mapping) else range(len(like))
    parts = (for_each_leaf(fn, like[k], *(s[k] if is_nested(s) else s for s in settings)) for k in keys)
    return rebuild(like, parts)


def wanted_dims(shape: Any, rank: int, open_size: int | None = None) -> Dims:
    """A padded shape as a tuple, with `open_size` for each dimension that it leaves open."""
    dims = [None] * rank if shape is None else [shape] if np.ndim(shape) == 0 else list(shape)
    if len(dims) != rank:
        raise ValueError(f"padded_shapes has {dims}, but the leaf has {rank} dimensions")
    return tuple(open_size if size is None or size < 0 else int(size) for size in dims)


class _Rows:
    """The matching leaves of several elements."""

    def __init__(self, leaves: list[Any], path: str) -> None:
        self.leaves, self.path = leaves, path


def pad(
    elements: list[Any],
    allocate: Allocate,
    shapes: Any = None,
    values: Any = None,
    open_size: int | None = None,
) -> Any:
    rows = zip_leaves(_Rows, list(map(with_arrays, elements)))
    return for_each_leaf(lambda *leaf: _pad_leaf(*leaf, open_size, allocate), rows, shapes, values)  # type: ignore[call-arg]


def _pad_leaf(rows: _Rows, shape: Any, value: Any, open_size: int | None, allocate: Allocate) -> Any:
    arrays = list(map(as_array, rows.leaves))
    shapes = [array.shape for array in arrays]
    if len(set(map(len, shapes))) > 1:
        raise ValueError(
            f"element{rows.path} has differing numbers of dimensions: {sorted(set(shapes))!r:.200}"
        )
    longest = tuple(map(max, zip(*shapes, strict=True)))
    wanted = wanted_dims(shape, len(longest), open_size)
    if not longest:
        return stack(rows.leaves, allocate)
    dims = tuple(size if limit is None else limit for size, limit in zip(longest, wanted, strict=True))
    if any(size > limit for size, limit in zip(longest, dims, strict=True)):
        raise ValueError(
            f"element{rows.path} reaches shape {longest}, beyond the padded shape {dims}. Cut it first."
        )
    batch = allocate((len(arrays), *dims), shared_dtype(arrays))
    batch[...] = _blank(arrays, batch.dtype) if value is None else value
    if len(dims) == 1:
        for row, array in enumerate(arrays):
            batch[row, : len(array)] = array
    else:
        for row, array in enumerate(arrays):
            batch[(row, *map(slice, array.shape))] = array
    return like_inputs(batch, rows.leaves)


def _blank(arrays: list[NDArray[Any]], dtype: np.dtype[Any]) -> Any:
    if dtype.kind != "O":
        return 0
    return "" if any(isinstance(array.flat[0], str) for array in arrays if array.size) else b""


def make_ragged(elements: list[Any], splits_dtype: str) -> Any:
    def join(leaves: list[Any], path: str) -> Any:
        arrays = list(map(as_array, leaves))
        if not any(array.ndim for array in arrays):
            return stack(leaves)
        if len({(array.ndim, array.shape[1:]) for array in arrays}) > 1:
            raise ValueError(f"element{path} may differ only in its first dimension. Use padded_batch.")
        values = np.concatenate(arrays, dtype=shared_dtype(arrays), casting="unsafe")
        return Ragged(like_inputs(values, leaves), np.cumsum([0, *map(len, arrays)], dtype=splits_dtype))

    return zip_leaves(join, list(map(with_arrays, elements)))
