"""The image functions. Fingerprints store each one's class name and fields, so do not rename them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.vision.picture import ImageLike, open_picture
from feedline.vision.pillow import Pixels
from feedline.vision.resampling import Span, resample
from feedline_protocol.errors import PipelineError

Size: TypeAlias = int | Sequence[int]
PerChannel: TypeAlias = float | Sequence[float]

MAX_SIDE = 8192
_CROP_ATTEMPTS = 10


@dataclass(frozen=True)
class Decode:
    def __call__(self, image: ImageLike, *others: object) -> Pixels:
        _refuse_extra_arguments(others)
        picture = open_picture(image)
        return np.ascontiguousarray(picture.pixels(slice(0, picture.height), slice(0, picture.width)))


@dataclass(frozen=True)
class Resize:
    size: tuple[int, int]

    def __call__(self, image: ImageLike, *others: object) -> Pixels:
        _refuse_extra_arguments(others)
        picture = open_picture(image)
        return resample(picture, Span(0, picture.height), Span(0, picture.width), self.size)


@dataclass(frozen=True)
class CenterCrop:
    size: tuple[int, int]
    resize: int | tuple[int, int] | None

    def __call__(self, image: ImageLike, *others: object) -> Pixels:
        _refuse_extra_arguments(others)
        picture = open_picture(image)
        height, width = self._resized(picture.height, picture.width)
        if height < self.size[0] or width < self.size[1]:
            raise ValueError(
                f"The image's (height, width) is {(height, width)}, too small for a crop of {self.size}. "
                f"Pass resize={max(self.size)} or more to center_crop."
            )
        rows = _middle(self.size[0], height, picture.height)
        return resample(picture, rows, _middle(self.size[1], width, picture.width), self.size)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.resize, int):
            shorter = min(height, width)
            return height * self.resize // shorter, width * self.resize // shorter
        return self.resize or (height, width)


def _middle(count: int, resized: int, original: int) -> Span:
    """Return where the middle `count` of `resized` pixels lie in the original."""
    step = original / resized
    return Span(round((resized - count) / 2) * step, count * step)


@dataclass(frozen=True)
class RandomResizedCrop:
    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]
    flip: bool

    def __call__(self, image: ImageLike, rng: np.random.Generator | None = None, *others: object) -> Pixels:
        if rng is None or others or not hasattr(rng, "random"):
            raise TypeError(
                "random_resized_crop takes one image and a generator. Use it with random_map, not map, and if "
                "the image is one part of the element, pass component=."
            )
        picture = open_picture(image)
        # One call costs less than several, and the crop is then the same with and without `flip`.
        coin, down, across, *draws = rng.random(3 + 2 * _CROP_ATTEMPTS).tolist()
        shape = self._drawn_shape(picture.height, picture.width, draws)
        if shape:
            top = int(down * (picture.height - shape[0] + 1))
            left = int(across * (picture.width - shape[1] + 1))
        else:
            shape = self._largest_shape(picture.height, picture.width)
            top, left = (picture.height - shape[0]) // 2, (picture.width - shape[1]) // 2
        return resample(
            picture, Span(top, shape[0]), Span(left, shape[1]), self.size, self.flip and coin < 0.5
        )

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
class Normalize:
    mean: tuple[float, ...]
    std: tuple[float, ...]
    layout: str

    def __call__(self, image: ImageLike, *others: object) -> NDArray[np.float32]:
        _refuse_extra_arguments(others)
        is_batch = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[3:] == (3,)
        pixels = np.asarray(image) if is_batch else Decode()(image)
        gain = (1 / (255 * np.array(self.std))).astype(np.float32)
        offset = np.divide(self.mean, self.std).astype(np.float32)
        if self.layout == "CHW":
            pixels, gain, offset = np.moveaxis(pixels, -1, -3), gain[:, None, None], offset[:, None, None]
        else:
            # numpy is slow to broadcast along an axis of three, so give it whole rows.
            gain, offset = np.tile(gain, (pixels.shape[-2], 1)), np.tile(offset, (pixels.shape[-2], 1))
        out = pixels.astype(np.float32, order="C")
        out *= gain
        out -= offset
        return out


def decode() -> Decode:
    """Decode an image at its full size. The result equals Pillow's `convert("RGB")`, except on 16-bit grey."""
    return Decode()


def resize(size: Size) -> Resize:
    """Stretch the whole image to a size.

    Args:
        size: `(height, width)`, or one number for a square. In torchvision, one number means the shorter side.
    """
    return Resize(_height_and_width("resize", "size", size))


def center_crop(size: Size, resize: Size | None = None) -> CenterCrop:
    """Cut a box from the middle of the image. An image that is smaller than the box is an error.

    Args:
        size: The box's `(height, width)`, or one number for a square.
        resize: The length to resize the shorter side to first, or a pair for both sides.
    """
    crop = _height_and_width("center_crop", "size", size)
    if resize is None:
        return CenterCrop(crop, None)
    both = _height_and_width("center_crop", "resize", resize)
    is_pair = np.ndim(resize) > 0
    if (both[0] < crop[0] or both[1] < crop[1]) if is_pair else both[0] < min(crop):
        raise _bad_argument("center_crop", "resize", resize, f"at least the size of the crop, {size!r}")
    return CenterCrop(crop, both if is_pair else both[0])


def random_resized_crop(
    size: Size,
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    flip: bool = False,
) -> RandomResizedCrop:
    """Cut a random box, drawn as torchvision draws it, and resize it. Use it with `random_map`.

    Args:
        size: The result's `(height, width)`, or one number for a square.
        scale: The range of the box's share of the area, which is drawn uniformly.
        ratio: The range of the box's width / height, which is drawn log-uniformly.
        flip: Whether to mirror half of the results.
    """
    name = "random_resized_crop"
    if not isinstance(flip, bool):
        raise _bad_argument(name, "flip", flip, "True or False")
    return RandomResizedCrop(
        _height_and_width(name, "size", size),
        _interval(name, "scale", scale, most=1),
        _interval(name, "ratio", ratio),
        flip,
    )


def normalize(mean: PerChannel, std: PerChannel, layout: Literal["HWC", "CHW"] = "HWC") -> Normalize:
    """Give `(pixel / 255 - mean) / std` in `float32`, for an image or a batch of them.

    Args:
        mean: One number or one for each channel, from 0 to 1.
        std: One number or one for each channel, above 0 and up to 1.
        layout: `"HWC"` keeps the channels last, and `"CHW"` puts them first.
    """
    if layout not in ("HWC", "CHW"):
        raise _bad_argument("normalize", "layout", layout, '"HWC" or "CHW"')
    deviations = _per_channel("normalize", "std", std)
    if 0 in deviations:
        raise _bad_argument("normalize", "std", std, "above 0")
    return Normalize(_per_channel("normalize", "mean", mean), deviations, layout)


def _height_and_width(function: str, name: str, value: Size) -> tuple[int, int]:
    sides = _numbers(value, 2, Integral)
    if not sides or not 1 <= min(sides) <= max(sides) <= MAX_SIDE:
        raise _bad_argument(function, name, value, f"a whole number from 1 to {MAX_SIDE}, or (height, width)")
    return int(sides[0]), int(sides[1])


def _interval(
    function: str, name: str, value: Sequence[float], most: float = math.inf
) -> tuple[float, float]:
    ends = _numbers(value, 2, Real)
    if not ends or not 0 < ends[0] <= ends[1] <= most:
        limit = f" <= {most:g}" if most < math.inf else ""
        raise _bad_argument(function, name, value, f"(low, high) with 0 < low <= high{limit}")
    return float(ends[0]), float(ends[1])


def _per_channel(function: str, name: str, value: PerChannel) -> tuple[float, ...]:
    values = _numbers(value, 3, Real)
    if not values or not 0 <= min(values) <= max(values) <= 1:
        raise _bad_argument(
            function, name, value, "one number or three, from 0 to 1 (pixels are divided by 255 first)"
        )
    return tuple(map(float, values))


def _bad_argument(function: str, name: str, value: object, expected: str) -> PipelineError:
    return PipelineError(f"vision.{function}: {name} must be {expected}, not {value!r}.")


def _numbers(value: object, count: int, kind: type) -> list[Any]:
    """Return `count` finite numbers, repeating a single one, or an empty list if `value` is anything else."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    items: list[Any] = list(value) if isinstance(value, tuple | list) else [value] * count
    if len(items) != count or any(isinstance(item, bool) or not isinstance(item, kind) for item in items):
        return []
    return items if all(-math.inf < item < math.inf for item in items) else []


def _refuse_extra_arguments(others: tuple[object, ...]) -> None:
    """Name the likely mistake, if a function of one image was given more."""
    if others and isinstance(others[-1], np.random.Generator):
        raise TypeError("This image function draws nothing at random. Use it with map, not random_map.")
    if others:
        raise TypeError(
            f"This function takes one image, and the element has {len(others) + 1} parts. Pass component= to the map."
        )
