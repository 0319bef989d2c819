"""Cuts a box out of a picture and resizes it, with antialiasing.

The model is Pillow's bilinear filter: shrinking by r, it is a triangle with a variance of r * r / 6. Here
that variance is the sum of three cheaper steps: averaging whole blocks (in the JPEG decoder where possible),
a small blur, and linear interpolation.
"""

import math
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from feedline.vision.picture import Picture
from feedline.vision.pillow import Pixels

_NO_BLUR = np.ones(1, np.float32)


class Span(NamedTuple):
    """One side of a box, in pixels of the full image. It need not fall on pixel edges."""

    start: float
    length: float


class _Axis(NamedTuple):
    """How to resample along one axis."""

    read: slice  # the pixels that matter
    block: int  # how many of them to average first
    blur: NDArray[np.float32]
    first: float  # the coordinate of the first output pixel, after averaging
    step: float


def resample(
    picture: Picture, rows: Span, columns: Span, size: tuple[int, int], flip: bool = False
) -> Pixels:
    """Return a new array of `size` (height, width) that shows the box `rows` by `columns`."""
    height, width = size
    reduction = picture.reduction(min(rows.length / height, columns.length / width))
    y = _plan_axis(rows, height, reduction, picture.height)
    x = _plan_axis(columns, width, reduction, picture.width)

    image: cv2.typing.MatLike = picture.pixels(y.read, x.read, reduction)
    if y.block > 1 or x.block > 1:
        image = cv2.resize(image, None, fx=1 / x.block, fy=1 / y.block, interpolation=cv2.INTER_AREA)
    if len(y.blur) > 1 or len(x.blur) > 1:
        image = cv2.sepFilter2D(image, -1, x.blur, y.blur, borderType=cv2.BORDER_REPLICATE)
    step, first = (-x.step, x.first + x.step * (width - 1)) if flip else (x.step, x.first)
    to_source = np.array([[step, 0, first], [0, y.step, y.first]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    image = cv2.warpAffine(image, to_source, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return cast(Pixels, image)


def _plan_axis(span: Span, count: int, reduction: int, side: int) -> _Axis:
    available = -(-side // reduction)
    start, length = span.start / reduction, span.length / reduction
    step = length / count
    reach = math.ceil(step)
    low, high = max(0, math.floor(start) - reach), min(available, math.ceil(start + length) + reach)
    block = max(1, int(step / 2))
    start, step = (start - low) / block, step / block
    averaged = (1 - (reduction * block) ** -2) / 12
    interpolated = 1 / 6
    blur = _blur_kernel(step * step / 6 - averaged - interpolated)
    return _Axis(slice(low, high), block, blur, start + step / 2 - 0.5, step)


def _blur_kernel(variance: float) -> NDArray[np.float32]:
    if variance < 0.02:
        return _NO_BLUR
    if variance <= 0.5:
        return np.array([variance / 2, 1 - variance, variance / 2], np.float32)
    half = _blur_kernel(variance / 2)
    return np.convolve(half, half).astype(np.float32)
