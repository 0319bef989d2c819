"""Functions that are made of other image functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.vision.arguments import Arguments
from feedline.vision.base import ByChance, Generator, Step, happens
from feedline.vision.finishing import Normalize, RandomErasing
from feedline.vision.frame import Frame
from feedline.vision.geometry import Decode
from feedline.vision.picture import is_hugging_face_image, open_picture
from feedline.vision.sample import Sample
from feedline_protocol.errors import PipelineError

_MOST_VIEWS = 64


@dataclass(frozen=True)
class Compose(ByChance):
    steps: tuple[Step, ...]
    p: float = 1.0

    @property
    def draws(self) -> bool:
        return super().draws or any(step.draws for step in self.steps)

    def open(self, image: Any) -> Sample:
        return self.steps[0].open(image)

    def steps_in_turn(self) -> Sequence[Step]:
        if self.p < 1:
            return [self]
        return [each for step in self.steps for each in step.steps_in_turn()]

    def apply(self, sample: Sample, rng: Generator) -> None:
        if happens(self.p, rng):
            for step in self.steps:
                step.apply(sample, rng)


@dataclass(frozen=True)
class Views(Step):
    recipes: tuple[Step, ...]

    @property
    def draws(self) -> bool:
        return any(recipe.draws for recipe in self.recipes)

    def run(self, image: Any, rng: Any, deferred: bool) -> tuple[Any, ...]:
        first = flattened(self.recipes[:1])[0]
        is_dict = isinstance(image, Mapping) and "image" in image
        given = image["image"] if is_dict else image
        if getattr(given, "ndim", 1) == 1 or is_hugging_face_image(given):
            picture = open_picture(given, getattr(first, "mode", "RGB"), getattr(first, "orient", True))
            given = Frame(picture).pixels()  # All the views share this one decode.
        image = {**image, "image": given} if is_dict else given
        return tuple(recipe.run(image, rng, deferred) for recipe in self.recipes)


def flattened(steps: tuple[Step, ...]) -> list[Step]:
    return [
        each for step in steps for each in (flattened(step.steps) if isinstance(step, Compose) else [step])
    ]


def _check_steps(function: str, steps: tuple[Any, ...]) -> None:
    for step in steps or [None]:
        if not isinstance(step, Step):
            raise Arguments(function).bad("each step", step, "one of fl.vision's functions of an image")


def compose(*steps: Step, p: float = 1.0) -> Compose:
    """Join image functions into one, which is quicker than a map for each. Use `random_map` if any of them draws.

    Crops, flips and a resize become one pass over the pixels that are needed, and lookups become one table.

    Args:
        steps: The functions, in order. `decode` can only be first, and only `random_erasing` can follow `normalize`.
        p: The chance that they are applied, as with torchvision's `RandomApply`.
    """
    _check_steps("compose", steps)
    normalized = False
    for number, step in enumerate(flattened(steps)):
        if type(step).apply is Step.apply:
            raise PipelineError(
                "vision.compose cannot hold views or from_torchvision. Give those a map of their own."
            )
        if number and (isinstance(step, Decode) or not getattr(step, "orient", True)):
            raise PipelineError("vision.compose: only the first step can be decode, or have orient=False.")
        if normalized and not isinstance(step, RandomErasing):
            raise PipelineError(
                "vision.compose: only random_erasing can follow normalize. Move normalize to the end."
            )
        normalized |= isinstance(step, Normalize)
    return Compose(steps, Arguments("compose").real("p", p))


def views(*recipes: Step, count: int = 1) -> Views:
    """Make several views of an image from one decode, as a tuple, for contrastive training.

    Args:
        recipes: The function that makes each view. Each draws anew. The first says how the image is decoded.
        count: How many views each of them makes.
    """
    _check_steps("views", recipes)
    repeats = Arguments("views").whole("count", count, 1, _MOST_VIEWS)
    return Views(tuple(recipe for recipe in recipes for _ in range(repeats)))
