"""Batches sequences of differing lengths, padded or ragged. A language model's `labels` are padded with -100."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import ALIGNMENT, Allocate, as_array, common_dtype, like_inputs, stack
from feedline_protocol.elements.ragged import Ragged
from feedline_protocol.elements.structure import (
    as_sequence,
    is_nested,
    outline,
    rebuild,
    with_arrays,
    zip_leaves,
)
from feedline_protocol.hashing import Indices

#: The label that PyTorch's and Hugging Face's losses leave out.
IGNORED = -100
_SHORT_ROW = 512  # Up to this many items, copying a row twice costs less than a numpy call for it.


def label_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return a dtype that holds both labels of `dtype` and IGNORED, or None if the labels are not numbers."""
    if dtype.kind == "u":
        return np.dtype(np.int64)
    return dtype if dtype.kind in "if" else None


class LabelPadding:
    """A padding value that means IGNORED for labels that are numbers, and the default padding for others."""


def padding_for(dtype: np.dtype[Any], value: Any) -> tuple[np.dtype[Any], Any]:
    """Return the dtype and the padding value of a batch whose rows have `dtype`."""
    if value is not LabelPadding:
        return dtype, value
    signed = label_dtype(dtype)
    return (dtype, None) if signed is None else (signed, IGNORED)


def with_label_padding(fields: Mapping[Any, Any], values: Any) -> Any:
    """Return a dict's padding values. If it has `input_ids`, the pad token must not fill its labels or masks."""
    if "input_ids" not in fields:
        return values
    if not is_nested(values):
        values = {name: None if str(name).endswith(("mask", "masks")) else values for name in fields}
        values.pop("labels", None)
    if "labels" in fields and isinstance(values, Mapping) and values.get("labels") is None:
        return {**values, "labels": LabelPadding}
    return values


def labels_equal_tokens(labels: list[NDArray[Any]], tokens: list[NDArray[Any]]) -> bool:
    """Whether labels are the tokens themselves, apart from ignored ones. A model shifts such labels by one."""
    if any(ours.shape != theirs.shape for ours, theirs in zip(labels, tokens, strict=True)):
        return False
    joined = np.concatenate(labels)
    return bool(joined.size and ((joined == np.concatenate(tokens)) | (joined == IGNORED)).all())


def shared_dtype(arrays: list[NDArray[Any]]) -> np.dtype[Any]:
    """Return the common dtype of the arrays that are not empty, since `np.array([])` has dtype float."""
    if len({array.dtype for array in arrays}) == 1:
        return common_dtype(arrays[:1])
    return common_dtype([array for array in arrays if array.size] or arrays)


def check_filler(value: Any, dtype: np.dtype[Any], leaf: Any, what: str) -> Any:
    """Return `value`, unless numpy would round or wrap it on its way into an array of `dtype`."""
    if tensors.is_any_tensor(leaf) and tensors.to_array(leaf)[1] != as_array(leaf).dtype.name:
        return as_array(leaf.new_full((1,), value))[0]  # Arrays hold bfloat16 and the like as integer bits.
    if dtype.kind in "biu":
        given = np.asarray(value)
        with np.errstate(invalid="ignore"):
            if given.dtype.kind not in "biuf" or not np.array_equal(given.astype(dtype), given):
                raise ValueError(
                    f"{what} is {value!r:.80}, which {dtype} cannot hold. Change it, or cast first."
                )
    return value


def for_each_leaf(fn: Callable[..., Any], like: Any, *settings: Any, pads: bool = False) -> Any:
    """Call `fn(leaf, *settings)`. A setting has the structure of `like`, or is one value for all of it.

    A key that a setting leaves out gets None. With `pads`, the last setting is the padding values.
    """
    if not is_nested(like):
        return fn(like, *settings)
    for setting in settings:
        if is_nested(setting) and not _fits(setting, like):
            raise ValueError(
                f"the element is {outline(like)}, but its padding is given as {outline(setting)}"
            )
    if pads and isinstance(like, Mapping):
        settings = (*settings[:-1], with_label_padding(like, settings[-1]))
    keys = like if isinstance(like, Mapping) else range(len(like))
    parts = (for_each_leaf(fn, like[k], *(part_of(s, k) for s in settings), pads=pads) for k in keys)
    return rebuild(like, parts)


def _fits(setting: Any, like: Any) -> bool:
    if isinstance(like, Mapping):
        return isinstance(setting, Mapping) and setting.keys() <= like.keys()
    return not isinstance(setting, Mapping) and len(setting) == len(like)


def part_of(setting: Any, key: Any) -> Any:
    if isinstance(setting, Mapping):
        return setting.get(key)
    return setting[key] if is_nested(setting) else setting


def padded_dims(shape: Any, rank: int, open_size: int | None = None) -> tuple[int | None, ...]:
    """Return a padded shape as a tuple, with `open_size` for each dimension that it leaves open."""
    if shape is None:
        return (open_size,) * rank
    dims = [shape] if np.ndim(shape) == 0 else list(shape)
    if len(dims) != rank:
        raise ValueError(f"padded_shapes has {dims}, but the leaf has {rank} dimensions")
    return tuple(open_size if size is None or size < 0 else int(size) for size in dims)


class _Leaves:
    """The matching leaves of several elements. A tuple would be taken for structure."""

    def __init__(self, leaves: list[Any], path: str) -> None:
        self.leaves, self.path = leaves, path


def pad(
    elements: list[Any],
    allocate: Allocate,
    shapes: Any = None,
    values: Any = None,
    open_size: int | None = None,
) -> Any:
    """Stack elements into a batch, and pad each leaf with `values` to `shapes` or to the longest."""
    plain = set(map(type, elements)) == {np.ndarray}
    rows = _Leaves(elements, "") if plain else zip_leaves(_Leaves, list(map(with_arrays, elements)))
    return for_each_leaf(partial(_pad_leaf, open_size, allocate), rows, shapes, values, pads=True)


def _pad_leaf(open_size: int | None, allocate: Allocate, rows: _Leaves, shape: Any, value: Any) -> Any:
    short = _join_short(rows.leaves)
    if not short or not len(short.values):
        stated = 0 if shape is None else np.size(shape)
        rows = _Leaves(_with_empty_rows(rows.leaves, stated), rows.path)
        short = _join_short(rows.leaves)
    arrays = rows.leaves if short else [_rectangular(as_array(leaf), value) for leaf in rows.leaves]
    longest = (int(short.lengths.max()),) if short else _longest(arrays, rows.path)
    wanted = padded_dims(shape, len(longest), open_size)
    if not longest:
        return stack(rows.leaves, allocate)
    dims = tuple(size if limit is None else limit for size, limit in zip(longest, wanted, strict=True))
    if any(size > limit for size, limit in zip(longest, dims, strict=True)):
        raise ValueError(
            f"element{rows.path} reaches shape {longest}, beyond the padded shape {dims}. Cut it first."
        )
    dtype, value = padding_for(shared_dtype([short.values] if short else arrays), value)
    batch = allocate((len(arrays), *dims), dtype)
    if value is None:
        batch[...] = _default_padding(arrays, dtype)
    else:
        batch[...] = check_filler(value, dtype, rows.leaves[0], f"the padding value of element{rows.path}")
    if short:
        filled = np.arange(longest[0], dtype=np.int16) < short.lengths[:, None]
        batch[:, : longest[0]][filled] = short.values
    elif len(dims) == 1:
        flat, width = batch.reshape(-1), dims[0]  # One index is faster than two.
        for start, array in zip(range(0, batch.size, width or 1), arrays, strict=False):
            flat[start : start + len(array)] = array
    else:
        for row, array in enumerate(arrays):
            batch[row][tuple(slice(size) for size in array.shape)] = array
    return like_inputs(batch, rows.leaves)


def _with_empty_rows(leaves: list[Any], rank: int = 0) -> list[Any]:
    """Give each None and each empty list the inner dimensions of the other rows, or else `rank` in all."""
    empty = [leaf is None or (type(leaf) is np.ndarray and leaf.shape[:1] == (0,)) for leaf in leaves]
    if not any(empty):
        return leaves
    known = [leaf for leaf in leaves if leaf is not None]
    if all(empty):
        default = np.empty((0,) * min(rank, 1), np.int64)
        like = max(known, key=lambda leaf: (leaf.ndim, leaf.shape), default=default)
        inner = like.shape[1:] + (0,) * (rank - like.ndim)
    else:
        like = leaves[empty.index(False)]
        inner = np.shape(like)[1:] if type(like) is np.ndarray else ()
    if type(like) is not np.ndarray or not like.ndim:
        return leaves
    filler = np.empty((0, *inner), like.dtype)
    return [
        filler if lacks and (leaf is None or leaf.ndim != filler.ndim or leaf.shape[1:2] == (0,)) else leaf
        for leaf, lacks in zip(leaves, empty, strict=True)
    ]


def _rectangular(array: NDArray[Any], value: Any) -> NDArray[Any]:
    """Pad the inner sequences of a list of lists."""
    if array.dtype.kind != "O" or array.ndim != 1 or not array.size:
        return array
    if not all(isinstance(item, list | np.ndarray) for item in array):
        return array
    inner = [as_sequence(item) for item in array]
    return as_array(_pad_leaf(None, np.empty, _Leaves(inner, ""), None, value))


def pad_vectors(
    rows: list[Any], bounds: Indices, allocate: Allocate, shape: Any, value: Any
) -> list[NDArray[Any]] | None:
    """Pad many batches of short vectors in a few numpy calls, as `pad` would. Return None for any other input."""
    if len(bounds) < 3 or is_nested(value) or not (short := _join_short(rows)):
        return None
    dtype, counts = shared_dtype([short.values]), np.diff(bounds)
    widths = np.maximum.reduceat(short.lengths, bounds[:-1]).astype(np.int64)
    filler = np.empty((), dtype)
    try:
        (fixed,) = padded_dims(shape, 1)
        filler[...] = 0 if value is None else check_filler(value, dtype, rows[0], "")
    except (ArithmeticError, TypeError, ValueError):  # `pad` will report what is wrong.
        return None
    if fixed is not None:
        if not widths.max() <= fixed <= _SHORT_ROW:
            return None
        widths[:] = fixed
    sizes = counts * widths
    gaps = -sizes % max(1, ALIGNMENT // dtype.itemsize)
    # Each row is a run of values and a run of padding. A batch's last run also covers its alignment gap.
    runs = np.stack([short.lengths, widths.repeat(counts) - short.lengths], axis=1)
    runs[bounds[1:] - 1, 1] += gaps
    ends = (sizes + gaps).cumsum()
    flat = allocate((int(ends[-1]),), dtype)
    flat[...] = filler
    flat[np.tile([True, False], len(rows)).repeat(runs.ravel())] = short.values
    places = zip((ends - gaps - sizes).tolist(), counts.tolist(), widths.tolist(), strict=True)
    return [flat[start : start + count * width].reshape(count, width) for start, count, width in places]


class _Joined(NamedTuple):
    values: NDArray[Any]
    lengths: NDArray[np.int16]


def _join_short(leaves: list[Any]) -> _Joined | None:
    """Join leaves that are all short vectors of one numeric dtype, as tokens are."""
    first = leaves[0]
    if set(map(type, leaves)) != {np.ndarray} or first.ndim != 1 or first.dtype.kind not in "biufc":
        return None
    try:
        if max(lengths := list(map(len, leaves))) > _SHORT_ROW:
            return None
        return _Joined(np.concatenate(leaves, dtype=first.dtype, casting="no"), np.array(lengths, np.int16))
    except (TypeError, ValueError):  # A leaf has another dtype or another number of dimensions.
        return None


def _longest(arrays: list[NDArray[Any]], path: str) -> tuple[int, ...]:
    shapes = [array.shape for array in arrays]
    if len(set(map(len, shapes))) > 1:
        raise ValueError(f"element{path} has differing numbers of dimensions: {sorted(set(shapes))!r:.200}")
    return tuple(map(max, zip(*shapes, strict=True)))


def _default_padding(arrays: list[NDArray[Any]], dtype: np.dtype[Any]) -> Any:
    if dtype.kind != "O":
        return 0
    firsts = [array.flat[0] for array in arrays if array.size]
    if any(isinstance(first, str) for first in firsts):
        return ""
    return None if any(map(is_nested, firsts)) else b""


def make_ragged(elements: list[Any], splits_dtype: str) -> Any:
    def join(leaves: list[Any], path: str) -> Any:
        leaves = _with_empty_rows(leaves)
        arrays = list(map(as_array, leaves))
        if not any(array.ndim for array in arrays):
            return stack(leaves)
        if len({(array.ndim, array.shape[1:]) for array in arrays}) > 1:
            raise ValueError(f"element{path} may differ only in its first dimension. Use padded_batch.")
        values = np.concatenate(arrays, dtype=shared_dtype(arrays), casting="unsafe")
        return Ragged(like_inputs(values, leaves), np.cumsum([0, *map(len, arrays)], dtype=splits_dtype))

    return zip_leaves(join, list(map(with_arrays, elements)))
