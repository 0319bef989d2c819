"""Colour jitter, greyscale, blur and solarizing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import cv2

from feedline.vision import adjustments
from feedline.vision.arguments import Arguments, numbers
from feedline.vision.base import ByChance, Generator, Step, happens
from feedline.vision.sample import Sample

Jitter: TypeAlias = float | Sequence[float]
Range: TypeAlias = tuple[float, float] | None

_JITTERS = (adjustments.brightness, adjustments.contrast, adjustments.saturation, adjustments.hue)
_WIDEST_KERNEL = 255


@dataclass(frozen=True)
class ColorJitter(Step):
    ranges: tuple[Range, ...]  # of the brightness, contrast, saturation and hue
    p: float

    def apply(self, sample: Sample, rng: Generator) -> None:
        if happens(self.p, rng):
            sort_keys, shares = rng.random(4).tolist(), rng.random(4).tolist()
            # Sorting by random keys gives every order of the four changes the same chance.
            for _, number, share in sorted(zip(sort_keys, range(4), shares, strict=True)):
                if ends := self.ranges[number]:
                    _JITTERS[number](sample, ends[0] + share * (ends[1] - ends[0]))


@dataclass(frozen=True)
class Grayscale(ByChance):
    p: float
    channels: int | None  # None keeps the image's own.

    def apply(self, sample: Sample, rng: Generator) -> None:
        if happens(self.p, rng):
            sample.recolour(
                lambda image: adjustments.grey(image, self.channels or (1 if image.ndim == 2 else 3))
            )


@dataclass(frozen=True)
class GaussianBlur(ByChance):
    kernel: tuple[int, int]  # its width and height
    sigma: tuple[float, float]
    p: float

    @property
    def draws(self) -> bool:
        return super().draws or self.sigma[0] < self.sigma[1]

    def apply(self, sample: Sample, rng: Generator) -> None:
        if happens(self.p, rng):
            sigma = rng.uniform(*self.sigma) if self.sigma[0] < self.sigma[1] else self.sigma[0]
            # Past four sigmas, the weights change no level.
            kernel = [min(side, 2 * int(4 * sigma + 1) + 1) for side in self.kernel]
            sample.recolour(lambda image: cv2.GaussianBlur(image, kernel, sigma, sigmaY=sigma))


@dataclass(frozen=True)
class Solarize(ByChance):
    threshold: float
    p: float

    def apply(self, sample: Sample, rng: Generator) -> None:
        if happens(self.p, rng):
            adjustments.solarize(sample, self.threshold)


def color_jitter(
    brightness: Jitter = 0, contrast: Jitter = 0, saturation: Jitter = 0, hue: Jitter = 0, p: float = 1.0
) -> ColorJitter:
    """Change the brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: The factor's `(low, high)`, or how far it may be from 1.
        contrast: The same, for the contrast.
        saturation: The same, for the saturation.
        hue: The turn's `(low, high)`, from -0.5 to 0.5, or how far it may be from 0.
        p: The chance that an image is changed.
    """
    check = Arguments("color_jitter")
    ranges = (
        _jitter_range(check, "brightness", brightness),
        _jitter_range(check, "contrast", contrast),
        _jitter_range(check, "saturation", saturation),
        _jitter_range(check, "hue", hue, neutral=0, least=-0.5, most=0.5),
    )
    return ColorJitter(ranges, check.real("p", p))


def _jitter_range(
    check: Arguments, name: str, given: Any, neutral: float = 1, least: float = 0, most: float = math.inf
) -> Range:
    """Return an argument of `color_jitter` as (low, high), or None if it changes nothing."""
    ends = given
    if numbers([given], 1, Real):  # One number is the greatest distance from `neutral`.
        ends = (max(0, 1 - given), 1 + given) if neutral else (-given, given)
    found = numbers(ends, 2, Real)
    if not found or not least <= found[0] <= found[1] <= most:
        expected = f"a number that is not negative, or (low, high) from {least:g} to {most:g}"
        raise check.bad(name, given, expected)
    return None if found[0] == found[1] == neutral else (float(found[0]), float(found[1]))


def grayscale(p: float = 1.0, channels: int | None = None) -> Grayscale:
    """Take the colour out.

    Args:
        p: The chance that an image is changed.
        channels: 1 gives H x W, and 3 gives RGB. By default the shape stays as it is.
    """
    check = Arguments("grayscale")
    if channels not in (None, 1, 3) or (channels == 1 and p != 1):
        raise check.bad("channels", channels, "3, or 1 if p is 1")
    return Grayscale(check.real("p", p), channels)


def gaussian_blur(
    kernel_size: int | Sequence[int], sigma: Jitter = (0.1, 2.0), p: float = 1.0
) -> GaussianBlur:
    """Blur by a random amount.

    Args:
        kernel_size: An odd number of pixels, or the kernel's `(width, height)`.
        sigma: The standard deviation in pixels, or the `(low, high)` from which it is drawn.
        p: The chance that an image is blurred.
    """
    check = Arguments("gaussian_blur")
    kernel = check.size("kernel_size", kernel_size)
    if any(side % 2 == 0 or side > _WIDEST_KERNEL for side in kernel):
        raise check.bad("kernel_size", kernel_size, f"odd, and at most {_WIDEST_KERNEL}")
    return GaussianBlur(kernel, check.interval("sigma", sigma), check.real("p", p))


def solarize(threshold: float = 128, p: float = 0.5) -> Solarize:
    """Invert the bright levels.

    Args:
        threshold: The least level that is inverted, from 0 to 256.
        p: The chance that an image is changed.
    """
    check = Arguments("solarize")
    return Solarize(check.real("threshold", threshold, 256), check.real("p", p))
