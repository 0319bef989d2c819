"""Decodes whatever is not an ordinary JPEG in RGB, and holds the size limit and errors of all decoders.

Pillow decodes most files. It cuts deep colour to 8 bits and knows few kinds of TIFF, so OpenCV and tifffile do those.
"""

import io
import re
from typing import Any, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from feedline.vision.exif import ORIENTATIONS, orientation_in

Pixels: TypeAlias = NDArray[np.uint8]

MAX_PIXELS = 150_000_000
"""The largest image that is decoded. A small file can claim any size, so its header is checked first."""

UNCHANGED = "unchanged"
MODES = ("RGB", "RGBA", "L", "LA", "P", UNCHANGED)

# Pillow knows many more formats, some of which run outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_OTHER_FORMATS = {
    "HEIC": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "AVIF": rb"....ftypavi[fs]",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "Photoshop": rb"8BPS",
    "DICOM": rb".{128}DICM",
    "icon": rb"\0\0\x01\0[^\0]\0",
    "QOI": rb"qoif",
    "SVG": rb"\s*(<\?xml.{0,200})?<svg",
}
_ORIENTATION_TAG, _BITS_TAG, _FORMAT_TAG = 274, 258, 339
_INVERSES = {6: 8, 8: 6}  # Every other orientation is its own inverse.
_DIM = 1 << 12  # 16-bit values below this would come out nearly black.
_USE_UNCHANGED = f"Decode it with mode={UNCHANGED!r}, and scale it yourself."


def decode_file(data: bytes, mode: str = "RGB", orient: bool = True) -> tuple[NDArray[Any], int]:
    """Return a file's pixels, and the orientation that is still to be applied to them."""
    exif = None
    if data.startswith(PNG_SIGNATURE):
        data, exif = _without_png_metadata(data, mode)
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        with Image.open(io.BytesIO(data), formats=formats) as image:
            check_size(image.height, image.width)
            if image.format == "TIFF":
                return _decode_tiff(image, data, mode, orient)
            is_16_bit_png = image.format == "PNG" and data[24:25] == b"\x10"  # This byte is the bit depth.
            is_deep_colour = is_16_bit_png and not image.mode.startswith("I")
            pixels = _with_opencv(data) if is_deep_colour and mode == UNCHANGED else in_mode(image, mode)
            exif = exif or image.info.get("exif")
            return pixels, orientation_in(exif) if orient and isinstance(exif, bytes) else 1
    except Image.DecompressionBombError as error:
        raise _too_large(str(error).rstrip(".")) from error
    except UnidentifiedImageError:
        if data.startswith(_TIFF):
            return _with_tifffile(data, mode, orient)
        raise _unknown(data, formats) from None
    except (OSError, SyntaxError, EOFError) as error:
        raise damaged(error) from error


def _unknown(data: bytes, formats: list[str]) -> ValueError:
    for name, magic in _OTHER_FORMATS.items():
        if name not in formats and re.match(magic, data, re.DOTALL):
            return ValueError(
                f"The image is in the {name} format, which fl.vision does not decode. Convert the file, or decode "
                "it with a function of your own."
            )
    return ValueError(
        f"These {len(data):,} bytes, which start {data[:16]!r}, are not a readable image "
        f"({', '.join(formats)}). Replace or remove the file."
    )


def _decode_tiff(image: Any, data: bytes, mode: str, orient: bool) -> tuple[NDArray[Any], int]:
    bits, formats = (np.ravel(image.tag_v2.get(tag, 1)) for tag in (_BITS_TAG, _FORMAT_TAG))
    bands = len(image.getbands())
    # Pillow would misread signed numbers and floats, or lose depth or bands.
    is_unsigned = (formats == 1).all()
    loses_depth = bits.max() > (16 if bands == 1 else 8)
    loses_bands = len(bits) > bands and mode == UNCHANGED
    if not is_unsigned or loses_depth or loses_bands:
        return _with_tifffile(data, mode, orient)
    orientation = _orientation_after_turning(image.tag_v2.get(_ORIENTATION_TAG), orient)
    return in_mode(image, mode, is_tiff=True), orientation


def _orientation_after_turning(stored: Any, orient: bool) -> int:
    """Return the orientation that is left to apply. Pillow and OpenCV turn a TIFF upright, even if that is unwanted."""
    return 1 if orient or stored not in ORIENTATIONS else _INVERSES.get(stored, stored)


def _with_tifffile(data: bytes, mode: str, orient: bool) -> tuple[NDArray[Any], int]:
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            page: Any = file.pages[0]
            # Each four bands count as one pixel towards the limit.
            height, width = page.imagelength, page.imagewidth * max(1, page.samplesperpixel // 4)
            tag = page.tags.get(_ORIENTATION_TAG)
            stored = int(tag.value) if tag and tag.value in ORIENTATIONS else 1
            has_codecs = (
                page.compression in tifffile.TIFF.DECOMPRESSORS
                and page.predictor in tifffile.TIFF.UNPREDICTORS
            )
            pixels = page.asarray() if has_codecs and height * width <= MAX_PIXELS else None
    except Exception as error:  # Each of its codecs has errors of its own.
        raise damaged(error) from error
    check_size(height, width)
    orientation = stored if orient else 1
    if pixels is None:
        if page.samplesperpixel not in (1, 3, 4):
            raise ValueError(
                f"The TIFF has {page.samplesperpixel} bands, and its compression needs the imagecodecs package. "
                "Run: pip install imagecodecs"
            )
        pixels, orientation = _with_opencv(data), _orientation_after_turning(stored, orient)
    elif page.axes.startswith("S"):  # The file stores one band after another.
        pixels = np.moveaxis(pixels, 0, -1)
    if mode == UNCHANGED or (mode == "P" and pixels.ndim == 2):
        return np.ascontiguousarray(pixels), orientation
    if pixels.ndim != 2 and (pixels.ndim != 3 or pixels.shape[2] > 4):
        raise ValueError(
            f"The image has {pixels.shape[-1]} bands, and nothing says which are colours. {_USE_UNCHANGED}"
        )
    return in_mode(Image.fromarray(_in_8_bits(pixels, is_tiff=True)), mode), orientation


def _with_opencv(data: bytes) -> NDArray[Any]:
    if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
        raise damaged("OpenCV cannot decode it")
    return pixels if pixels.ndim == 2 else np.ascontiguousarray(pixels[..., [2, 1, 0, 3][: pixels.shape[2]]])


def in_mode(image: Image.Image, mode: str, is_tiff: bool = False) -> NDArray[Any]:
    if mode == "P" and len(image.getbands()) > 1:
        raise ValueError(
            f"The image holds {image.mode} colours, and no palette indices. Decode it with mode='RGB'."
        )
    if mode in ("P", UNCHANGED):
        pixels = np.array(image)
        return pixels.astype(np.uint8 if pixels.dtype == bool else pixels.dtype.newbyteorder("="), copy=False)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_in_8_bits(np.asarray(image), is_tiff))
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA")  # Converting straight to RGB warns if the palette has transparency.
    return np.array(image if image.mode == mode else image.convert(mode))


def _in_8_bits(pixels: NDArray[Any], is_tiff: bool) -> Pixels:
    """Scale integers to `uint8`. Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    if pixels.dtype.kind not in "biu":
        raise ValueError(f"The image holds floats, whose range is unknown. {_USE_UNCHANGED}")
    least, most = int(pixels.min()), int(pixels.max())
    if least >= 0 and most < 256:
        return pixels.astype(np.uint8)
    # Instruments write 10 or 12 bits into a TIFF's 16, and counts into its 32.
    is_measurement = is_tiff and (most < _DIM or pixels.dtype.kind == "i" or pixels.itemsize > 2)
    if least < 0 or most > 0xFFFF or is_measurement:
        raise ValueError(
            f"The image holds {pixels.dtype.name} values from {least:,} to {most:,}, and nothing says which is white. "
            + _USE_UNCHANGED
        )
    return np.asarray(pixels >> 8, np.uint8)


def _without_png_metadata(data: bytes, mode: str) -> tuple[bytes, bytes | None]:
    """Drop the optional chunks, since Pillow refuses a file if one is broken. Also return the EXIF among them."""
    at, exif = len(PNG_SIGNATURE), None
    kept = [data[:at]]
    while at + 8 <= len(data):
        end, name = at + 12 + int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        if name[:1].isupper() or (name == b"tRNS" and mode.endswith("A")):
            kept.append(data[at:end])
        if name == b"eXIf":
            exif = data[at + 8 : end - 4]
        at = end
    return b"".join(kept), exif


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
