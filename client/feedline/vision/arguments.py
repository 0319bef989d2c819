"""The types of the image functions' arguments, and their checks."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline_protocol.errors import PipelineError

Size: TypeAlias = int | Sequence[int]
PerChannel: TypeAlias = float | Sequence[float]
Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic"]

MAX_SIDE = 8192


class Arguments:
    """Checks the arguments of the function called `function`."""

    def __init__(self, function: str) -> None:
        self._function = function

    def bad(self, name: str, value: object, expected: str) -> PipelineError:
        return PipelineError(f"vision.{self._function}: {name} must be {expected}, not {value!r:.200}.")

    def size(self, name: str, value: Any) -> tuple[int, int]:
        sides = numbers(value, 2, Integral)
        if not sides or not 1 <= min(sides) <= max(sides) <= MAX_SIDE:
            raise self.bad(name, value, f"a whole number from 1 to {MAX_SIDE}, or (height, width)")
        return int(sides[0]), int(sides[1])

    def whole(self, name: str, value: Any, least: int, most: int) -> int:
        if not numbers([value], 1, Integral) or not least <= value <= most:
            raise self.bad(name, value, f"a whole number from {least:,} to {most:,}")
        return int(value)

    def real(self, name: str, value: Any, most: float = 1) -> float:
        if not numbers([value], 1, Real) or not 0 <= value <= most:
            raise self.bad(name, value, f"a number from 0 to {most:g}")
        return float(value)

    def interval(self, name: str, value: Any, most: float = math.inf) -> tuple[float, float]:
        ends = numbers(value, 2, Real)
        if not ends or not 0 < ends[0] <= ends[1] <= most:
            limit = f" <= {most:g}" if most < math.inf else ""
            raise self.bad(name, value, f"(low, high) with 0 < low <= high{limit}")
        return float(ends[0]), float(ends[1])

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool):
            raise self.bad(name, value, "True or False")
        return value

    def choice(self, name: str, value: Any, choices: Sequence[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            raise self.bad(name, value, " or ".join(f'"{each}"' for each in choices))
        return value

    def interpolation(self, value: Any) -> str:
        return self.choice("interpolation", value, ("nearest", "bilinear", "bicubic"))

    def colour(self, name: str, value: Any) -> tuple[int, ...]:
        levels = numbers(value, 3, Integral)
        if not levels or not 0 <= min(levels) <= max(levels) <= 255:
            raise self.bad(name, value, "one level or three, from 0 to 255")
        return tuple(map(int, levels))


def numbers(value: object, count: int, kind: type) -> list[Any]:
    """Return `count` finite numbers, repeating a single one, or an empty list if `value` is anything else."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    items: list[Any] = list(value) if isinstance(value, tuple | list) else [value] * count
    if len(items) != count or any(isinstance(item, bool) or not isinstance(item, kind) for item in items):
        return []
    return items if all(-math.inf < item < math.inf for item in items) else []
