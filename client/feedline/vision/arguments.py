"""Checks the arguments of the image functions while the pipeline is being built."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from feedline_protocol.errors import PipelineError

Size: TypeAlias = int | Sequence[int]
PerChannel: TypeAlias = float | Sequence[float]

MAX_SIDE = 8192


def height_and_width(function: str, name: str, value: Size) -> tuple[int, int]:
    sides = _numbers(value, 2, Integral)
    if not sides or not 1 <= min(sides) <= max(sides) <= MAX_SIDE:
        raise wrong(function, name, value, f"a whole number from 1 to {MAX_SIDE}, or (height, width)")
    return int(sides[0]), int(sides[1])


def interval(function: str, name: str, value: Sequence[float], most: float = math.inf) -> tuple[float, float]:
    ends = _numbers(value, 2, Real)
    if not ends or not 0 < ends[0] <= ends[1] <= most:
        limit = f" <= {most:g}" if most < math.inf else ""
        raise wrong(function, name, value, f"(low, high) with 0 < low <= high{limit}")
    return float(ends[0]), float(ends[1])


def per_channel(function: str, name: str, value: PerChannel) -> tuple[float, ...]:
    values = _numbers(value, 3, Real)
    if not values or not 0 <= min(values) <= max(values) <= 1:
        raise wrong(
            function, name, value, "one number or three, from 0 to 1 (pixels are divided by 255 first)"
        )
    return tuple(map(float, values))


def wrong(function: str, name: str, value: object, expected: str) -> PipelineError:
    return PipelineError(f"vision.{function}: {name} must be {expected}, not {value!r}.")


def _numbers(value: object, count: int, kind: type) -> list[Any]:
    """Return `count` finite numbers, repeating a single one, or an empty list if `value` is anything else."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    items: list[Any] = list(value) if isinstance(value, tuple | list) else [value] * count
    if len(items) != count or any(isinstance(item, bool) or not isinstance(item, kind) for item in items):
        return []
    return items if all(-math.inf < item < math.inf for item in items) else []


def refuse_others(others: tuple[object, ...]) -> None:
    """Name the likely mistake, if a function of one image was given more."""
    if others and isinstance(others[-1], np.random.Generator):
        raise TypeError("This image function draws nothing at random. Use it with map, not random_map.")
    if others:
        raise TypeError(
            f"This function takes one image, and the element has {len(others) + 1} parts. Pass component= to the map."
        )
