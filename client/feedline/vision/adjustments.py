"""Changes of colour and sharpness by a given amount, with the arithmetic that torchvision has for Pillow's images."""

from typing import Any

import cv2
import numpy as np

from feedline.vision.decoders import Pixels
from feedline.vision.frame import LEVELS
from feedline.vision.sample import Sample

_GREY_WEIGHTS = (0.299, 0.587, 0.114)
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_ROUND_DOWN = -0.499  # OpenCV rounds to the nearest level, and Pillow down.


def _levels(values: Any) -> Pixels:
    return np.asarray(values.clip(0, 255), np.uint8)


def _blend(image: Pixels, other: Any, factor: float) -> Any:
    return cv2.addWeighted(image, factor, other, 1 - factor, _ROUND_DOWN)


def grey(image: Pixels, channels: int = 3) -> Any:
    single = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return single if channels == 1 else cv2.cvtColor(single, cv2.COLOR_GRAY2RGB)


def brightness(sample: Sample, factor: float) -> None:
    sample.look_up(_levels(LEVELS * np.float32(factor)))


def contrast(sample: Sample, factor: float) -> None:
    def table(image: Pixels) -> Pixels:
        means = cv2.mean(image)
        mean = np.float32(int(0.5 + (means[0] if image.ndim == 2 else np.dot(means[:3], _GREY_WEIGHTS))))
        return _levels(mean + np.float32(factor) * (LEVELS - mean))

    sample.look_up(table)


def saturation(sample: Sample, factor: float) -> None:
    sample.recolour(lambda image: image if image.ndim == 2 else _blend(image, grey(image), factor))


def hue(sample: Sample, turn: float) -> None:
    def turned(image: Pixels) -> Any:
        hues, *others = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL))
        return cv2.cvtColor(
            cv2.merge([hues + np.uint8(int(turn * 255) % 256), *others]), cv2.COLOR_HSV2RGB_FULL
        )

    sample.recolour(lambda image: image if image.ndim == 2 else turned(image))


def sharpness(sample: Sample, factor: float) -> None:
    def sharpened(image: Pixels) -> Any:
        result = _blend(image, cv2.filter2D(image, -1, _SMOOTHING), factor)
        result[0], result[-1], result[:, 0], result[:, -1] = image[0], image[-1], image[:, 0], image[:, -1]
        return result

    sample.recolour(sharpened)


def posterize(sample: Sample, bits: int) -> None:
    sample.look_up((LEVELS >> (8 - bits) << (8 - bits)).astype(np.uint8))


def solarize(sample: Sample, threshold: float) -> None:
    sample.look_up(np.where(threshold > LEVELS, LEVELS, ~LEVELS))


def autocontrast(sample: Sample) -> None:
    def stretched(low: float, high: float) -> Pixels:
        gain = 255 / max(1, high - low)
        return _levels(LEVELS * gain - low * gain) if high > low else LEVELS

    sample.look_up(
        lambda image: np.stack([stretched(*cv2.minMaxLoc(plane)[:2]) for plane in cv2.split(image)])
    )


def equalize(sample: Sample) -> None:
    def flattened(plane: Any) -> Pixels:
        counts = cv2.calcHist([plane], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        step = (plane.size - counts[np.flatnonzero(counts)[-1]]) // 255
        return _levels((counts.cumsum() - counts + step // 2) // step) if step else LEVELS

    sample.look_up(lambda image: np.stack(list(map(flattened, cv2.split(image)))))
