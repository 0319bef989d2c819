"""Decoding, resizing, cropping and flipping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from feedline.vision.arguments import MAX_SIDE, Arguments, Interpolation, Size, numbers
from feedline.vision.base import ByChance, Generator, Step, happens
from feedline.vision.decoders import MODES, UNCHANGED, check_size
from feedline.vision.sample import Sample

_CROP_ATTEMPTS = 10
_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


class _Geometric(Step):
    is_geometric = True


@dataclass(frozen=True)
class Decode(_Geometric):
    mode: str = "RGB"
    orient: bool = True
    max_side: int | None = None

    may_draw = False

    def apply(self, sample: Sample, rng: Generator) -> None:
        if self.max_side and (longer := max(sample.size)) > self.max_side:
            height, width = (max(1, round(side * self.max_side / longer)) for side in sample.size)
            sample.resize((height, width), "bilinear")


@dataclass(frozen=True)
class Resize(_Geometric):
    size: tuple[int, int] | int  # One number is the shorter side.
    interpolation: str = "bilinear"
    orient: bool = True

    may_draw = False

    def apply(self, sample: Sample, rng: Generator) -> None:
        size = _resized(sample.size, self.size)
        check_size(*size)
        sample.resize(size, self.interpolation)


def _resized(before: tuple[int, int], wanted: tuple[int, int] | int | None) -> tuple[int, int]:
    if isinstance(wanted, int):
        return before[0] * wanted // min(before), before[1] * wanted // min(before)
    return wanted or before


@dataclass(frozen=True)
class CenterCrop(_Geometric):
    size: tuple[int, int]
    resize: int | tuple[int, int] | None
    interpolation: str = "bilinear"
    orient: bool = True
    #: Whether a small image is padded with black, as torchvision does.
    pads: bool = False

    may_draw = False

    def apply(self, sample: Sample, rng: Generator) -> None:
        sample.resize(_resized(sample.size, self.resize), self.interpolation)
        lacking = [max(0, want - have) for want, have in zip(self.size, sample.size, strict=True)]
        if any(lacking):
            if not self.pads:
                raise ValueError(
                    f"The image's (height, width) is {sample.size}, too small for a crop of {self.size}. "
                    f"Pass resize={max(self.size)} or more to center_crop."
                )
            sample.pad([(count // 2, (count + 1) // 2) for count in lacking], "constant", (0, 0, 0))
        top, left = (round((have - want) / 2) for want, have in zip(self.size, sample.size, strict=True))
        sample.crop(top, left, *self.size)


@dataclass(frozen=True)
class RandomResizedCrop(_Geometric):
    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]
    flip: bool
    interpolation: str = "bilinear"
    orient: bool = True

    def apply(self, sample: Sample, rng: Generator) -> None:
        # One call costs less than several, and the crop is then the same with and without `flip`.
        coin, down, across, *draws = rng.random(3 + 2 * _CROP_ATTEMPTS).tolist()
        height, width = sample.size
        if shape := self._drawn_shape(height, width, draws):
            top, left = int(down * (height - shape[0] + 1)), int(across * (width - shape[1] + 1))
        else:
            shape = self._largest_shape(height, width)
            top, left = (height - shape[0]) // 2, (width - shape[1]) // 2
        sample.crop(top, left, *shape)
        sample.resize(self.size, self.interpolation)
        if self.flip and coin < 0.5:
            sample.flip(1)

    def _drawn_shape(self, height: int, width: int, draws: list[float]) -> tuple[int, int] | None:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for size, shape in zip(draws[::2], draws[1::2], strict=True):
            area = height * width * (least + size * (most - least))
            ratio = narrowest * (widest / narrowest) ** shape
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                return rows, columns
        return None

    def _largest_shape(self, height: int, width: int) -> tuple[int, int]:
        narrowest, widest = self.ratio
        return max(1, min(height, round(width / narrowest))), max(1, min(width, round(height * widest)))


@dataclass(frozen=True)
class RandomCrop(_Geometric):
    size: tuple[int, int]
    padding: tuple[int, ...]  # left, top, right, bottom
    pad_if_needed: bool
    fill: tuple[int, ...]
    padding_mode: str
    mask_fill: int
    orient: bool

    def apply(self, sample: Sample, rng: Generator) -> None:
        left, top, right, bottom = self.padding
        padding = (top, bottom), (left, right)
        widths, starts = [], []
        for have, want, (before, after) in zip(sample.size, self.size, padding, strict=True):
            lacking = max(0, want - have - before - after)
            if lacking and not self.pad_if_needed:
                raise ValueError(
                    f"The image's (height, width) is {sample.size}, too small for a crop of {self.size}. "
                    "Pass pad_if_needed=True to random_crop, or resize first."
                )
            widths.append((before + lacking, after + lacking))
            starts.append(int(rng.random() * (have + sum(widths[-1]) - want + 1)))
        sample.pad(widths, self.padding_mode, self.fill, self.mask_fill)
        sample.crop(starts[0], starts[1], *self.size)


@dataclass(frozen=True)
class Flip(_Geometric, ByChance):
    axis: int
    p: float

    def apply(self, sample: Sample, rng: Generator) -> None:
        if happens(self.p, rng):
            sample.flip(self.axis)


def decode(
    mode: Literal["RGB", "RGBA", "L", "LA", "P", "unchanged"] | None = "RGB",
    *,
    orient: bool = True,
    max_side: int | None = None,
) -> Decode:
    """Decode an image. First in a `compose`, it says how that decodes, and does no work of its own.

    Args:
        mode: `"RGB"`, `"RGBA"`, `"L"` (grey, H x W) and `"LA"` give `uint8`. `"P"` gives a palette's indices or a
            single band's values, as a mask needs. `"unchanged"` or None gives the file's own dtype and bands.
        orient: Whether to turn the image upright by its EXIF orientation. False gives the stored pixels.
        max_side: Shrinks a larger image until its longer side has this length, which makes a cache of it small.
    """
    check = Arguments("decode")
    return Decode(
        UNCHANGED if mode is None else check.choice("mode", mode, MODES),
        check.flag("orient", orient),
        None if max_side is None else check.whole("max_side", max_side, 1, MAX_SIDE),
    )


def resize(
    size: Size | None = None,
    *,
    shorter: int | None = None,
    interpolation: Interpolation = "bilinear",
    orient: bool = True,
) -> Resize:
    """Stretch the whole image to a size, or scale it by its shorter side.

    Args:
        size: `(height, width)`, or one number for a square.
        shorter: In place of `size`, the length of the shorter side. This is what one number means in torchvision.
        interpolation: `"bilinear"` and `"bicubic"` antialias. `"nearest"` does not.
        orient: As in `decode`.
    """
    check = Arguments("resize")
    if size is not None and shorter is not None:
        raise check.bad("size", size, "left out beside shorter")
    return Resize(
        check.size("size", size) if shorter is None else check.whole("shorter", shorter, 1, MAX_SIDE),
        check.interpolation(interpolation),
        check.flag("orient", orient),
    )


def center_crop(
    size: Size, resize: Size | None = None, *, interpolation: Interpolation = "bilinear", orient: bool = True
) -> CenterCrop:
    """Cut a box from the middle of the image. An image that is smaller than the box is an error.

    Args:
        size: The box's `(height, width)`, or one number for a square.
        resize: The length to resize the shorter side to first, or a pair for both sides.
        interpolation: As in `resize`.
        orient: As in `decode`.
    """
    check = Arguments("center_crop")
    crop = check.size("size", size)
    options = check.interpolation(interpolation), check.flag("orient", orient)
    if resize is None:
        return CenterCrop(crop, None, *options)
    height, width = check.size("resize", resize)
    is_shorter_side = isinstance(resize, Integral)
    fits = height >= min(crop) if is_shorter_side else (height >= crop[0] and width >= crop[1])
    if not fits:
        raise check.bad("resize", resize, f"at least the size of the crop, {size!r}")
    return CenterCrop(crop, height if is_shorter_side else (height, width), *options)


def random_resized_crop(
    size: Size,
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    flip: bool = False,
    *,
    interpolation: Interpolation = "bilinear",
    orient: bool = True,
) -> RandomResizedCrop:
    """Cut a random box, drawn as torchvision draws it, and resize it.

    Args:
        size: The result's `(height, width)`, or one number for a square.
        scale: The range of the box's share of the area, which is drawn uniformly.
        ratio: The range of the box's width / height, which is drawn log-uniformly.
        flip: Whether to mirror half of the results.
        interpolation: As in `resize`.
        orient: As in `decode`.
    """
    check = Arguments("random_resized_crop")
    return RandomResizedCrop(
        check.size("size", size),
        check.interval("scale", scale, most=1),
        check.interval("ratio", ratio),
        check.flag("flip", flip),
        check.interpolation(interpolation),
        check.flag("orient", orient),
    )


def random_crop(
    size: Size,
    padding: int | Sequence[int] = 0,
    pad_if_needed: bool = False,
    fill: int | Sequence[int] = 0,
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant",
    *,
    mask_fill: int = 0,
    orient: bool = True,
) -> RandomCrop:
    """Pad the image, and cut a box of one size from a random place in it.

    Args:
        size: The box's `(height, width)`, or one number for a square.
        padding: The pixels to add: one number, `(left and right, top and bottom)`, or `(left, top, right, bottom)`.
        pad_if_needed: Whether to pad a small image further. Otherwise it is an error.
        fill: The padding's level, or its three.
        padding_mode: As in `np.pad`.
        mask_fill: The padding's class in a mask, such as the 255 that a loss ignores.
        orient: As in `decode`.
    """
    check = Arguments("random_crop")
    sides = numbers(padding, 4, Integral) or numbers(padding, 2, Integral) * 2
    if not sides or not 0 <= min(sides) <= max(sides) <= MAX_SIDE:
        raise check.bad("padding", padding, f"one, two or four whole numbers from 0 to {MAX_SIDE}")
    return RandomCrop(
        check.size("size", size),
        tuple(map(int, sides)),
        check.flag("pad_if_needed", pad_if_needed),
        check.colour("fill", fill),
        check.choice("padding_mode", padding_mode, _PADDING_MODES),
        check.whole("mask_fill", mask_fill, -(1 << 31), 1 << 31),
        check.flag("orient", orient),
    )


def horizontal_flip(p: float = 0.5) -> Flip:
    """Mirror left and right.

    Args:
        p: The chance that an image is mirrored.
    """
    return Flip(1, Arguments("horizontal_flip").real("p", p))


def vertical_flip(p: float = 0.5) -> Flip:
    """Mirror top and bottom.

    Args:
        p: The chance that an image is mirrored.
    """
    return Flip(0, Arguments("vertical_flip").real("p", p))
