"""Opens an image as a picture: its size is known, and its pixels are decoded only as far as they are needed."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedline.vision import jpeg
from feedline.vision.pillow import Pixels, decode_with_pillow, to_rgb


class Decoded:
    """A picture that is already in memory. It has the methods of `Jpeg`, and never shrinks."""

    def __init__(self, rgb: Pixels) -> None:
        self._rgb = rgb
        self.height: int = rgb.shape[0]
        self.width: int = rgb.shape[1]

    def reduction(self, most: float) -> int:
        return 1

    def pixels(self, rows: slice, columns: slice, factor: int = 1) -> Pixels:
        return self._rgb[rows, columns]


Picture: TypeAlias = jpeg.Jpeg | Decoded
ImageLike: TypeAlias = bytes | bytearray | memoryview | NDArray[Any] | Image.Image


def open_picture(image: ImageLike) -> Picture:
    if isinstance(image, np.ndarray) and image.ndim == 1 and image.dtype == np.uint8:
        image = image.tobytes()
    if isinstance(image, bytes | bytearray | memoryview):
        data = bytes(image)
        return jpeg.Jpeg(data) if data.startswith(jpeg.START) else Decoded(decode_with_pillow(data))
    if isinstance(image, np.ndarray):
        return Decoded(_array_to_rgb(image))
    if isinstance(image, Image.Image):
        return Decoded(to_rgb(image))
    raise TypeError(
        f"An image must be encoded bytes, an array or a Pillow image, not {type(image).__name__}. "
        "If it is a path, read the file first; if it is one part of the element, pass component= to the map."
    )


def _array_to_rgb(array: NDArray[Any]) -> Pixels:
    if array.dtype != np.uint8:
        raise ValueError(
            f"An image array must be uint8, not {array.dtype}. Convert it first, and normalize last."
        )
    channels = array[..., None] if array.ndim == 2 else array
    if channels.ndim != 3 or not channels.size or channels.shape[2] > 4:
        raise ValueError(
            f"An image array must be H x W, or H x W x 1 to 4 channels, not {array.shape}. "
            "Put the channels last, and batch afterwards."
        )
    if channels.shape[2] == 3:
        return channels
    return channels[..., :3] if channels.shape[2] == 4 else np.repeat(channels[..., :1], 3, axis=2)
