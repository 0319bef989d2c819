"""`from_torchvision`: runs a torchvision transform with Feedline's steps where it can, and as it is elsewhere."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from feedline.vision import translation
from feedline.vision.arguments import Arguments
from feedline.vision.base import Step
from feedline.vision.finishing import Normalize, RandomErasing, normalize
from feedline.vision.picture import squeeze_channel
from feedline.vision.recipes import flattened
from feedline.vision.sample import Sample


class Stage(NamedTuple):
    """One of the transform's steps."""

    #: This is None for a conversion that changes no value, and for a transform that is not known.
    step: Step | None
    known: bool
    makes_tensor: bool
    #: The transform itself. It is kept only from the first unknown one on, so that workers need not import torch.
    original: Any


@dataclass(frozen=True)
class Translated(Step):
    stages: tuple[Stage, ...]
    orient: bool

    draws = False  # With no generator, it takes a seed from torch's, as a dataset's transform must.

    def note(self) -> str:
        names = [
            getattr(s.original, "__name__", type(s.original).__name__) for s in self.stages if not s.known
        ]
        return f"runs as it is: {', '.join(names)}" if names else "runs no torchvision code"

    def open(self, image: Any) -> Sample:
        is_grey = isinstance(image, Image.Image) and image.mode == "L"
        return Sample(image, "L" if is_grey else "RGB", self.orient)

    def steps_in_turn(self) -> Sequence[Step]:
        return [each for stage in self.stages if stage.step for each in stage.step.steps_in_turn()]

    def many(self, images: list[Any], rngs: list[Any], deferred: bool) -> list[Any] | None:
        if rngs[0] is None or not all(stage.known for stage in self.stages):
            return None
        results = self._run_together(images, rngs, deferred)
        is_scaled = any(isinstance(step, Normalize) for step in self.steps_in_turn())
        is_tensor = any(stage.makes_tensor for stage in self.stages)
        return list(map(_channels_first, results)) if is_tensor and not is_scaled else results

    def run(self, image: Any, rng: Any, deferred: bool) -> Any:
        if results := self.many([image], [rng], deferred):
            return results[0]
        as_torchvision = rng is None
        if rng is None and any(stage.step.draws for stage in self.stages if stage.step):
            import torch

            rng = np.random.default_rng(int(torch.empty((), dtype=torch.int64).random_()))
        value: Any = self.open(image)  # This is a Sample, or whatever an unknown transform has returned.
        is_tensor = False
        for stage in self.stages:
            if stage.known and not isinstance(value, Sample) and (resumed := _as_sample(value)):
                value, is_tensor = resumed, not isinstance(value, Image.Image)
            if stage.known and isinstance(value, Sample):
                is_tensor |= stage.makes_tensor
                if stage.step:
                    stage.step.apply(value, rng)
            else:
                given = _exported(value, is_tensor) if isinstance(value, Sample) else value
                value = stage.original(given) if as_torchvision else _seeded(stage.original, given, rng)
        if not isinstance(value, Sample):
            is_image = isinstance(value, Image.Image) or hasattr(value, "numpy")
            return np.array(value) if is_image and not as_torchvision else value
        if as_torchvision and not (isinstance(image, Mapping) and "image" in image):
            return _exported(value, is_tensor)
        result = value.result(deferred)
        return _channels_first(result) if is_tensor and not value.scaling else result


def _channels_first(result: Any) -> Any:
    if isinstance(result, dict):
        return result | {"image": _channels_first(result["image"])}
    return np.ascontiguousarray(np.moveaxis(result if result.ndim > 2 else result[..., None], -1, -3))


def _exported(sample: Sample, is_tensor: bool) -> Any:
    """Return the image as torchvision would have it by now."""
    if isinstance(result := sample.result(), dict):
        raise TypeError(
            "This transform has a step that runs as it is, and that step could not move a mask, boxes or keypoints. "
            "Pass component='image' to the map, or use fl.vision's own functions."
        )
    if not is_tensor and not sample.is_clip:
        return Image.fromarray(result)
    import torch

    return torch.from_numpy(result if sample.scaling else _channels_first(result))


def _as_sample(value: Any) -> Sample | None:
    """Take an unknown step's result back, if it is still one image of `uint8`."""
    if isinstance(value, Image.Image) and value.mode in ("RGB", "L"):
        return Sample(value, value.mode)
    if str(getattr(value, "dtype", "")) == "torch.uint8" and value.ndim == 3 and len(value) in (1, 3):
        return Sample(np.ascontiguousarray(squeeze_channel(value.numpy().transpose(1, 2, 0))), "unchanged")
    return None


def _seeded(transform: Any, image: Any, rng: np.random.Generator) -> Any:
    """Call a transform, whose draws from torch's generator then follow from `rng`."""
    if (torch := sys.modules.get("torch")) is None:
        return transform(image)
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(int(rng.integers(1 << 63)))
    try:
        return transform(image)
    finally:
        torch.default_generator.set_state(state)


def from_torchvision(transform: Any, *, orient: bool = True) -> Translated:
    """Make one function of a torchvision transform, v1 or v2, that starts from encoded bytes.

    Under `random_map` it gives numpy arrays. Called with no generator, as a PyTorch dataset's `transform` or under
    `map`, it gives what torchvision would, and draws from torch's generator. A step that it does not know runs as it
    is, and `explain()` names those.

    Args:
        transform: A `Compose`, a single transform, or a pretrained model's `weights.transforms()`.
        orient: As in `decode`.
    """
    check = Arguments("from_torchvision")
    if not callable(transform) or isinstance(transform, type):
        raise check.bad("transform", transform, "a torchvision transform, such as a Compose")
    return Translated(_stages(transform), check.flag("orient", orient))


def _stages(transform: Any) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    all_known = True
    is_float = False
    is_just_converted = False  # A Normalize is known only if no step has changed the floats yet.
    for each in translation.in_order(transform):
        converts, step = translation.conversion(each), translation.step_for(each)
        if is_float:
            # Every other step works on `uint8`.
            if not isinstance(step, RandomErasing):
                step = translation.normalizing(each) if is_just_converted else None
            changes_nothing = translation.name_of(each) in ("ToPureTensor", "ToImage")
            known = step is not None or changes_nothing
            is_just_converted &= changes_nothing
        else:
            is_just_converted = converts == "float32"
            if is_just_converted:
                step = normalize(0, 1, "CHW")
            known = step is not None or converts is not None
        makes_floats = step is not None and isinstance(flattened((step,))[-1], Normalize)
        is_float |= makes_floats
        all_known &= known
        stages.append(Stage(step, known, converts == "uint8" or makes_floats, None if all_known else each))
    return tuple(stages)
