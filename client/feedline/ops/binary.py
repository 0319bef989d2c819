"""Arithmetic and comparisons, between an element and a constant or between the two parts of a pair."""

import enum
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from feedline.ops.base import (
    Array,
    ArrayOp,
    components,
    constant,
    current,
    is_repeatable,
    python_zero,
    small_float,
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
_FUNCTIONS = _ARITHMETIC | _COMPARISONS


@dataclass(frozen=True, eq=False, repr=False)
class Binary(ArrayOp):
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
        ufunc, in_python = _FUNCTIONS[self.function]
        if any(isinstance(each, np.ndarray) and each.dtype == object for each in (x, y)):
            result = np.frompyfunc(partial(self._on_objects, in_python), 2, 1)(x, y)
            return np.asarray(result, bool if self.function in _COMPARISONS else object)
        if ufunc is np.remainder and np.result_type(x, y).kind in "biu" and not np.all(y):
            raise ZeroDivisionError(f"{self!r}: the divisor is 0. Filter such elements out first.")
        result = ufunc(x, y, dtype=self._quotient_dtype(x, y)) if ufunc is np.divide else ufunc(x, y)
        return np.asarray(result)

    def exact(self, batches: list[Array], result: Array) -> bool:
        if len(batches) == 1 and result.dtype.char in "efd":
            # Loops disagree only on which of two NaNs to pass on, so gaps in a table keep the fast path.
            return is_repeatable(to_array(current(self.y if self.x is From.ELEMENT else self.x)))
        return is_repeatable(result)

    def _operand(self, given: Any, batch: Array) -> Any:
        if given is From.ELEMENT:
            return batch
        value = current(given)
        zero = python_zero(value) if batch.dtype.kind in "biufc" else None
        if zero is None:
            return to_array(value)[None]
        if not isinstance(value, list | tuple):
            return value
        dtype = np.result_type(small_float(batch.dtype) if self.function == "divide" else batch.dtype, zero)
        if self.function in _COMPARISONS and dtype.kind in "iu":
            dtype = to_array(value).dtype  # a bound may lie outside the element's range
        return np.array(value, dtype)[None]

    def _aligned(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Give both one rank, so that broadcasting leaves the first axis alone."""
        if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)):
            return x, y
        if any(a != b and 1 not in (a, b) for a, b in zip(x.shape[:0:-1], y.shape[:0:-1], strict=False)):
            raise ValueError(
                f"{self!r}: the shapes {x.shape[1:]} and {y.shape[1:]} do not broadcast. Reshape one of them."
            )
        return x[(slice(None), *[None] * (y.ndim - x.ndim))], y[(slice(None), *[None] * (x.ndim - y.ndim))]

    def _on_objects(self, function: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
        texts = [isinstance(each, str | bytes) for each in (x, y)]
        if any(texts) and (isinstance(x, Number) or isinstance(y, Number)):
            raise TypeError(
                f"{self!r} was given text and a number: {x!r:.40} and {y!r:.40}. Convert one of them."
            )
        if all(texts) and type(x) is not type(y):  # some readers give bytes, but a pipeline file has only str
            x, y = (each.encode() if isinstance(each, str) else each for each in (x, y))
        return function(x, y)

    @staticmethod
    def _quotient_dtype(x: Any, y: Any) -> np.dtype[Any]:
        if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
            return small_float(np.result_type(x, y))
        array, number = (x, y) if isinstance(x, np.ndarray) else (y, x)
        return np.result_type(small_float(array.dtype), number)


def _binary(function: str, x: Any, y: Any) -> Binary:
    if x is not From.ELEMENT and y is not From.ELEMENT:
        raise PipelineError(f"ops.{function}: x and y are both given. Leave out the one that is the element.")

    def checked(value: Any, name: str) -> Any:
        if value is From.ELEMENT or (value is None and function in ("equal", "not_equal")):
            return value
        return constant(value, f"ops.{function}'s {name}")

    return Binary(function, checked(x, "x"), checked(y, "y"))


def add(y: Any = From.ELEMENT, *, x: Any = From.ELEMENT) -> Binary:
    """Give `element + y`, or with no constant the sum of a pair. Text is joined."""
    return _binary("add", x, y)


def subtract(y: Any = From.ELEMENT, *, x: Any = From.ELEMENT) -> Binary:
    """Give `element - y` or `x - element`, or with no constant the difference of a pair."""
    return _binary("subtract", x, y)


def multiply(y: Any = From.ELEMENT, *, x: Any = From.ELEMENT) -> Binary:
    """Give `element * y`, or with no constant the product of a pair."""
    return _binary("multiply", x, y)


def divide(y: Any = From.ELEMENT, *, x: Any = From.ELEMENT) -> Binary:
    """Give `element / y` or `x / element`. Integers of up to 16 bits give float32, and wider ones float64."""
    return _binary("divide", x, y)


def floormod(y: Any = From.ELEMENT, *, x: Any = From.ELEMENT) -> Binary:
    """Give `element % y` or `x % element`, with the sign of the divisor."""
    return _binary("floormod", x, y)


def equal(y: Any = From.ELEMENT) -> Binary:
    """Give `element == y`, or with no constant compare a pair."""
    return _binary("equal", From.ELEMENT, y)


def not_equal(y: Any = From.ELEMENT) -> Binary:
    """Give `element != y`, or with no constant compare a pair."""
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
