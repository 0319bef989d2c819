"""Decodes with Pillow whatever is not an ordinary JPEG, and holds the size limit and errors of all decoders."""

import io
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

Pixels: TypeAlias = NDArray[np.uint8]

MAX_PIXELS = 150_000_000
"""The largest image that is decoded. A small file can claim any size, so its header is checked first."""

# Pillow knows many more formats, some of which run outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def decode_with_pillow(data: bytes) -> Pixels:
    if data.startswith(PNG_SIGNATURE):
        data = _without_png_metadata(data)
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        with Image.open(io.BytesIO(data), formats=formats) as image:
            check_size(image.height, image.width)
            return to_rgb(image)
    except Image.DecompressionBombError as error:
        raise _too_large(str(error).rstrip(".")) from error
    except UnidentifiedImageError:
        raise ValueError(
            f"These {len(data):,} bytes, which start {data[:16]!r}, are not a readable image "
            f"({', '.join(formats)}). Replace or remove the file."
        ) from None
    except (OSError, SyntaxError, EOFError) as error:
        raise damaged(error) from error


def to_rgb(image: Image.Image) -> Pixels:
    if image.mode == "F":
        raise ValueError(
            "The image holds floats, whose range is unknown. Decode it with a function of your own."
        )
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16 bits at 255, which turns nearly everything white.
        grey = (np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)
        return np.repeat(grey[..., None], 3, axis=2)
    if image.mode == "P":
        image = image.convert("RGBA")  # Converting straight to RGB warns if the palette has transparency.
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _without_png_metadata(data: bytes) -> bytes:
    """Drop the optional chunks: RGB needs none, and Pillow refuses a file if one is broken."""
    at = len(PNG_SIGNATURE)
    kept = [data[:at]]
    while at + 8 <= len(data):
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if data[at + 4 : at + 5].isupper():
            kept.append(data[at:end])
        at = end
    return b"".join(kept)


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(f"{width} x {height} pixels")


def _too_large(seen: str) -> ValueError:
    return ValueError(
        f"The image is too large ({seen}): the limit is {MAX_PIXELS:,} pixels. "
        "Shrink the file, or decode it with a function of your own."
    )


def damaged(seen: object) -> ValueError:
    return ValueError(f"The image is cut short or damaged ({seen}). Replace or remove the file.")
