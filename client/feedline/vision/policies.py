"""TrivialAugment and RandAugment. Both choose among the same fourteen operations, over different ranges."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline.vision import adjustments
from feedline.vision.arguments import Arguments, Interpolation
from feedline.vision.base import Generator, Step
from feedline.vision.sample import Sample

OPERATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness"),
    *("Color", "Contrast", "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"),
)
_FACTORS = {
    "Brightness": adjustments.brightness,
    "Color": adjustments.saturation,
    "Contrast": adjustments.contrast,
    "Sharpness": adjustments.sharpness,
}
_MOST_BINS, _MOST_OPERATIONS = 1000, 100


class _Limits(NamedTuple):
    """What each kind of operation does at the greatest magnitude."""

    shear: float
    shift_x: float  # pixels
    shift_y: float
    degrees: float
    factor: float  # how far it is from 1
    lost_bits: int

    def magnitude(self, name: str, share: float, sign: int) -> float:
        """Return an operation's argument at a share of its range, as torchvision's tables have it."""
        if name == "Posterize":
            return 8 - round(share * self.lost_bits)
        if name == "Solarize":
            return 1 - share
        if name in _FACTORS:
            limit = self.factor
        elif name.startswith("Shear"):
            limit = self.shear
        else:
            shifts = {"TranslateX": self.shift_x, "TranslateY": self.shift_y, "Rotate": self.degrees}
            limit = shifts.get(name, 0)
        return sign * share * limit


_WIDE = _Limits(0.99, 32, 32, 135, 0.99, 6)


def operate(sample: Sample, name: str, magnitude: float, interpolation: str, fill: tuple[int, ...]) -> None:
    if name in _FACTORS:
        _FACTORS[name](sample, 1 + magnitude)
    elif name == "Posterize":
        adjustments.posterize(sample, int(magnitude))
    elif name == "Solarize":
        adjustments.solarize(sample, 255 * magnitude)
    elif name == "AutoContrast":
        adjustments.autocontrast(sample)
    elif name == "Equalize":
        adjustments.equalize(sample)
    elif magnitude:
        if name.startswith("Translate"):  # A shift is by whole pixels, so nothing needs interpolating.
            interpolation = "nearest"
        sample.warp(np.array(_matrix(name, magnitude, *sample.size), np.float64), interpolation, fill)


def _matrix(name: str, magnitude: float, height: int, width: int) -> list[list[float]]:
    """Return the affine matrix of a geometric operation. A rotation is about the image's centre."""
    if name == "ShearX":
        return [[1, -magnitude, 0], [0, 1, 0]]
    if name == "ShearY":
        return [[1, 0, 0], [-magnitude, 1, 0]]
    if name == "TranslateX":
        return [[1, 0, int(magnitude)], [0, 1, 0]]
    if name == "TranslateY":
        return [[1, 0, 0], [0, 1, int(magnitude)]]
    angle, x, y = math.radians(magnitude), width / 2, height / 2
    cos, sin = math.cos(angle), math.sin(angle)
    return [[cos, sin, x - cos * x - sin * y], [-sin, cos, y + sin * x - cos * y]]


def _drawn(limits: _Limits, share: float, rng: Generator) -> tuple[str, float]:
    which, coin = rng.random(2).tolist()
    name = OPERATIONS[int(which * len(OPERATIONS))]
    return name, limits.magnitude(name, share, -1 if coin < 0.5 else 1)


@dataclass(frozen=True)
class TrivialAugment(Step):
    bins: int
    interpolation: str
    fill: tuple[int, ...]

    def apply(self, sample: Sample, rng: Generator) -> None:
        share = int(rng.random() * self.bins) / (self.bins - 1)
        operate(sample, *_drawn(_WIDE, share, rng), self.interpolation, self.fill)


@dataclass(frozen=True)
class RandAugment(Step):
    count: int
    share: float  # of the greatest magnitude
    interpolation: str
    fill: tuple[int, ...]

    def apply(self, sample: Sample, rng: Generator) -> None:
        height, width = sample.size
        limits = _Limits(0.3, 150 / 331 * width, 150 / 331 * height, 30, 0.9, 4)
        for _ in range(self.count):
            operate(sample, *_drawn(limits, self.share, rng), self.interpolation, self.fill)


def trivial_augment(
    num_magnitude_bins: int = 31, interpolation: Interpolation = "nearest", fill: int | Sequence[int] = 0
) -> TrivialAugment:
    """Apply one random operation at a random magnitude, as torchvision's `TrivialAugmentWide` does.

    Args:
        num_magnitude_bins: How many magnitudes there are to choose from.
        interpolation: That of shears and rotations.
        fill: The level, or the three, of what they uncover.
    """
    check = Arguments("trivial_augment")
    bins = check.whole("num_magnitude_bins", num_magnitude_bins, 2, _MOST_BINS)
    return TrivialAugment(bins, check.interpolation(interpolation), check.colour("fill", fill))


def rand_augment(
    num_ops: int = 2,
    magnitude: int = 9,
    num_magnitude_bins: int = 31,
    interpolation: Interpolation = "nearest",
    fill: int | Sequence[int] = 0,
) -> RandAugment:
    """Apply several random operations at one magnitude, as torchvision's `RandAugment` does.

    Args:
        num_ops: How many operations each image gets.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: How many magnitudes there are.
        interpolation: That of shears and rotations.
        fill: The level, or the three, of what they uncover.
    """
    check = Arguments("rand_augment")
    greatest = check.whole("num_magnitude_bins", num_magnitude_bins, 2, _MOST_BINS) - 1
    return RandAugment(
        check.whole("num_ops", num_ops, 0, _MOST_OPERATIONS),
        check.whole("magnitude", magnitude, 0, greatest) / greatest,
        check.interpolation(interpolation),
        check.colour("fill", fill),
    )
