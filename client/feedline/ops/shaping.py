"""Ops that rearrange an element, keep a part of it, or report its shape."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from feedline import checks
from feedline.ops.base import Array, ArrayOp, Op, Sizes, components, current_sizes, dtype_of_kind, sizes
from feedline.variable import Variable
from feedline_protocol.elements.structure import is_nested, outline
from feedline_protocol.errors import PipelineError

Key: TypeAlias = int | str
Bounds: TypeAlias = int | Variable | Sequence[int | Variable | None]


@dataclass(frozen=True, eq=False, repr=False)
class Concat(ArrayOp):
    name = "concat"
    axis: int

    def operands(self, arguments: tuple[Any, ...]) -> list[Any]:
        return components(arguments)

    def compute(self, batches: list[Array]) -> Array:
        axis = self.axis_of(self.axis, min((batch.ndim - 1 for batch in batches), default=0))
        if len({(batch.ndim, batch.shape[:axis], batch.shape[axis + 1 :]) for batch in batches}) > 1:
            raise ValueError(
                f"{self!r}: the shapes {[batch.shape[1:] for batch in batches]} differ on another axis. "
                "Change the axis, or reshape first."
            )
        if len({batch.dtype == object for batch in batches}) > 1:
            raise TypeError(f"{self!r} was given both text and numbers. Select the parts to join first.")
        return np.concatenate(batches, axis)


def concat(axis: int = 0) -> Concat:
    """Join the parts of a tuple, list or dict.

    Args:
        axis: The existing axis to join along.
    """
    return Concat(checks.integer(axis, "ops.concat's axis"))


@dataclass(frozen=True, eq=False, repr=False)
class Tile(ArrayOp):
    name = "tile"
    multiples: Any

    def compute(self, batches: list[Array]) -> Array:
        multiples = current_sizes(self.multiples, "ops.tile's multiples", 0)
        if len(multiples) != batches[0].ndim - 1:
            raise ValueError(
                f"{self!r}: the element's shape is {batches[0].shape[1:]}. Give one multiple for each axis."
            )
        return np.tile(batches[0], (1, *multiples))


def tile(multiples: Sizes) -> Tile:
    """Repeat an array.

    Args:
        multiples: The number of copies along each axis.
    """
    return Tile(sizes(multiples, "ops.tile's multiples", 0))


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(ArrayOp):
    name = "reshape"
    shape: Any

    def compute(self, batches: list[Array]) -> Array:
        (batch,) = batches
        wanted = current_sizes(self.shape, "ops.reshape's shape", -1)
        try:
            return batch.reshape(len(batch), *wanted)
        except ValueError:
            raise ValueError(
                f"{self!r}: an element of shape {batch.shape[1:]} has {math.prod(batch.shape[1:])} values, which "
                f"do not fit {wanted}. Change the shape; one size may be -1."
            ) from None


def reshape(shape: Sizes) -> Reshape:
    """Give the same values another shape.

    Args:
        shape: The new shape. One size may be -1, for whatever is left.
    """
    checked = sizes(shape, "ops.reshape's shape", -1)
    if isinstance(checked, tuple) and checked.count(-1) > 1:
        raise PipelineError(f"ops.reshape's shape must have at most one -1, not {shape!r:.80}.")
    return Reshape(checked)


@dataclass(frozen=True, eq=False, repr=False)
class Shape(ArrayOp):
    name = "shape"
    out_type: str

    def compute(self, batches: list[Array]) -> Array:
        count, *dimensions = batches[0].shape
        return np.array([dimensions], self.out_type).repeat(count, axis=0)


def shape(out_type: DTypeLike = "int32") -> Shape:
    """Give an array's shape, as a vector.

    Args:
        out_type: The vector's integer dtype.
    """
    return Shape(
        dtype_of_kind(out_type, "ops.shape's out_type", "iu", "a type of integer, such as int64").name
    )


class Identity(Op):
    name = "identity"

    def __call__(self, *arguments: Any) -> Any:
        return arguments[0] if len(arguments) == 1 else arguments

    batched = __call__


def identity() -> Identity:
    """Give the element as it is."""
    return Identity()


@dataclass(frozen=True, eq=False, repr=False)
class Select(Op):
    name = "select"
    keys: tuple[Key, ...]
    unwrap: bool = False

    def __call__(self, *arguments: Any) -> Any:
        element = arguments[0] if len(arguments) == 1 and is_nested(arguments[0]) else arguments
        values = tuple(self._part(element, key) for key in self.keys)
        if self.unwrap:
            return values[0] if len(values) == 1 else values
        return dict(zip(self.keys, values, strict=True)) if isinstance(element, Mapping) else values

    batched = __call__

    def _part(self, element: Any, key: Key) -> Any:
        if key in getattr(element, "_fields", ()):
            return getattr(element, str(key))
        if key not in (element if isinstance(element, Mapping) else range(-len(element), len(element))):
            raise LookupError(
                f"{self!r}: there is no {key!r} in {outline(element)}. Select only what it has."
            )
        return element[key]


def select(keys: Key | Sequence[Key], *more: Key, unwrap: bool = False) -> Select:
    """Keep some keys of a dict, or some positions of a tuple, in the given order.

    Args:
        keys: A key, or a list of them.
        *more: Further keys, so that `select("a", "b")` is `select(["a", "b"])`.
        unwrap: Whether to give the values alone: one as it is, and several as a tuple.
    """
    given = [*(keys if isinstance(keys, list | tuple) else [keys]), *more]
    if not given:
        raise PipelineError("ops.select's keys are empty. Name at least one to keep.")
    what = "a key of ops.select that is not a string"
    checked = tuple(key if isinstance(key, str) else checks.integer(key, what) for key in given)
    return Select(checked, checks.flag(unwrap, "ops.select's unwrap"))


@dataclass(frozen=True, eq=False, repr=False)
class StridedSlice(ArrayOp):
    name = "strided_slice"
    begin: Any
    end: Any
    strides: Any = None
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0

    def compute(self, batches: list[Array]) -> Array:
        (batch,) = batches
        begin = current_sizes(self.begin, "ops.strided_slice's begin", open_ended=True)
        end = current_sizes(self.end, "ops.strided_slice's end", open_ended=True)
        strides = current_sizes(self.strides or (1,) * len(begin), "ops.strided_slice's strides")
        _check_bounds(begin, end, strides)
        index = [
            self._index(1 << i, *bounds) for i, bounds in enumerate(zip(begin, end, strides, strict=True))
        ]
        try:
            return batch[(slice(None), *index)]
        except IndexError:
            raise IndexError(
                f"{self!r} reaches outside an element of shape {batch.shape[1:]}. Give at most one entry for "
                "each axis, and shrink only at an index that exists."
            ) from None

    def _index(self, bit: int, begin: int | None, end: int | None, stride: int) -> Any:
        if self.ellipsis_mask & bit:
            return ...
        if self.new_axis_mask & bit:
            return None
        if self.shrink_axis_mask & bit:
            return begin or 0
        return slice(None if self.begin_mask & bit else begin, None if self.end_mask & bit else end, stride)


def _check_bounds(begin: Any, end: Any, strides: Any) -> None:
    if len({len(each) for each in (begin, end, strides) if isinstance(each, tuple)}) > 1:
        raise PipelineError(
            f"ops.strided_slice's begin, end and strides must have one length, not {begin}, {end} and {strides}."
        )
    if isinstance(strides, tuple) and 0 in strides:
        raise PipelineError(f"ops.strided_slice's strides must be above or below 0, not {strides}.")


def strided_slice(
    begin: Bounds,
    end: Bounds,
    strides: Bounds | None = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> StridedSlice:
    """Give `element[begin[0]:end[0]:strides[0], ...]`. Bit i of a mask acts on entry i.

    Args:
        begin: Where each entry starts. None is an open end.
        end: Where each entry stops. None is an open end.
        strides: Each entry's step, 1 by default.
        begin_mask: The entries whose `begin` is ignored.
        end_mask: The entries whose `end` is ignored.
        ellipsis_mask: The one entry that stands for `...`.
        new_axis_mask: The entries that add an axis of size 1.
        shrink_axis_mask: The entries that take the index `begin` and drop the axis.
    """
    where = "ops.strided_slice's"
    bounds = (
        sizes(begin, f"{where} begin", open_ended=True),
        sizes(end, f"{where} end", open_ended=True),
        None if strides is None else sizes(strides, f"{where} strides"),
    )
    _check_bounds(*bounds)
    masks = {
        "begin_mask": begin_mask,
        "end_mask": end_mask,
        "ellipsis_mask": ellipsis_mask,
        "new_axis_mask": new_axis_mask,
        "shrink_axis_mask": shrink_axis_mask,
    }
    masks = {name: checks.integer(mask, f"{where} {name}", 0) for name, mask in masks.items()}
    if masks["ellipsis_mask"].bit_count() > 1:
        raise PipelineError(f"{where} ellipsis_mask must have at most one bit set, not {ellipsis_mask:#b}.")
    return StridedSlice(*bounds, **masks)
