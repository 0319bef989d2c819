"""What the image functions work on: an image or the frames of a clip, with its targets and the rest of its dict."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from feedline.vision.decoders import Pixels
from feedline.vision.frame import Frame, require_colours
from feedline.vision.picture import is_hugging_face_image, open_picture
from feedline.vision.targets import Matrix, Targets
from feedline_protocol.elements.deferred import Deferred

_WARPS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}


class Erasure(NamedTuple):
    rows: slice
    columns: slice
    values: NDArray[Any]  # They broadcast to the box's H x W x C.


class Scaling(NamedTuple):
    tables: NDArray[np.float32]  # the output for each channel and level
    channels_first: bool


class Sample:
    def __init__(self, given: Any, mode: str = "RGB", orient: bool = True) -> None:
        self._element = given if isinstance(given, Mapping) and not is_hugging_face_image(given) else None
        if self._element is not None and "image" not in self._element:
            raise TypeError(
                f"A dict must have the key 'image', and this one has {list(self._element)!r:.200}. "
                "If the image has another key, pass that as component= to the map."
            )
        self._given = image = given if self._element is None else given["image"]
        self.is_clip = isinstance(image, np.ndarray) and image.ndim == 4 and len(image) > 0
        self.frames = [
            Frame(open_picture(each, mode, orient)) for each in (image if self.is_clip else [image])
        ]
        self._targets = None if self._element is None else Targets(self._element, self.size, orient)
        self._holds_indices = mode == "P"
        #: Once this is set, the result is float32, and only erasures may follow.
        self.scaling: Scaling | None = None
        self.erasures: list[Erasure] = []

    @property
    def size(self) -> tuple[int, int]:
        return self.frames[0].size

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        if self._targets:
            self._targets.crop(top, left, height, width)
        for frame in self.frames:
            frame.crop(top, left, height, width)

    def resize(self, size: tuple[int, int], interpolation: str) -> None:
        if self._targets:
            self._targets.resize(self.size, size)
        for frame in self.frames:
            frame.resize(size, "nearest" if self._holds_indices else interpolation)

    def flip(self, axis: int) -> None:
        if self._targets:
            self._targets.flip(axis, self.size)
        for frame in self.frames:
            frame.flip(axis)

    def pad(
        self, widths: list[tuple[int, int]], mode: Any, fill: tuple[int, ...], mask_fill: int = 0
    ) -> None:
        """`widths` has the pixels to add before and after the rows, and then the columns."""

        def padded(image: NDArray[Any]) -> NDArray[Any]:
            (top, bottom), (left, right) = widths
            if mode != "constant":
                return np.pad(image, widths + [(0, 0)] * (image.ndim - 2), mode)
            shape = (top + image.shape[0] + bottom, left + image.shape[1] + right, *image.shape[2:])
            colour = fill if shape[2:] == (3,) and len(set(fill)) > 1 else fill[0]
            result = np.full(shape, colour, image.dtype)
            result[top : shape[0] - bottom, left : shape[1] - right] = image
            return result

        if any(map(any, widths)):
            for frame in self.frames:
                frame.replace(padded(frame.pixels()))
            if self._targets:
                self._targets.pad(widths, mode, mask_fill, self.size)

    def warp(self, matrix: Matrix, interpolation: str, fill: tuple[int, ...]) -> None:
        """Move each point by `matrix`, and keep the size."""
        to_source = np.asarray(cv2.invertAffineTransform(matrix), np.float64)
        to_source[:, 2] += to_source[:, :2].sum(axis=1) / 2 - 0.5  # OpenCV counts from a pixel's centre.
        flags, size = _WARPS[interpolation] | cv2.WARP_INVERSE_MAP, self.size
        self.recolour(
            lambda image: cv2.warpAffine(image, to_source, size[::-1], flags=flags, borderValue=fill)
        )
        if self._targets:
            self._targets.warp(matrix, to_source, size)

    def recolour(self, change: Callable[[Pixels], Any]) -> None:
        for frame in self.frames:
            frame.replace(change(require_colours(frame.pixels())))

    def look_up(self, table: Pixels | Callable[[Pixels], Pixels]) -> None:
        """Apply a table of levels, or the one that a function makes from each frame's pixels."""
        for frame in self.frames:
            frame.look_up(table(require_colours(frame.pixels())) if callable(table) else table)

    def result(self, deferred: bool = False) -> Any:
        """Return the image, or its dict. With `deferred`, a normalized image waits to be written into its batch."""
        image: Any
        if self.scaling:
            image = self._scaled(self.scaling)
            image = image if deferred else image.array()
        elif self.is_clip:
            image = np.stack([frame.pixels() for frame in self.frames])
        else:
            image = self.frames[0].pixels()
            is_callers = isinstance(self._given, np.ndarray) and np.may_share_memory(image, self._given)
            image = image.copy() if is_callers else np.ascontiguousarray(image)
        if self._element is None or self._targets is None:
            return image
        return {**self._element, "image": image, **self._targets.result()}

    def _scaled(self, scaling: Scaling) -> Deferred:
        images = [require_colours(frame.before_table()) for frame in self.frames]
        channels = 1 if images[0].ndim == 2 else 3
        if channels == 1 and (scaling.tables != scaling.tables[0]).any():
            raise ValueError("A grey image needs one mean and one std, and normalize was given three.")
        tables = scaling.tables[:channels]
        # Each frame's pending table is folded into the scaling, so that one lookup does both.
        folded = [tables if f.table is None else np.take_along_axis(tables, f.table, 1) for f in self.frames]
        shape = (channels, *self.size) if scaling.channels_first else (*self.size, channels)
        erasures, is_clip = self.erasures, self.is_clip

        def write(out: NDArray[Any]) -> None:
            for image, table, target in zip(images, folded, out if is_clip else [out], strict=True):
                if scaling.channels_first:
                    for plane, levels, into in zip(cv2.split(image), table, target, strict=True):
                        cv2.LUT(plane, levels, into)
                    target = target.transpose(1, 2, 0)
                else:
                    cv2.LUT(image, np.ascontiguousarray(table.T)[None], target)
                for rows, columns, values in erasures:
                    target[rows, columns] = values

        return Deferred((len(images), *shape) if is_clip else shape, np.dtype(np.float32), write)
