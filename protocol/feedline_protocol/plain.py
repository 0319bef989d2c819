"""Converts values to JSON's types and back without loss. Nothing is pickled, so loading runs no code."""

import math
from base64 import b64decode, b64encode
from typing import Any

import numpy as np


def to_plain(value: Any) -> Any:
    """Convert numbers, text, arrays and containers of them. Raises TypeError for anything else."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return list(map(to_plain, value))
    if kind in (tuple, dict):
        return {kind.__name__: list(map(to_plain, value.items() if kind is dict else value))}
    if kind is bytes:
        return {"bytes": b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        parts = [value.dtype.str, list(value.shape), to_plain(value.tobytes())]
        return {"array" if isinstance(value, np.ndarray) else "scalar": parts}
    raise TypeError(f"a {kind.__name__} has no form in JSON")


def from_plain(plain: Any) -> Any:
    if isinstance(plain, list | tuple):
        return list(map(from_plain, plain))
    if not isinstance(plain, dict):
        return plain
    ((kind, content),) = plain.items()
    if kind in ("array", "scalar"):
        dtype, shape, data = from_plain(content)
        array = np.frombuffer(data, dtype).reshape(shape).copy()
        return array if kind == "array" else array[()]
    makers: dict[str, Any] = {"tuple": tuple, "dict": dict, "bytes": b64decode, "float": float}
    return makers[kind](from_plain(content))
