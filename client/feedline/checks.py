"""Checking arguments as a pipeline is built.

Each check returns the value in its plain form, or raises a PipelineError that calls the argument `what`.
"""

import functools
import operator
import os
import re
from collections.abc import Callable
from importlib.util import find_spec
from numbers import Real
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from feedline_engine.plan import AUTOTUNE
from feedline_protocol.elements.specs import DatasetSpec, TensorSpec
from feedline_protocol.elements.structure import leaves
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import MASK
from feedline_protocol.sizes import parse_size

LARGEST = (1 << 63) - 1
# The functions of these modules are factories: a user must call one to get the function for `map`.
_FACTORY_MODULES = re.compile(r"feedline\.(ops|vision)\.")

Method = TypeVar("Method", bound=Callable[..., Any])


def alias(short: str, keyword: str) -> Callable[[Method], Method]:
    """Let a method's argument `keyword` also be given as `short`. Its signature shows only `keyword`."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(*args: Any, **keywords: Any) -> Any:
            if short in keywords:
                if keyword in keywords:
                    raise TypeError(f"{method.__name__}'s {short} and {keyword} are one argument. Keep one.")
                keywords[keyword] = keywords.pop(short)
            return method(*args, **keywords)

        return cast(Method, call)

    return decorate


def integer(value: Any, what: str, least: int = -LARGEST, most: int = LARGEST) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise PipelineError(f"{what} must be a whole number, not {value!r:.80}.") from None
    if number < least:
        raise PipelineError(f"{what} must be at least {least}, not {number}.")
    if number > most:
        raise PipelineError(f"{what} must be at most {most}, not {number}.")
    return number


def optional_integer(value: Any, what: str, least: int = -LARGEST, most: int = LARGEST) -> int | None:
    return None if value is None else integer(value, what, least, most)


def flag(value: Any, what: str) -> bool:
    if value not in (True, False):
        raise PipelineError(f"{what} must be True or False, not {value!r:.80}.")
    return bool(value)


def optional_flag(value: Any, what: str) -> bool | None:
    return None if value is None else flag(value, what)


def choice(value: Any, what: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise PipelineError(f"{what} must be one of {', '.join(choices)}, not {value!r:.80}.")
    return value


def seconds(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise PipelineError(f"{what} must be a number of seconds, 0 or more, not {value!r:.80}.")
    return float(value)


def seed(value: Any, what: str) -> int | None:
    return None if value is None else integer(value, what, -MASK, MASK) & MASK


def function(value: Any, what: str) -> Any:
    if not callable(value):
        raise PipelineError(f"{what} must be a function, not {value!r:.80}.")
    if isinstance(value, FunctionType) and (factory := _FACTORY_MODULES.match(value.__module__ or "")):
        call = f"fl.{factory[1]}.{value.__name__}"
        raise PipelineError(f"{what} is {call}, which makes a function. Call it: {call}(...).")
    return value


def function_name(fn: Any) -> str:
    return str(getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__))


def parallelism(calls: Any, deterministic: Any, where: str) -> dict[str, Any]:
    """Return the fields of a Parallel node."""
    calls = optional_integer(calls, f"{where}'s num_parallel_calls")
    if calls is not None and calls < 1 and calls != AUTOTUNE:
        raise PipelineError(f"{where}'s num_parallel_calls must be at least 1, or AUTOTUNE, not {calls}.")
    return {
        "parallel_calls": calls,
        "deterministic": optional_flag(deterministic, f"{where}'s deterministic"),
    }


def dtype(value: Any, what: str) -> np.dtype[Any]:
    try:
        return np.dtype(value)  # type: ignore[no-any-return]
    except TypeError:
        raise PipelineError(f"{what} must be a numpy dtype, not {value!r:.80}.") from None


def signature(value: Any, what: str) -> Any:
    if value is not None and not all(isinstance(leaf, TensorSpec | DatasetSpec) for leaf in leaves(value)):
        raise PipelineError(f"{what} must be a TensorSpec, or a tuple or dict of them, not {value!r:.80}.")
    return value


def integers(values: Any, what: str, least: int) -> tuple[int, ...]:
    if not np.iterable(values):
        raise PipelineError(f"{what} must be a list of whole numbers, not {values!r:.80}.")
    return tuple(integer(value, f"each of {what}", least) for value in values)


def weights(values: Any, what: str, count: int | None = None) -> NDArray[np.float64]:
    try:
        array = np.array(values, np.float64)
    except (TypeError, ValueError):
        raise PipelineError(f"{what} must be a list of numbers, not {values!r:.80}.") from None
    if array.ndim != 1 or (count is not None and len(array) != count):
        raise PipelineError(
            f"{what} must be a list of {count or 'some'} numbers, but has the shape {array.shape}."
        )
    if not (np.isfinite(array.sum()) and (array >= 0).all() and array.any()):
        raise PipelineError(f"{what} must be finite, not negative and not all 0. They are {values!r:.200}.")
    return array


def size(value: Any, what: str) -> int:
    """Return a number of bytes, which may be given as text."""
    count = value
    if isinstance(value, str):
        count = parse_size(value)
        if count is None:
            raise PipelineError(f"{what} must be a size such as '50GB', not {value!r:.80}.")
    if isinstance(count, float) and count.is_integer():
        count = int(count)
    return integer(count, what, 1)


def folder(path: Any, where: str) -> str:
    """Return the absolute path of a local folder, which need not exist yet."""
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise PipelineError(f"{where} takes the path of a local folder, not {path!r:.200}.")
    absolute = os.path.abspath(os.path.expanduser(path))
    if os.path.exists(absolute) and not os.path.isdir(absolute):
        raise PipelineError(f"{where} needs a folder, but {absolute} is a file. Choose another path.")
    return str(absolute)


def require(extra: str, *modules: str) -> None:
    """Raise, with the command that installs `extra`, unless `modules` are installed. Imports none of them."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ModuleNotFoundError(
            f"This needs Feedline's {extra} extra, and {', '.join(missing)} cannot be imported. "
            f'In a clone of Feedline, run: pip install ".[{extra}]"',
            name=missing[0],
        )
