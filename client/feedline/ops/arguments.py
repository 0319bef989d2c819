"""The ops' constants: checked when the op is made or, if they are Variables, read at each call."""

import copy
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline import checks
from feedline.ops.base import Array, list_as_array
from feedline.variable import Variable
from feedline_protocol.collate import as_array
from feedline_protocol.errors import PipelineError

Sizes: TypeAlias = int | Variable | Sequence[int | Variable]

_PYTHON_ZEROS = {"b": False, "i": 0, "u": 0, "f": 0.0, "c": 0j}


def current(value: Any) -> Any:
    return value.read() if isinstance(value, Variable) else value


def constant(value: Any, what: str, scalar: bool = False) -> Any:
    """Check an operand, and copy it so that the caller's later changes do not reach the pipeline."""
    if isinstance(value, Variable):
        return value
    try:
        array = to_array(value)
    except ValueError:
        raise PipelineError(f"{what} must have rows of one length, not {value!r:.80}.") from None
    is_text = array.dtype == object and all(isinstance(item, str | bytes) for item in array.flat)
    if not (is_text or array.dtype.kind in "biufcmM") or (scalar and array.ndim):
        expected = "one number, one string" if scalar else "a number, a string, an array of them"
        raise PipelineError(f"{what} must be {expected} or a Variable, not {value!r:.80}.")
    return copy.deepcopy(value)


def to_array(value: Any) -> Array:
    return list_as_array(value) if isinstance(value, list | tuple) else as_array(value)


def python_zero(value: Any) -> Any:
    """Return a zero of the kind of a Python number or list of them, which adopts an array's dtype. Else None."""
    if type(value) in (bool, int, float, complex):
        return type(value)()
    return _PYTHON_ZEROS.get(to_array(value).dtype.kind) if isinstance(value, list | tuple) else None


def sizes(value: Any, what: str, least: int = -checks.LARGEST, open_ended: bool = False) -> Any:
    """Check one whole number or a list of them, and return a tuple. Variables stay unread."""
    if isinstance(value, Variable):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(
        item
        if isinstance(item, Variable) or (open_ended and item is None)
        else checks.integer(item, what, least)
        for item in (value if isinstance(value, list | tuple) else [value])
    )


def current_sizes(
    value: Any, what: str, least: int = -checks.LARGEST, open_ended: bool = False
) -> tuple[Any, ...]:
    """Read the Variables in a result of `sizes`."""
    if isinstance(value, Variable):
        value = sizes(value.read(), what, least, open_ended)
    elif Variable in map(type, value):
        value = sizes([current(item) for item in value], what, least, open_ended)
    return tuple(value)


def dtype_of_kind(value: Any, what: str, kinds: str, expected: str) -> np.dtype[Any]:
    dtype = checks.dtype(value, what)
    if value is None or dtype.kind not in kinds or not dtype.isnative or dtype.char in "gG":
        raise PipelineError(f"{what} must be {expected}, not {value!r:.80}.")
    return dtype


def number_dtype(value: Any, what: str) -> np.dtype[Any]:
    return dtype_of_kind(value, what, "biufc", "bool or a type of number, such as float32")
