"""Ops that make new arrays: constant, one-hot and random ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline import checks
from feedline.ops.base import (
    Array,
    ArrayOp,
    Op,
    Sizes,
    components,
    constant,
    current,
    current_sizes,
    dtype_of_kind,
    number_dtype,
    python_zero,
    sizes,
    to_array,
)
from feedline.variable import Variable
from feedline_protocol.elements.structure import leaves, outline
from feedline_protocol.errors import PipelineError


@dataclass(frozen=True, eq=False, repr=False)
class Fill(ArrayOp):
    name = "fill"
    dims: Any = None
    value: Any = None
    dtype: str | None = None

    def operands(self, arguments: tuple[Any, ...]) -> list[Any]:
        if self.dims is not None and self.value is not None:
            return [next(leaves(arguments), None)]  # The element only gives the number of rows.
        if self.dims is not None or self.value is not None:
            return super().operands(arguments)
        if len(parts := components(arguments)) not in (1, 2):
            raise TypeError(
                f"{self!r} takes (dims, value) or one number, but the element is {outline(parts)}. "
                "Pass dims= or value=."
            )
        return parts

    def compute(self, batches: list[Array]) -> Array:
        what = "ops.fill's dims"
        dims = sizes(batches[0][0], what, 0) if self.dims is None else current_sizes(self.dims, what, 0)
        values = batches[-1] if self.value is None else to_array(current(self.value))[None]
        if values.ndim > 1:
            raise ValueError(
                f"{self!r} repeats one value, not an array of shape {values.shape[1:]}. Use ops.tile."
            )
        result = np.empty((len(batches[0]), *dims), self.dtype or values.dtype)
        result[...] = values.reshape(-1, *[1] * len(dims))
        return result

    def exact(self, batches: list[Array], result: Array) -> bool:
        if self.value is None and batches[-1].dtype.kind in "fc" and result.dtype.kind in "iu":
            return False  # As in Cast, numpy's loops differ on floats that do not fit.
        return self.dims is not None or bool((batches[0] == batches[0][:1]).all())


def fill(dims: Sizes | None = None, value: Any = None, dtype: DTypeLike | None = None) -> Fill:
    """Make an array that is all one value. The element is whichever of `dims` and `value` is left out.

    With neither, the element is a pair `(dims, value)`, or a number n that gives n copies of n.

    Args:
        dims: The array's shape.
        value: A number or a text.
        dtype: The array's dtype, by default the value's.
    """
    return Fill(
        None if dims is None else sizes(dims, "ops.fill's dims", 0),
        None if value is None else constant(value, "ops.fill's value", scalar=True),
        None if dtype is None else number_dtype(dtype, "ops.fill's dtype").name,
    )


@dataclass(frozen=True, eq=False, repr=False)
class OneHot(ArrayOp):
    name = "one_hot"
    depth: int | Variable
    on_value: Any = None
    off_value: Any = None
    axis: int = -1
    dtype: str | None = None

    def compute(self, batches: list[Array]) -> Array:
        indices = self.require_kind(batches[0], "iu", "integers")
        depth = checks.integer(current(self.depth), "ops.one_hot's depth", 0)
        on, off = _on_and_off(current(self.on_value), current(self.off_value), self.dtype)
        flat = indices.reshape(-1)
        result = np.full((flat.size, depth), off, off.dtype)
        (rows,) = np.nonzero((flat >= 0) & (flat < depth))
        result[rows, flat[rows]] = on
        return np.moveaxis(result.reshape(*indices.shape, depth), -1, self.axis_of(self.axis, indices.ndim))


def _on_and_off(on: Any, off: Any, dtype: DTypeLike | None) -> tuple[Array, Array]:
    given = [value for value in (on, off) if value is not None]
    texts = sum(isinstance(value, str | bytes) for value in given)
    if texts == 1 or (texts and dtype):
        raise PipelineError(
            f"ops.one_hot's on_value and off_value must be numbers, or both text with no dtype, not {on!r} and {off!r}."
        )
    if texts:
        return to_array(on), to_array(off)
    if dtype is None and any(python_zero(value) is None for value in given):
        dtype = np.result_type(*given)
    elif dtype is None:  # Python's numbers get the dtypes that TensorFlow gives them.
        kind = np.result_type(*given).kind if given else "f"
        dtype = {"b": "bool", "f": "float32", "c": "complex128"}.get(kind, "int32")
    try:
        return np.array(1 if on is None else on, dtype), np.array(0 if off is None else off, dtype)
    except (OverflowError, TypeError, ValueError):
        raise PipelineError(
            f"ops.one_hot's on_value and off_value, {on!r} and {off!r}, do not fit {dtype}. Pass a wider dtype."
        ) from None


def one_hot(
    depth: int | Variable,
    on_value: Any = None,
    off_value: Any = None,
    axis: int = -1,
    dtype: DTypeLike | None = None,
) -> OneHot:
    """Turn each index into a one-hot vector. An index outside 0 to `depth - 1` is off everywhere.

    Args:
        depth: The vector's length.
        on_value: The value at the index, 1 by default.
        off_value: The value elsewhere, 0 by default.
        axis: Where the new axis goes.
        dtype: The result's dtype. By default it follows the two values, or is `float32` without them.
    """
    where = "ops.one_hot's"
    on = None if on_value is None else constant(on_value, f"{where} on_value", scalar=True)
    off = None if off_value is None else constant(off_value, f"{where} off_value", scalar=True)
    name = None if dtype is None else number_dtype(dtype, f"{where} dtype").name
    if not isinstance(on, Variable) and not isinstance(off, Variable):
        _on_and_off(on, off, name)
    if not isinstance(depth, Variable):
        depth = checks.integer(depth, f"{where} depth", 0)
    return OneHot(depth, on, off, checks.integer(axis, f"{where} axis"), name)


@dataclass(frozen=True, eq=False, repr=False)
class RandomStandardNormal(Op):
    name = "random_standard_normal"
    shape: Any = None
    dtype: str = "float32"

    def __call__(self, *arguments: Any) -> Any:
        *parts, rng = arguments
        if not isinstance(rng, np.random.Generator):
            raise TypeError(f"{self!r} was given no random generator. Use it with random_map, not map.")
        if self.shape is None:
            what = "with no shape=, the element of ops.random_standard_normal"
            shape = sizes(parts[0] if len(parts) == 1 else parts, what, 0)
        else:
            shape = current_sizes(self.shape, "ops.random_standard_normal's shape", 0)
        drawn = (
            rng.standard_normal(shape) if self.dtype == "float64" else rng.standard_normal(shape, np.float32)
        )
        return np.asarray(drawn, self.dtype)[()]


def random_standard_normal(shape: Sizes | None = None, dtype: DTypeLike = "float32") -> RandomStandardNormal:
    """Draw an array with mean 0 and standard deviation 1. Use it with `random_map`.

    Args:
        shape: The array's shape. By default the element is the shape.
        dtype: `float16`, `float32` or `float64`.
    """
    where = "ops.random_standard_normal's"
    return RandomStandardNormal(
        None if shape is None else sizes(shape, f"{where} shape", 0),
        dtype_of_kind(dtype, f"{where} dtype", "f", "float16, float32 or float64").name,
    )
