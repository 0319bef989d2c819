"""The last steps of a recipe: normalizing and random erasing."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline.vision.arguments import Arguments, PerChannel, numbers
from feedline.vision.base import Generator, Step, happens
from feedline.vision.sample import Erasure, Sample, Scaling

_ERASE_ATTEMPTS = 10


@dataclass(frozen=True)
class Normalize(Step):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    layout: str

    may_draw = False

    def apply(self, sample: Sample, rng: Generator) -> None:
        sample.scaling = Scaling(_tables(self.mean, self.std), self.layout == "CHW")


@lru_cache(64)
def _tables(mean: tuple[float, ...], std: tuple[float, ...]) -> NDArray[np.float32]:
    gain, offset = (1 / (255 * np.array(std))).astype(np.float32), np.divide(mean, std).astype(np.float32)
    return np.asarray(np.arange(256, dtype=np.float32) * gain[:, None] - offset[:, None], np.float32)


@dataclass(frozen=True)
class RandomErasing(Step):
    p: float
    scale: tuple[float, float]
    ratio: tuple[float, float]
    value: tuple[float, ...] | None  # None erases with noise.

    def run(self, image: Any, rng: Any, deferred: bool) -> Any:
        """Erase one image. Unlike other steps, this also takes the floats that an earlier `normalize` gave."""
        array = image.get("image") if isinstance(image, Mapping) else image
        if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or array.ndim < 3:
            return super().run(image, rng, deferred)
        erased = array.copy()
        view = channels_last(erased)
        height, width, channels = view.shape[-3:]
        if erasure := self._drawn(height, width, lambda: channels, rng, in_levels=False):
            view[..., erasure.rows, erasure.columns, :] = erasure.values
        return {**image, "image": erased} if isinstance(image, Mapping) else erased

    def apply(self, sample: Sample, rng: Generator) -> None:
        def channels() -> int:
            return 1 if sample.frames[0].before_table().ndim == 2 else 3

        erasure = self._drawn(*sample.size, channels, rng, in_levels=not sample.scaling)
        if erasure and sample.scaling:
            sample.erasures.append(erasure)
        elif erasure:
            sample.recolour(partial(_erased, erasure))

    def _drawn(
        self, height: int, width: int, channels: Callable[[], int], rng: Generator, in_levels: bool
    ) -> Erasure | None:
        """Draw a box and its values, or return None. `channels` is called late, since it may decode the image."""
        if not happens(self.p, rng):
            return None
        (least, most), (flattest, tallest) = self.scale, self.ratio
        for size, shape in rng.random((_ERASE_ATTEMPTS, 2)).tolist():
            area = height * width * (least + size * (most - least))
            ratio = flattest * (tallest / flattest) ** shape
            rows, columns = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if rows < height and columns < width:
                top, left = int(rng.random() * (height - rows + 1)), int(rng.random() * (width - columns + 1))
                values = self._values((rows, columns, channels()), rng, in_levels)
                return Erasure(slice(top, top + rows), slice(left, left + columns), values)
        return None

    def _values(self, shape: tuple[int, int, int], rng: Generator, in_levels: bool) -> NDArray[Any]:
        if self.value:
            return np.array(self.value[: shape[2]])
        return rng.integers(256, size=shape) if in_levels else rng.standard_normal(shape, np.float32)


def _erased(erasure: Erasure, image: NDArray[Any]) -> NDArray[Any]:
    image = image.copy()
    np.atleast_3d(image)[erasure.rows, erasure.columns] = erasure.values.clip(0, 255)
    return image


def channels_last(images: NDArray[Any]) -> NDArray[Any]:
    """Return a view of an image or a batch in which the channels come last, wherever `normalize` has put them."""
    return np.moveaxis(images, -3, -1) if images.shape[-3] < images.shape[-1] else images


def normalize(mean: PerChannel, std: PerChannel, layout: Literal["HWC", "CHW"] = "HWC") -> Normalize:
    """Give `(pixel / 255 - mean) / std` in `float32`, for an image or a batch of them.

    Args:
        mean: One number or one for each channel, from 0 to 1.
        std: One number or one for each channel, above 0 and up to 1.
        layout: `"HWC"` keeps the channels last, and `"CHW"` puts them first.
    """
    check = Arguments("normalize")

    def per_channel(name: str, value: PerChannel) -> tuple[float, ...]:
        values = numbers(value, 3, Real)
        if not values or not 0 <= min(values) <= max(values) <= 1:
            raise check.bad(name, value, "one number or three, from 0 to 1 (pixels are divided by 255 first)")
        return tuple(map(float, values))

    check.choice("layout", layout, ("HWC", "CHW"))
    if 0 in (deviations := per_channel("std", std)):
        raise check.bad("std", std, "above 0")
    return Normalize(per_channel("mean", mean), deviations, layout)


def random_erasing(
    p: float = 0.5,
    scale: Sequence[float] = (0.02, 0.33),
    ratio: Sequence[float] = (0.3, 3.3),
    value: PerChannel | Literal["random"] = 0,
) -> RandomErasing:
    """Overwrite a random box. It may come after `normalize`, where a value of 0 is the mean colour.

    Args:
        p: The chance that an image is changed.
        scale: The range of the box's share of the area.
        ratio: The range of the box's height / width.
        value: One number or one for each channel, or `"random"` for noise.
    """
    check = Arguments("random_erasing")
    is_noise = isinstance(value, str) and value == "random"
    if not is_noise and not numbers(value, 3, Real):
        raise check.bad("value", value, 'one number or three, or "random"')
    values = None if is_noise else tuple(map(float, numbers(value, 3, Real)))
    return RandomErasing(
        check.real("p", p), check.interval("scale", scale, 1), check.interval("ratio", ratio), values
    )
