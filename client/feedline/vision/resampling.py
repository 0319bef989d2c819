"""Cuts a box out of a picture and resizes it, with antialiasing.

The model is Pillow's bilinear filter: shrinking by r, it is a triangle with a variance of r * r / 6. Here
that variance is the sum of three cheaper steps: averaging whole blocks (in the JPEG decoder where possible),
a small blur, and linear interpolation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedline.vision.picture import Picture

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


def plan_resample(
    picture: Picture,
    rows: Span,
    columns: Span,
    size: tuple[int, int],
    flips: Sequence[bool],
    interpolation: str,
) -> Callable[[], NDArray[Any]]:
    """Return a function that makes a new array of `size` from the box `rows` by `columns`, with its axes flipped."""
    shrinking = min(rows.length / size[0], columns.length / size[1])
    if interpolation == "bilinear":
        return _bilinear(picture, rows, columns, size, flips, picture.reduction(shrinking))

    def make() -> NDArray[Any]:
        if interpolation == "nearest":
            y, x = nearest(rows, size[0]), nearest(columns, size[1])
            box = picture.pixels(slice(y[0], y[-1] + 1), slice(x[0], x[-1] + 1))
            image = box.take(y - y[0], 0).take(x - x[0], 1)
        else:
            image = _bicubic(picture, rows, columns, size, picture.reduction(shrinking / 2))
        return np.array(image[:: -1 if flips[0] else 1, :: -1 if flips[1] else 1], order="C")

    return make


def nearest(span: Span, count: int) -> NDArray[np.intp]:
    """Return the pixel under the centre of each of `count` parts. Pillow adds up its steps, which settles ties."""
    steps = np.full(count, span.length / count)
    steps[0] = span.start + steps[0] / 2
    return steps.cumsum().astype(np.intp)


def _bilinear(
    picture: Picture,
    rows: Span,
    columns: Span,
    size: tuple[int, int],
    flips: Sequence[bool],
    reduction: int,
) -> Callable[[], NDArray[Any]]:
    y = _plan_axis(rows, size[0], reduction, picture.height)
    x = _plan_axis(columns, size[1], reduction, picture.width)
    (down, top), (across, left) = (
        (-axis.step, axis.first + axis.step * (count - 1)) if flip else (axis.step, axis.first)
        for axis, count, flip in zip((y, x), size, flips, strict=True)
    )
    to_source, flags = np.array([[across, 0, left], [0, down, top]]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

    def resized(image: Any) -> Any:
        if y.block > 1 or x.block > 1:
            image = cv2.resize(image, None, fx=1 / x.block, fy=1 / y.block, interpolation=cv2.INTER_AREA)
        if len(y.blur) > 1 or len(x.blur) > 1:
            image = cv2.sepFilter2D(image, -1, x.blur, y.blur, borderType=cv2.BORDER_REPLICATE)
        return cv2.warpAffine(image, to_source, size[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)

    return lambda: _for_any_bands(resized, picture.pixels(y.read, x.read, reduction))


def _bicubic(
    picture: Picture, rows: Span, columns: Span, size: tuple[int, int], reduction: int
) -> NDArray[Any]:
    """Resize with Pillow, since OpenCV's cubic filter has another shape and does not antialias."""
    reads, edges = [], []
    for span, count, side in zip((rows, columns), size, (picture.height, picture.width), strict=True):
        start, stop = span.start / reduction, (span.start + span.length) / reduction
        available = -(-side // reduction)
        reach = 2 * math.ceil((stop - start) / count)
        reads.append(slice(max(0, math.floor(start) - reach), min(available, math.ceil(stop) + reach)))
        edges.append((start - reads[-1].start, min(stop, available) - reads[-1].start))
    box = edges[1][0], edges[0][0], edges[1][1], edges[0][1]

    def resized(image: Any) -> Any:
        return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC, box))

    return _for_any_bands(resized, picture.pixels(reads[0], reads[1], reduction))


def _for_any_bands(resized: Callable[[Any], Any], image: NDArray[Any]) -> NDArray[Any]:
    """Apply `resized`. OpenCV and Pillow both take RGB and grey, and any other image goes band by band, in floats."""
    if image.dtype == np.uint8 and image.shape[2:] in ((), (3,)):
        return resized(image)  # type: ignore[no-any-return]
    bands = np.stack(
        [resized(band.astype(np.float32)) for band in np.moveaxis(np.atleast_3d(image), 2, 0)], axis=2
    )
    if image.dtype.kind in "iu":
        bands = bands.round().clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
    return bands.astype(image.dtype).reshape(bands.shape[: image.ndim])


def _plan_axis(span: Span, count: int, reduction: int, side: int) -> _Axis:
    available = -(-side // reduction)
    start, length = span.start / reduction, span.length / reduction
    step = length / count
    reach = math.ceil(step)
    low, high = max(0, math.floor(start) - reach), min(available, math.ceil(start + length) + reach)
    block = max(1, int(step / 2))
    start, step = (start - low) / block, step / block
    # The blur supplies whatever variance the averaging and the interpolation do not.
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
