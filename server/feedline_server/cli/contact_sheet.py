"""`feedline peek --save`: the images in some elements, drawn in a grid with their labels."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline_protocol.elements import structure
from feedline_protocol.errors import FeedlineError
from feedline_server.cli.elements import summary, tensor_to_array

try:
    from PIL import Image, ImageDraw, ImageOps
except ImportError:
    raise FeedlineError('--save needs Pillow. In a clone of Feedline, run: pip install ".[vision]"') from None

MAX_IMAGES = 256
_TILE, _CAPTION, _GAP = 192, 16, 4
_CHANNELS = (1, 3, 4)


def save_sheet(elements: Sequence[object], class_names: Sequence[str] | None, path: str) -> int:
    """Draw the first `MAX_IMAGES` images, and return how many there were."""
    found = itertools.chain.from_iterable(_captioned(element, class_names or ()) for element in elements)
    tiles = list(itertools.islice(found, MAX_IMAGES))
    if not tiles:
        seen = f"the first element is {summary(elements[0])}" if elements else "the pipeline is empty"
        raise FeedlineError(f"--save found no images: {seen}. It draws encoded images and arrays of pixels.")
    columns = math.ceil(math.sqrt(len(tiles)))
    width, height = _TILE + _GAP, _TILE + _CAPTION + _GAP
    rows = math.ceil(len(tiles) / columns)
    sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "white")
    for index, (image, caption) in enumerate(tiles):
        cell = Image.new("RGB", (_TILE, _TILE + _CAPTION), "white")  # The cell crops a long caption.
        cell.paste(ImageOps.pad(image, (_TILE, _TILE), color="white"))
        ImageDraw.Draw(cell).text((0, _TILE + 2), ascii(caption)[1:-1], fill="black")
        sheet.paste(cell, (index % columns * width + _GAP, index // columns * height + _GAP))
    try:
        sheet.save(path)
    except (OSError, ValueError) as error:
        raise FeedlineError(
            f"cannot save {path}: {error}. Name a .png file in a folder that exists."
        ) from None
    return len(tiles)


def _captioned(element: object, class_names: Sequence[str]) -> Iterator[tuple[Image.Image, str]]:
    leaves = list(map(tensor_to_array, structure.leaves(element)))
    labels = [np.ravel(leaf) for leaf in leaves if _is_label(leaf)]
    # Labels tell a batch of grey images from one colour image: both have three dimensions.
    batch_size = next((len(leaf) for leaf in leaves if _is_label(leaf) and np.ndim(leaf)), None)
    for leaf in leaves:
        images = list(itertools.islice(_images(leaf, batch_size), MAX_IMAGES))
        own = next((each for each in labels if min(len(each), MAX_IMAGES) == len(images)), None)
        for index, image in enumerate(images):
            yield image, "" if own is None else _caption(int(own[index]), class_names)


def _caption(label: int, class_names: Sequence[str]) -> str:
    return class_names[label] if 0 <= label < len(class_names) else str(label)


def _is_label(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.ndim <= 1 and leaf.dtype.kind in "iu"
    return isinstance(leaf, int | np.integer)


def _images(leaf: object, batch_size: int | None) -> Iterator[Image.Image]:
    if isinstance(leaf, Image.Image):
        yield leaf.convert("RGB")
    elif isinstance(leaf, bytes):
        with suppress(OSError, ValueError, Image.DecompressionBombError):  # The bytes are no image.
            yield ImageOps.contain(Image.open(io.BytesIO(leaf)).convert("RGB"), (_TILE, _TILE))
    elif isinstance(leaf, np.ndarray) and leaf.ndim and leaf.size:
        grey_batch = leaf.ndim == 3 and len(leaf) == batch_size
        pixels = None if grey_batch else _channels_last(leaf)
        if pixels is not None:
            yield Image.fromarray(_to_bytes(pixels)).convert("RGB")
        elif leaf.ndim > 2 or leaf.dtype == object:
            for item in leaf:
                yield from _images(item, None)


def _channels_last(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any] | None:
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3):
        return None
    if array.ndim == 3 and array.shape[2] not in _CHANNELS:
        if array.shape[0] not in _CHANNELS:
            return None
        array = array.transpose(1, 2, 0)
    return array[..., 0] if array.shape[2:] == (1,) else array


def _to_bytes(pixels: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Stretch other types over the visible range: a normalised image has no fixed one."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
    return np.asarray((values - values.min()) * (255 / (np.ptp(values) or 1)), np.uint8)
