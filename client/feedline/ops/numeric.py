"""Sums, products, roots and casts."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline import checks
from feedline.ops.base import (
    Array,
    ArrayOp,
    Sizes,
    components,
    current_sizes,
    is_repeatable,
    number_dtype,
    sizes,
    small_float,
)


class AddN(ArrayOp):
    name = "add_n"

    def operands(self, arguments: tuple[Any, ...]) -> list[Any]:
        return components(arguments)

    def compute(self, batches: list[Array]) -> Array:
        if len({batch.shape for batch in batches}) != 1:
            raise ValueError(
                f"{self!r} needs arrays of one shape, not {[batch.shape[1:] for batch in batches]}. "
                "Use ops.add to broadcast."
            )
        return reduce(np.add, [self.need(batch, "biufc", "numbers") for batch in batches])

    def exact(self, batches: list[Array], result: Array) -> bool:
        return is_repeatable(result)


@dataclass(frozen=True, eq=False, repr=False)
class Prod(ArrayOp):
    name = "prod"
    axis: Any = None
    keepdims: bool = False

    def compute(self, batches: list[Array]) -> Array:
        batch = self.need(batches[0], "biufc", "numbers")
        rank = batch.ndim - 1
        axes = range(rank) if self.axis is None else current_sizes(self.axis, "ops.prod's axis")
        places = tuple({self.axis_of(axis, rank) for axis in axes})
        return np.asarray(np.prod(batch, places, batch.dtype.type, keepdims=self.keepdims))

    def batched(self, *arguments: Any) -> Any:
        # numpy picks the order of a reduction from the layout, and floats round by that order.
        if any(isinstance(batch, np.ndarray) and batch.dtype.kind in "fc" for batch in arguments):
            return NotImplemented
        return super().batched(*arguments)


class Sqrt(ArrayOp):
    name = "sqrt"

    def compute(self, batches: list[Array]) -> Array:
        batch = self.need(batches[0], "biufc", "numbers")
        return np.sqrt(batch, dtype=small_float(batch.dtype).type)

    def exact(self, batches: list[Array], result: Array) -> bool:
        return is_repeatable(result)


@dataclass(frozen=True, eq=False, repr=False)
class Cast(ArrayOp):
    name = "cast"
    dtype: str

    def compute(self, batches: list[Array]) -> Array:
        batch = self.need(batches[0], "biufcmM", "numbers")
        drops_imaginary = batch.dtype.kind == "c" and np.dtype(self.dtype).kind in "iuf"
        return (batch.real if drops_imaginary else batch).astype(self.dtype)

    def exact(self, batches: list[Array], result: Array) -> bool:
        if batches[0].dtype.kind not in "fc" or result.dtype.kind not in "iu" or not result.size:
            return True
        # C leaves a float outside the integer's range undefined, and vector loops do differ there.
        real, limits = batches[0].real, np.iinfo(result.dtype)
        return limits.min - 1 < float(real.min()) and float(real.max()) < limits.max + 1


def add_n() -> AddN:
    """Add the parts of a tuple, list or dict, which have one shape, from first to last."""
    return AddN()


def prod(axis: Sizes | None = None, keepdims: bool = False) -> Prod:
    """Multiply along one axis or several, by default all. The dtype is kept, so integers wrap round."""
    return Prod(
        None if axis is None else sizes(axis, "ops.prod's axis"), checks.flag(keepdims, "ops.prod's keepdims")
    )


def sqrt() -> Sqrt:
    """Give the square root. Integers of up to 16 bits give float32, and wider ones float64."""
    return Sqrt()


def cast(dtype: DTypeLike) -> Cast:
    """Convert to `dtype`. A float loses its fraction to become an integer."""
    return Cast(number_dtype(dtype, "ops.cast's dtype").name)
