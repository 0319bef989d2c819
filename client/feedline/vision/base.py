"""The base classes of the image functions.

Fingerprints store each function's class name and fields, so do not rename them.
"""

from collections.abc import Sequence
from dataclasses import MISSING, fields
from itertools import takewhile
from typing import Any, ClassVar, TypeAlias

import numpy as np

from feedline.vision.sample import Sample

Generator: TypeAlias = np.random.Generator


class Step:
    """An image function. A subclass is a frozen dataclass that defines `apply`."""

    #: Whether any arguments could make it draw at random. If so, it accepts a generator even when it needs none.
    may_draw: ClassVar[bool] = True

    #: Whether it only moves pixels, so that it may leave them undecoded.
    is_geometric: ClassVar[bool] = False

    def apply(self, sample: Sample, rng: Generator) -> None:
        raise NotImplementedError

    @property
    def draws(self) -> bool:
        """Whether it draws at random with the arguments that it has."""
        return self.may_draw

    def open(self, image: Any) -> Sample:
        """Open an image with this step's `mode` and `orient`. Only the first step of a recipe is asked to."""
        return Sample(image, getattr(self, "mode", "RGB"), getattr(self, "orient", True))

    def run(self, image: Any, rng: Any, deferred: bool) -> Any:
        """Return the result for one image. `deferred` is as in `Sample.result`."""
        return self._run_together([image], [rng], deferred)[0]

    def many(self, images: list[Any], rngs: list[Any], deferred: bool) -> list[Any] | None:
        """Return the results of `run` for each image, or None if nothing is gained by making them together."""
        self.generator_in(() if rngs[0] is None else (rngs[0],))
        return self._run_together(images, rngs, deferred) if type(self).run is Step.run else None

    def steps_in_turn(self) -> Sequence["Step"]:
        """Return steps that do the same when they are applied one after another."""
        return [self]

    def _run_together(self, images: list[Any], rngs: list[Any], deferred: bool) -> list[Any]:
        # Decoding evicts Python's own code from the CPU's caches, so each phase loops over all the images.
        steps = self.steps_in_turn()
        samples = list(map(self.open, images))
        geometric = list(takewhile(lambda step: step.is_geometric, steps))
        _apply_all(geometric, samples, rngs)
        frames = [frame for sample in samples for frame in sample.frames]
        renderers = [frame.renderer() for frame in frames]
        rendered = [render() for render in renderers]
        for frame, image in zip(frames, rendered, strict=True):
            frame.set_rendered(image)
        _apply_all(steps[len(geometric) :], samples, rngs)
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


class ByChance(Step):
    """A step that changes an image with the probability `p`, and otherwise leaves it alone."""

    p: float

    @property
    def draws(self) -> bool:
        return 0 < self.p < 1


def _apply_all(steps: Sequence[Step], samples: list[Sample], rngs: list[Any]) -> None:
    for step in steps:
        for sample, rng in zip(samples, rngs, strict=True):
            step.apply(sample, rng)


def happens(p: float, rng: Generator) -> bool:
    """Return True with the probability `p`. A certain outcome draws nothing, and so needs no generator."""
    return p >= 1 or (p > 0 and rng.random() < p)
