"""Ops that rearrange an array's values, or report its shape."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline import checks
from feedline.ops.base import Array, ArrayOp, Sizes, components, current_sizes, dtype_of_kind, sizes
from feedline_protocol.errors import PipelineError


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


@dataclass(frozen=True, eq=False, repr=False)
class Shape(ArrayOp):
    name = "shape"
    out_type: str

    def compute(self, batches: list[Array]) -> Array:
        count, *dimensions = batches[0].shape
        return np.array([dimensions], self.out_type).repeat(count, axis=0)


def concat(axis: int = 0) -> Concat:
    """Join the parts of a tuple, list or dict along an axis that they already have."""
    return Concat(checks.integer(axis, "ops.concat's axis"))


def tile(multiples: Sizes) -> Tile:
    """Repeat the array `multiples[i]` times along each axis i."""
    return Tile(sizes(multiples, "ops.tile's multiples", 0))


def reshape(shape: Sizes) -> Reshape:
    """Give the same values another shape. One size may be -1, for whatever is left."""
    checked = sizes(shape, "ops.reshape's shape", -1)
    if isinstance(checked, tuple) and checked.count(-1) > 1:
        raise PipelineError(f"ops.reshape's shape must have at most one -1, not {shape!r:.80}.")
    return Reshape(checked)


def shape(out_type: DTypeLike = "int32") -> Shape:
    """Give the array's shape, as a vector."""
    return Shape(
        dtype_of_kind(out_type, "ops.shape's out_type", "iu", "a type of integer, such as int64").name
    )
