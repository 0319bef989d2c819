"""The mask, boxes and keypoints that move with an image. Coordinates count from its top left corner."""

from collections.abc import Callable, Mapping
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from feedline.vision.frame import Frame
from feedline.vision.picture import open_picture
from feedline.vision.resampling import Span, nearest

Matrix = NDArray[np.float64]  # 2 x 3, from (x, y, 1) before a step to (x, y) after it


class Targets:
    def __init__(self, element: Mapping[str, Any], size: tuple[int, int], orient: bool) -> None:
        self._mask: Any = element.get("mask")
        self._boxes = element.get("boxes")
        self._keypoints = element.get("keypoints")
        self._rows_axis = 0  # This is 1 if there is a mask for each object or frame.
        if self._mask is not None:
            self._take_mask(size, orient)
        if self._boxes is not None:
            self._boxes = _coordinates(self._boxes, "boxes", (4,), "x0, y0, x1, y1")
        if self._keypoints is not None:
            self._keypoints = _coordinates(
                self._keypoints, "keypoints", (2, 3), "x, y and perhaps a visibility"
            )

    def _take_mask(self, size: tuple[int, int], orient: bool) -> None:
        if not isinstance(self._mask, np.ndarray) or self._mask.ndim == 1:
            self._mask = Frame(open_picture(self._mask, "unchanged", orient)).pixels()
        shape = self._mask.shape
        if size not in (shape[:2], shape[1:3]):
            raise ValueError(
                f"The mask has the shape {shape}, and the image's (height, width) is {size}. It must be H x W, "
                "H x W x C or N x H x W. If it was drawn on the image's stored pixels, pass orient=False."
            )
        self._rows_axis = int(shape[1:3] == size)

    def result(self) -> dict[str, Any]:
        mask = None if self._mask is None else np.array(self._mask, order="C")
        found = {"mask": mask, "boxes": self._boxes, "keypoints": self._keypoints}
        return {key: value for key, value in found.items() if value is not None}

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self._change_mask(lambda mask: mask[top : top + height, left : left + width])
        self._move(np.array([[1.0, 0, -left], [0, 1, -top]]), (height, width))

    def resize(self, before: tuple[int, int], after: tuple[int, int]) -> None:
        rows, columns = (nearest(Span(0, old), new) for old, new in zip(before, after, strict=True))
        self._change_mask(lambda mask: mask.take(rows, 0).take(columns, 1))
        self._move(np.array([[after[1] / before[1], 0, 0], [0, after[0] / before[0], 0]]), after)

    def flip(self, axis: int, size: tuple[int, int]) -> None:
        self._change_mask(lambda mask: np.flip(mask, axis))
        height, width = size
        matrix = [[-1.0, 0, width], [0, 1, 0]] if axis else [[1.0, 0, 0], [0, -1, height]]
        self._move(np.array(matrix), size)

    def pad(self, widths: list[tuple[int, int]], mode: Any, fill: int, size: tuple[int, int]) -> None:
        options: Any = {"constant_values": fill} if mode == "constant" else {}
        self._change_mask(lambda mask: np.pad(mask, widths + [(0, 0)] * (mask.ndim - 2), mode, **options))
        self._move(np.array([[1.0, 0, widths[1][0]], [0, 1, widths[0][0]]]), size)

    def warp(self, matrix: Matrix, to_source: Matrix, size: tuple[int, int]) -> None:
        """`to_source` is the inverse of `matrix`, for OpenCV. The mask is 0 where nothing was."""

        def warped(mask: NDArray[Any]) -> NDArray[Any]:
            places = np.arange(1, size[0] * size[1] + 1, dtype=np.int32).reshape(size)
            sources = cv2.warpAffine(
                places, to_source, size[::-1], flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
            )
            flat = mask.reshape(-1, *mask.shape[2:])
            return np.concatenate([np.zeros_like(flat[:1]), flat])[sources.astype(np.intp)]

        self._change_mask(warped)
        self._move(matrix, size)

    def _change_mask(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        if self._mask is not None:
            axes = (self._rows_axis, self._rows_axis + 1)
            self._mask = np.moveaxis(change(np.moveaxis(self._mask, axes, (0, 1))), (0, 1), axes)

    def _move(self, matrix: Matrix, size: tuple[int, int]) -> None:
        if (boxes := self._boxes) is not None:
            corners = boxes[..., [[0, 1], [2, 1], [0, 3], [2, 3]]] @ matrix[:, :2].T + matrix[:, 2]
            moved = np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1)
            # A box that has been cut away must not gain an area by being turned.
            gone = (boxes[..., :2] == boxes[..., 2:]).any(axis=-1) & bool(matrix[0, 1] or matrix[1, 0])
            moved[gone, 2:] = moved[gone, :2]
            boxes[...] = moved.clip(0, size[::-1] * 2)
        if (points := self._keypoints) is not None:
            points[..., :2] = moved = points[..., :2] @ matrix[:, :2].T + matrix[:, 2]
            # A keypoint that has left the image becomes invisible.
            points[((moved < 0) | (moved > size[::-1])).any(axis=-1), 2:] = 0


def _coordinates(given: Any, name: str, widths: tuple[int, ...], meaning: str) -> NDArray[np.float32]:
    array = np.array(given, np.float32)
    if not array.size and array.shape[-1:] not in [(width,) for width in widths]:
        return array.reshape(0, widths[0])
    if not array.ndim or array.shape[-1] not in widths:
        raise ValueError(
            f"The last axis of {name!r} must hold {meaning}, in pixels, but its shape is {array.shape}."
        )
    return array
