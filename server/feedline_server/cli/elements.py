"""`feedline peek`: showing an element as a line for people, or as JSON for programs."""

import base64
import dataclasses
import math
import reprlib
import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

import feedline as fl

_SHOWN = 8  # So many values of an array or list are shown.
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120


def peek_at(dataset: fl.Dataset, step: int, count: int) -> list[Any]:
    if not step:
        return dataset.peek(count)
    with dataset.iterator(0) as elements:
        elements.skip(step)
        return list(islice(elements, count))


def tensor_to_array(value: Any) -> Any:
    """Return a torch tensor as an array, and anything else as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def summary(value: Any) -> str:
    value = tensor_to_array(value)
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)} {_contents(value)}"
    if isinstance(value, np.number | np.bool_):
        return str(value)
    if isinstance(value, bytes) and len(value) > 32:
        return f"{bytes(value[:12])!r}... ({len(value):,} bytes)"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {summary(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        names = [f"{name}=" for name in value._fields] if hasattr(value, "_fields") else [""] * len(value)
        return "(" + ", ".join(name + summary(item) for name, item in zip(names, value, strict=True)) + ")"
    if isinstance(value, list):
        more = [f"... ({len(value):,} items)"] if len(value) > _SHOWN else []
        return "[" + ", ".join([*map(summary, value[:_SHOWN]), *more]) + "]"
    return _brief.repr(value.item() if isinstance(value, np.generic) else value)


def _contents(array: np.ndarray[Any, Any]) -> str:
    if array.size > _SHOWN and array.ndim > 1 and array.dtype.kind in "iuf":
        return f"min {array.min():.4g}, max {array.max():.4g}, mean {array.mean(dtype=np.float64):.4g}"
    more = ["..."] if array.size > _SHOWN else []
    return "[" + ", ".join([*map(summary, array.flat[:_SHOWN]), *more]) + "]"


def to_json(value: Any) -> Any:
    """Convert a whole element to strict JSON, which has no bytes and no NaN."""
    value = tensor_to_array(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biu":
            return value.tolist()
        value = value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes | bytearray):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return to_json(dict(zip(value._fields, value, strict=True)))
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return repr(value)
