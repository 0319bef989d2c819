"""Turns torchvision's transforms into Feedline's steps, by their names and attributes. It never imports torchvision."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from feedline.vision import colour, finishing, geometry, policies
from feedline.vision.base import Step
from feedline.vision.recipes import Compose
from feedline_protocol.errors import PipelineError

_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic", "nearest-exact": "nearest"}
_CONVERSIONS = {"ToTensor": "float32", "PILToTensor": "uint8", "ToImage": "uint8", "ToPureTensor": "same"}


def name_of(transform: Any) -> str:
    """Return the name of one of torchvision's own classes. A subclass may behave otherwise, so it has none."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("torchvision.transforms.") else ""


def in_order(transform: Any) -> Iterator[Any]:
    """Yield the steps of a transform, however they are nested."""
    kind = type(transform)
    is_sequential = (kind.__module__, kind.__name__) == ("torch.nn.modules.container", "Sequential")
    if name_of(transform) == "Compose" or is_sequential:
        for part in transform if is_sequential else transform.transforms:
            yield from in_order(part)
    else:
        yield transform


def _interpolation(transform: Any) -> Any:
    """Return the filter's name. Without antialiasing this is None, which no step accepts."""
    if getattr(transform, "antialias", True) is False:
        return None
    given = getattr(transform.interpolation, "value", transform.interpolation)
    return _PILLOW_FILTERS.get(given, given)


def _single(values: Any) -> Any:
    """Unwrap a number for all sides or channels, which torchvision may write as `[n]`, or as None for 0."""
    if values is None:
        return 0
    return values[0] if isinstance(values, list | tuple) and len(values) == 1 else values


def _resize(transform: Any) -> Step | None:
    size, interpolation = _single(transform.size), _interpolation(transform)
    if transform.max_size is not None:
        return None
    if isinstance(size, int):
        return geometry.resize(shorter=size, interpolation=interpolation)
    return geometry.resize(size, interpolation=interpolation)


def _random_crop(transform: Any) -> Step:
    padding = _single(transform.padding)
    if ".v2." in type(transform).__module__ and padding:  # v2 stores left, right, top, bottom.
        padding = [padding[side] for side in (0, 2, 1, 3)]
    fill = _single(transform.fill)
    return geometry.random_crop(
        transform.size, padding, transform.pad_if_needed, fill, transform.padding_mode
    )


def _random_apply(transform: Any) -> Step | None:
    steps = [step_for(each) for part in transform.transforms for each in in_order(part)]
    known = tuple(step for step in steps if step and not isinstance(step, finishing.RandomErasing))
    return Compose(known, transform.p) if steps and len(known) == len(steps) else None


def _preset(transform: Any) -> Step:
    """Translate a pretrained model's `weights.transforms()`."""
    shorter = geometry.resize(shorter=_single(transform.resize_size), interpolation=_interpolation(transform))
    crop = replace(geometry.center_crop(_single(transform.crop_size)), pads=True)
    return Compose((shorter, crop, finishing.normalize(transform.mean, transform.std, "CHW")))


_TRANSLATIONS: dict[str, Callable[[Any], Step | None]] = {
    "CenterCrop": lambda t: replace(geometry.center_crop(t.size), pads=True),
    "ColorJitter": lambda t: colour.color_jitter(
        t.brightness or 0, t.contrast or 0, t.saturation or 0, t.hue or 0
    ),
    "GaussianBlur": lambda t: colour.gaussian_blur(t.kernel_size, t.sigma),
    "Grayscale": lambda t: colour.grayscale(channels=t.num_output_channels),
    "ImageClassification": _preset,
    "RandAugment": lambda t: policies.rand_augment(
        t.num_ops, t.magnitude, t.num_magnitude_bins, _interpolation(t), _single(t.fill)
    ),
    "RandomApply": _random_apply,
    "RandomCrop": _random_crop,
    "RandomErasing": lambda t: finishing.random_erasing(
        t.p, t.scale, t.ratio, "random" if t.value is None else _single(t.value)
    ),
    "RandomGrayscale": lambda t: colour.grayscale(t.p),
    "RandomHorizontalFlip": lambda t: geometry.horizontal_flip(t.p),
    "RandomResizedCrop": lambda t: geometry.random_resized_crop(
        t.size, t.scale, t.ratio, interpolation=_interpolation(t)
    ),
    "RandomSolarize": lambda t: colour.solarize(t.threshold, t.p),
    "RandomVerticalFlip": lambda t: geometry.vertical_flip(t.p),
    "Resize": _resize,
    "TrivialAugmentWide": lambda t: policies.trivial_augment(
        t.num_magnitude_bins, _interpolation(t), _single(t.fill)
    ),
}


def step_for(transform: Any) -> Step | None:
    """Return the step that does the same to `uint8` pixels, or None if there is none for these arguments."""
    try:
        return _TRANSLATIONS[name_of(transform)](transform)
    except (AttributeError, KeyError, PipelineError):
        return None


def normalizing(transform: Any) -> Step | None:
    """Return the step for a `Normalize` that comes straight after the conversion to floats."""
    if name_of(transform) != "Normalize":
        return None
    try:
        return finishing.normalize(_single(transform.mean), _single(transform.std), "CHW")
    except PipelineError:
        return None


def conversion(transform: Any) -> str | None:
    """Return what a transform converts an image to, if that is all that it does: "uint8", "float32" or "same"."""
    name = name_of(transform)
    if name not in ("ToDtype", "ConvertImageDtype"):
        return _CONVERSIONS.get(name)
    dtype = str(getattr(transform, "dtype", "")).removeprefix("torch.")
    if dtype == "uint8":
        return "same"
    return "float32" if dtype == "float32" and getattr(transform, "scale", True) else None
