"""The base class of the image functions, and the checks of their arguments.

Fingerprints store each function's class name and fields, so do not rename them.
"""

import math
from collections.abc import Sequence
from dataclasses import MISSING, fields
from itertools import takewhile
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from feedline.vision.sample import Sample
from feedline_protocol.errors import PipelineError

Size: TypeAlias = int | Sequence[int]
PerChannel: TypeAlias = float | Sequence[float]
Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic"]
Generator: TypeAlias = np.random.Generator

MAX_SIDE = 8192


class Step:
    """An image function. A subclass is a frozen dataclass that defines `apply`."""

    #: Whether it may be given a generator that it does not need, since whether it draws depends on its arguments.
    may_draw: ClassVar[bool] = True

    #: Whether it only moves pixels, so that it may leave them undecoded.
    is_geometric: ClassVar[bool] = False

    def apply(self, sample: Sample, rng: Generator) -> None:
        raise NotImplementedError

    @property
    def draws(self) -> bool:
        return self.may_draw

    def open(self, image: Any) -> Sample:
        """The first step of a recipe says how its image is decoded."""
        return Sample(image, getattr(self, "mode", "RGB"), getattr(self, "orient", True))

    def run(self, image: Any, rng: Any, deferred: bool) -> Any:
        return self._run_together([image], [rng], deferred)[0]

    def many(self, images: list[Any], rngs: list[Any], deferred: bool) -> list[Any] | None:
        """Return the results of `run` for each image, or None if nothing is gained by making them together."""
        self.generator_in(() if rngs[0] is None else (rngs[0],))
        return self._run_together(images, rngs, deferred) if type(self).run is Step.run else None

    def steps_in_turn(self) -> Sequence["Step"]:
        """Return steps that do the same when they are applied one after another."""
        return [self]

    def _run_together(self, images: list[Any], rngs: list[Any], deferred: bool) -> list[Any]:
        # A decode leaves Python's own code out of the CPU's caches, so each small step has a loop of its own.
        steps = self.steps_in_turn()
        samples = list(map(self.open, images))
        moves = list(takewhile(lambda step: step.is_geometric, steps))
        _apply_all(moves, samples, rngs)
        frames = [frame for sample in samples for frame in sample.frames]
        plans = [frame.plan() for frame in frames]
        for frame, image in zip(frames, [make() for make in plans], strict=True):
            frame.show(image)
        _apply_all(steps[len(moves) :], samples, rngs)
        return [sample.result(deferred) for sample in samples]

    def __call__(self, image: Any, *others: Any) -> Any:
        return self.run(image, self.generator_in(others), False)

    def into_batch(self, image: Any, *others: Any) -> Any:
        """Like a call, for a map whose results go straight to `batch`."""
        return self.run(image, self.generator_in(others), True)

    def generator_in(self, others: tuple[Any, ...]) -> Any:
        """Return the generator among the other arguments, or name the likely mistake."""
        rng = others[-1] if others and hasattr(others[-1], "integers") else None
        if parts := len(others) - (rng is not None):
            raise TypeError(
                f"This function takes one image, and the element has {parts + 1} parts. Pass component= to the map."
            )
        if rng is None and self.draws:
            raise TypeError("This image function draws at random. Use it with random_map, not map.")
        if rng is not None and not self.may_draw:
            raise TypeError("This image function draws nothing at random. Use it with map, not random_map.")
        return rng

    def __getstate__(self) -> dict[str, Any] | None:
        # A field that has its default is left out, so that adding one changes no stored fingerprint.
        defaults = {each.name: each.default for each in fields(self)}  # type: ignore[arg-type]
        return {
            name: value for name, value in vars(self).items() if defaults.get(name, MISSING) != value
        } or None


def _apply_all(steps: Sequence[Step], samples: list[Sample], rngs: list[Any]) -> None:
    for step in steps:
        for sample, rng in zip(samples, rngs, strict=True):
            step.apply(sample, rng)


def happens(p: float, rng: Generator) -> bool:
    return p >= 1 or (p > 0 and rng.random() < p)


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
