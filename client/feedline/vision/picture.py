"""Opens an image as a picture: its size is known, and its pixels are decoded only as far as they are needed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedline.vision import jpeg
from feedline.vision.decoders import UNCHANGED, Pixels, decode_file, in_mode


class Decoded:
    """A picture that is already in memory. It has the methods of `Jpeg`, and never shrinks."""

    def __init__(self, array: NDArray[Any], orientation: int = 1) -> None:
        self._array, self.orientation = array, orientation
        self.height: int = array.shape[0]
        self.width: int = array.shape[1]

    def reduction(self, most: float) -> int:
        return 1

    def pixels(self, rows: slice, columns: slice, factor: int = 1) -> NDArray[Any]:
        return self._array[rows, columns]


Picture: TypeAlias = jpeg.Jpeg | Decoded
ImageLike: TypeAlias = bytes | bytearray | memoryview | NDArray[Any] | Image.Image | Mapping[str, Any]


def is_hugging_face_image(value: Any) -> bool:
    """Whether a dict is an image as Hugging Face's datasets store it."""
    return isinstance(value, Mapping) and bool(value) and value.keys() <= {"bytes", "path"}


def open_picture(image: Any, mode: str = "RGB", orient: bool = True) -> Picture:
    if isinstance(image, np.ndarray) and image.ndim == 1 and image.dtype == np.uint8:
        image = image.tobytes()
    elif type(image) is not bytes and is_hugging_face_image(image) and any(image.values()):
        image = image.get("bytes") or Path(image["path"]).read_bytes()
    if isinstance(image, bytes | bytearray | memoryview):
        data = bytes(image)
        if not data.startswith(jpeg.START):
            return Decoded(*decode_file(data, mode, orient))
        picture = jpeg.Jpeg(data, orient)
        return picture if mode == "RGB" else Decoded(decode_file(data, mode)[0], picture.orientation)
    if isinstance(image, np.ndarray):
        if mode in (UNCHANGED, "P"):
            return Decoded(image)
        channels = _checked(image)
        if mode == "RGB":
            return Decoded(_as_rgb(channels))
        return Decoded(in_mode(Image.fromarray(squeeze_channel(channels)), mode))
    if isinstance(image, Image.Image):
        return Decoded(in_mode(image, mode))
    raise TypeError(
        f"An image must be encoded bytes, an array or a Pillow image, not {type(image).__name__}. "
        "If it is a path, read the file first; if it is one part of the element, pass component= to the map."
    )


def squeeze_channel(channels: NDArray[Any]) -> NDArray[Any]:
    """Drop the axis of a single channel, as Pillow and OpenCV do."""
    return channels[..., 0] if channels.shape[2:] == (1,) else channels


def _checked(array: NDArray[Any]) -> Pixels:
    if array.dtype != np.uint8:
        raise ValueError(
            f"An image array must be uint8, not {array.dtype}. Convert it first, and normalize last. To crop or "
            f"resize it as it is, put decode(mode={UNCHANGED!r}) first in a compose."
        )
    channels = array[..., None] if array.ndim == 2 else array
    if channels.ndim != 3 or not channels.size or channels.shape[2] > 4:
        raise ValueError(
            f"An image array must be H x W, or H x W x 1 to 4 channels, not {array.shape}. "
            "Put the channels last, and batch afterwards."
        )
    return channels


def _as_rgb(channels: Pixels) -> Pixels:
    if channels.shape[2] == 3:
        return channels
    return channels[..., :3] if channels.shape[2] == 4 else np.repeat(channels[..., :1], 3, axis=2)
