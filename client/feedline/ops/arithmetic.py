"""Ops that compute with values: arithmetic, comparisons, sums, products, roots and casts."""

import enum
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline import checks
from feedline.ops.base import (
    Array,
    ArrayOp,
    Sizes,
    components,
    constant,
    current,
    current_sizes,
    number_dtype,
    python_zero,
    sizes,
    to_array,
)
from feedline_protocol.elements.structure import outline
from feedline_protocol.errors import PipelineError


class From(enum.Enum):
    """Marks an operand that was left out, since None is a value to compare with."""

    ELEMENT = enum.auto()


_ARITHMETIC: dict[str, tuple[np.ufunc, Callable[[Any, Any], Any]]] = {
    "add": (np.add, operator.add),
    "subtract": (np.subtract, operator.sub),
    "multiply": (np.multiply, operator.mul),
    "divide": (np.divide, operator.truediv),
    "floormod": (np.remainder, operator.mod),
}
_COMPARISONS: dict[str, tuple[np.ufunc, Callable[[Any, Any], Any]]] = {
    "equal": (np.equal, operator.eq),
    "not_equal": (np.not_equal, operator.ne),
    "less": (np.less, operator.lt),
    "less_equal": (np.less_equal, operator.le),
    "greater": (np.greater, operator.gt),
    "greater_equal": (np.greater_equal, operator.ge),
}


@dataclass(frozen=True, eq=False, repr=False)
class Binary(ArrayOp):
    """Combines an element with a constant, or the two parts of a pair with each other."""

    function: str = field(repr=False)
    x: Any = From.ELEMENT
    y: Any = From.ELEMENT

    @property
    def __name__(self) -> str:
        return self.function

    def operands(self, arguments: tuple[Any, ...]) -> list[Any]:
        if self.x is not From.ELEMENT or self.y is not From.ELEMENT:
            return super().operands(arguments)
        if len(pair := components(arguments)) != 2:
            seen = outline(arguments[0] if len(arguments) == 1 else arguments)
            raise TypeError(f"{self!r} takes a pair, but the element is {seen}. Pass y= to use a constant.")
        return pair

    def compute(self, batches: list[Array]) -> Array:
        x, y = self._aligned(self._operand(self.x, batches[0]), self._operand(self.y, batches[-1]))
        ufunc, in_python = _ARITHMETIC.get(self.function) or _COMPARISONS[self.function]
        if any(isinstance(each, np.ndarray) and each.dtype == object for each in (x, y)):
            result = np.frompyfunc(partial(self._on_objects, in_python), 2, 1)(x, y)
            return np.asarray(result, bool if self.function in _COMPARISONS else object)
        if ufunc is np.remainder and np.result_type(x, y).kind in "biu" and not np.all(y):
            raise ZeroDivisionError(f"{self!r}: the divisor is 0. Filter such elements out first.")
        result = ufunc(x, y, dtype=self._quotient_dtype(x, y)) if ufunc is np.divide else ufunc(x, y)
        return np.asarray(result)

    def exact(self, batches: list[Array], result: Array) -> bool:
        if len(batches) == 1 and result.dtype.char in "efd":
            # Loops disagree only on which of two NaNs to pass on, so an element's NaNs keep the fast path.
            return _is_repeatable(to_array(current(self.y if self.x is From.ELEMENT else self.x)))
        return _is_repeatable(result)

    def _operand(self, given: Any, batch: Array) -> Any:
        if given is From.ELEMENT:
            return batch
        value = current(given)
        zero = python_zero(value) if batch.dtype.kind in "biufc" else None
        if zero is None:
            return to_array(value)[None]
        if not isinstance(value, list | tuple):
            return value
        dtype = np.result_type(_float_dtype(batch.dtype) if self.function == "divide" else batch.dtype, zero)
        if self.function in _COMPARISONS and dtype.kind in "iu":
            dtype = to_array(value).dtype  # A bound may lie outside the element's range.
        return np.array(value, dtype)[None]

    def _aligned(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Give both operands one rank, so that broadcasting leaves the first axis alone."""
        if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)):
            return x, y
        if any(a != b and 1 not in (a, b) for a, b in zip(x.shape[:0:-1], y.shape[:0:-1], strict=False)):
            raise ValueError(
                f"{self!r}: the shapes {x.shape[1:]} and {y.shape[1:]} do not broadcast. Reshape one of them."
            )
        return x[:, *[np.newaxis] * (y.ndim - x.ndim)], y[:, *[np.newaxis] * (x.ndim - y.ndim)]

    def _on_objects(self, function: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
        texts = [isinstance(each, str | bytes) for each in (x, y)]
        if any(texts) and (isinstance(x, Number) or isinstance(y, Number)):
            raise TypeError(
                f"{self!r} was given text and a number: {x!r:.40} and {y!r:.40}. Convert one of them."
            )
        if all(texts) and type(x) is not type(y):  # Some readers give bytes, but YAML has only str.
            x, y = (each.encode() if isinstance(each, str) else each for each in (x, y))
        return function(x, y)

    @staticmethod
    def _quotient_dtype(x: Any, y: Any) -> np.dtype[Any]:
        if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
            return _float_dtype(np.result_type(x, y))
        array, number = (x, y) if isinstance(x, np.ndarray) else (y, x)
        return np.result_type(_float_dtype(array.dtype), number)


def _binary(function: str, x: Any, y: Any) -> Binary:
    if x is not From.ELEMENT and y is not From.ELEMENT:
        raise PipelineError(f"ops.{function}: x and y are both given. Leave out the one that is the element.")

    def checked(value: Any, name: str) -> Any:
        if value is From.ELEMENT or (value is None and function in ("equal", "not_equal")):
            return value
        return constant(value, f"ops.{function}'s {name}")

    return Binary(function, checked(x, "x"), checked(y, "y"))


def add(y: Any = From.ELEMENT, *, x: Any = From.ELEMENT) -> Binary:
    """Give `element + y` or `x + element`, or with no constant the sum of a pair. Text is joined."""
    return _binary("add", x, y)


def subtract(y: Any = From.ELEMENT, *, x: Any = From.ELEMENT) -> Binary:
    """Give `element - y` or `x - element`, or with no constant the difference of a pair."""
    return _binary("subtract", x, y)


def multiply(y: Any = From.ELEMENT, *, x: Any = From.ELEMENT) -> Binary:
    """Give `element * y` or `x * element`, or with no constant the product of a pair."""
    return _binary("multiply", x, y)


def divide(y: Any = From.ELEMENT, *, x: Any = From.ELEMENT) -> Binary:
    """Give `element / y` or `x / element`, or with no constant the quotient of a pair."""
    return _binary("divide", x, y)


def floormod(y: Any = From.ELEMENT, *, x: Any = From.ELEMENT) -> Binary:
    """Give `element % y` or `x % element`, or with no constant that of a pair. It has the divisor's sign."""
    return _binary("floormod", x, y)


def equal(y: Any = From.ELEMENT) -> Binary:
    """Give `element == y`, or with no constant compare a pair."""
    return _binary("equal", From.ELEMENT, y)


def not_equal(y: Any = From.ELEMENT) -> Binary:
    """Give `element != y`, or with no constant compare a pair. `not_equal(None)` finds what is not null."""
    return _binary("not_equal", From.ELEMENT, y)


def less(y: Any = From.ELEMENT) -> Binary:
    """Give `element < y`, or with no constant compare a pair."""
    return _binary("less", From.ELEMENT, y)


def less_equal(y: Any = From.ELEMENT) -> Binary:
    """Give `element <= y`, or with no constant compare a pair."""
    return _binary("less_equal", From.ELEMENT, y)


def greater(y: Any = From.ELEMENT) -> Binary:
    """Give `element > y`, or with no constant compare a pair."""
    return _binary("greater", From.ELEMENT, y)


def greater_equal(y: Any = From.ELEMENT) -> Binary:
    """Give `element >= y`, or with no constant compare a pair."""
    return _binary("greater_equal", From.ELEMENT, y)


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
        return reduce(np.add, [self.require_kind(batch, "biufc", "numbers") for batch in batches])

    def exact(self, batches: list[Array], result: Array) -> bool:
        return _is_repeatable(result)


def add_n() -> AddN:
    """Add the parts of a tuple, list or dict, which have one shape, from first to last."""
    return AddN()


@dataclass(frozen=True, eq=False, repr=False)
class Prod(ArrayOp):
    name = "prod"
    axis: Any = None
    keepdims: bool = False

    def compute(self, batches: list[Array]) -> Array:
        batch = self.require_kind(batches[0], "biufc", "numbers")
        rank = batch.ndim - 1
        axes = range(rank) if self.axis is None else current_sizes(self.axis, "ops.prod's axis")
        places = tuple({self.axis_of(axis, rank) for axis in axes})
        return np.asarray(np.prod(batch, places, batch.dtype.type, keepdims=self.keepdims))

    def batched(self, *arguments: Any) -> Any:
        # numpy picks the order of a reduction from the layout, and floats round by that order.
        if any(isinstance(batch, np.ndarray) and batch.dtype.kind in "fc" for batch in arguments):
            return NotImplemented
        return super().batched(*arguments)


def prod(axis: Sizes | None = None, keepdims: bool = False) -> Prod:
    """Multiply an array's values. The dtype is kept, so integers wrap round.

    Args:
        axis: The axis or axes to multiply along. None means all.
        keepdims: Whether those axes stay, with size 1.
    """
    return Prod(
        None if axis is None else sizes(axis, "ops.prod's axis"), checks.flag(keepdims, "ops.prod's keepdims")
    )


class Sqrt(ArrayOp):
    name = "sqrt"

    def compute(self, batches: list[Array]) -> Array:
        batch = self.require_kind(batches[0], "biufc", "numbers")
        return np.sqrt(batch, dtype=_float_dtype(batch.dtype).type)

    def exact(self, batches: list[Array], result: Array) -> bool:
        return _is_repeatable(result)


def sqrt() -> Sqrt:
    """Give the square root. Integers of up to 16 bits give float32, and wider ones float64."""
    return Sqrt()


@dataclass(frozen=True, eq=False, repr=False)
class Cast(ArrayOp):
    name = "cast"
    dtype: str

    def compute(self, batches: list[Array]) -> Array:
        batch = self.require_kind(batches[0], "biufcmM", "numbers")
        drops_imaginary = batch.dtype.kind == "c" and np.dtype(self.dtype).kind in "iuf"
        return (batch.real if drops_imaginary else batch).astype(self.dtype)

    def exact(self, batches: list[Array], result: Array) -> bool:
        if batches[0].dtype.kind not in "fc" or result.dtype.kind not in "iu" or not result.size:
            return True
        # C leaves a float outside the integer's range undefined, and vector loops do differ there.
        real, limits = batches[0].real, np.iinfo(result.dtype)
        return limits.min - 1 < float(real.min()) and float(real.max()) < limits.max + 1


def cast(dtype: DTypeLike) -> Cast:
    """Convert numbers to another type. A float that becomes an integer is cut towards 0.

    Args:
        dtype: Bool or a type of number, such as `"float32"`.
    """
    return Cast(number_dtype(dtype, "ops.cast's dtype").name)


def _float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which TensorFlow divides values of `dtype`."""
    if dtype.kind not in "biu":
        return dtype
    return np.dtype(np.float32 if dtype.itemsize <= 2 else np.float64)


def _is_repeatable(result: Array) -> bool:
    """Whether numpy's vector and scalar loops agree on `result`. They differ on complex numbers and NaNs."""
    if result.dtype.kind == "f":
        return result.dtype.itemsize <= 8 and not (result.size and np.isnan(result.max()))
    return result.dtype.kind != "c"
