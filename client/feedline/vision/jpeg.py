"""Decodes only the needed box of a JPEG, at 1/2, 1/4 or 1/8 of its size where that serves.

The compressed data has no index, so it is still read from the top to the box's last row. TurboJPEG crops an
intact, ordinary file. Any other goes to simplejpeg, which decodes whole rows and says what is wrong, and
then to Pillow.
"""

import ctypes
import os
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from importlib.machinery import PathFinder
from importlib.util import find_spec

import numpy as np
import simplejpeg
from PIL import Image

from feedline.vision.decoders import Pixels, check_size, damaged, decode_file
from feedline.vision.exif import orientation_in

_DECOMPRESS = 1  # TJINIT_DECOMPRESS
_STOP_ON_WARNING = 0  # TJPARAM_STOPONWARNING
_RGB = 0  # TJPF_RGB


class _Region(ctypes.Structure):
    _fields_ = (("x", c_int), ("y", c_int), ("w", c_int), ("h", c_int))


class _Scale(ctypes.Structure):
    _fields_ = (("num", c_int), ("denom", c_int))


_SIGNATURES = {
    "tj3Init": (c_void_p, [c_int]),
    "tj3Set": (c_int, [c_void_p, c_int, c_int]),
    "tj3DecompressHeader": (c_int, [c_void_p, c_char_p, c_size_t]),
    "tj3SetScalingFactor": (c_int, [c_void_p, _Scale]),
    "tj3SetCroppingRegion": (c_int, [c_void_p, _Region]),
    "tj3Decompress8": (c_int, [c_void_p, c_char_p, c_size_t, c_void_p, c_int, c_int]),
    "tj3Destroy": (None, [c_void_p]),
}


# No binding that installs with pip alone decodes a crop: simplejpeg, turbojpeg and pylibjxl decode whole rows,
# and PyTurboJPEG needs a system library. So this calls the TurboJPEG inside pylibjxl's extension, which reports
# errors by return value and is safe through ctypes. Without it, simplejpeg gives the same pixels more slowly.
def _load() -> ctypes.CDLL | None:
    package = find_spec("pylibjxl")
    module = package and PathFinder.find_spec("_pylibjxl", package.submodule_search_locations)
    if not module:
        return None
    try:
        # Without DEEPBIND, its calls to libjpeg could reach another copy that the process has loaded.
        library = ctypes.CDLL(module.origin, os.RTLD_DEEPBIND)
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError):
        return None
    return library


_library = _load()


def decode_box(file: bytes, rows: slice, columns: slice, factor: int) -> Pixels | None:
    """Return a box of the image at 1/`factor` of its size, or None if anything is amiss, even a warning.

    The box is not empty, and its left edge is that of a column of blocks.
    """
    # A decoder keeps its tables, so one that was used before could apply them to a file that lacks its own.
    if _library is None or not (decoder := _library.tj3Init(_DECOMPRESS)):
        return None
    try:
        height, width = rows.stop - rows.start, columns.stop - columns.start
        out = np.empty((height, width, 3), np.uint8)
        failed = (
            not out.size  # To TurboJPEG, a side of 0 means all that is left.
            or _library.tj3Set(decoder, _STOP_ON_WARNING, 1)
            or _library.tj3DecompressHeader(decoder, file, len(file))
            or _library.tj3SetScalingFactor(decoder, _Scale(1, factor))
            or _library.tj3SetCroppingRegion(decoder, _Region(columns.start, rows.start, width, height))
            or _library.tj3Decompress8(decoder, file, len(file), out.ctypes.data, 3 * width, _RGB)
        )
    finally:
        _library.tj3Destroy(decoder)
    return None if failed else out


START, END = b"\xff\xd8", b"\xff\xd9"
_SCAN = 0xDA
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL = (0xC0, 0xC1)
_WITHOUT_LENGTH = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xDA)})
_JFIF, _ADOBE = 0xE0, 0xEE  # These two markers name the colour space.
_EXIF = 0xE1
_METADATA = frozenset({*range(0xE0, 0xF0), 0xFE}) - {_JFIF, _ADOBE}
_COLOUR_MARGIN = 2  # the columns on each side from which colour is interpolated
_NARROWEST = 4  # libjpeg does not interpolate colour in a narrower box.


class Jpeg:
    """A JPEG file whose header has been read."""

    def __init__(self, data: bytes, orient: bool = True) -> None:
        self._data = data
        self._segments, scan, orientation = _read_header(data)
        self.orientation = orientation if orient else 1
        self._scans = memoryview(data)[scan:]
        frames = [n for n, segment in enumerate(self._segments) if segment[1] in _FRAMES]
        if not frames or len(frame := self._segments[frames[0]]) < 10:
            raise damaged("its JPEG header gives no size")
        self._frame = frames[0]
        self.height, self.width = int.from_bytes(frame[5:7]), int.from_bytes(frame[7:9])
        if not self.height or not self.width:
            raise damaged(f"its JPEG header says {self.width} x {self.height} pixels")
        check_size(self.height, self.width)
        # The decoder may stop before the cut, and a bad file must fail whatever is cropped from it.
        if data.rfind(END, scan) < 0:
            raise damaged(f"its {len(data):,} bytes of JPEG have no end marker")

    def reduction(self, most: float) -> int:
        """Return the largest factor, up to `most`, by which the picture can shrink as it is decoded."""
        # Other scales are slow. simplejpeg is asked for a scale by size, which is ambiguous in a narrow image.
        if most < 2 or self.width < 64:
            return 1
        if most < 4:
            return 2
        return 4 if most < 8 else 8

    def pixels(self, rows: slice, columns: slice, factor: int = 1) -> Pixels:
        """Shrink by a `factor` from `reduction`, rounding the size up, and return a box of that in RGB."""
        # Colour is interpolated from the columns on both sides, so the box's own edges are not exact.
        block = self._block_width() // factor
        left = max(0, columns.start - _COLOUR_MARGIN) // block * block
        right = min(-(-self.width // factor), max(columns.stop, left + _NARROWEST) + _COLOUR_MARGIN)
        box = decode_box(self._data, rows, slice(left, right), factor)
        if box is None:
            return self._top(rows.stop * factor, factor)[rows, columns]
        return box[:, columns.start - left : columns.stop - left]

    def _block_width(self) -> int:
        """Return the width of the groups of pixels that are coded together."""
        # Each channel has three bytes in the frame header. The high half of the second is its horizontal sampling.
        samplings = self._segments[self._frame][11::3]
        return 8 * max(1, max(samplings, default=0) >> 4)

    def _top(self, rows: int, factor: int) -> Pixels:
        """Return at least the first `rows` rows. A header that claims no more makes the decoder stop."""
        if self._segments[self._frame][1] in _SEQUENTIAL:
            rows = min(self.height, rows + 4 * factor)  # Colour is interpolated from the rows below.
        else:
            rows = self.height  # Stopping early in one scan would hide damage in the next.
        out = np.empty((-(-rows // factor), -(-self.width // factor), 3), np.uint8)
        channels = self._segments[self._frame][9]
        if channels != 4 and _decode_into(out, self._file(rows)):
            return out
        out = decode_file(self._file(self.height))[0]  # The file is CMYK, or has unusual subsampling.
        return out if factor == 1 else np.array(Image.fromarray(out).reduce(factor))

    def _file(self, rows: int) -> bytes:
        """Return the file without its metadata, claiming to have `rows` rows."""
        segments = self._segments.copy()
        frame = segments[self._frame]
        segments[self._frame] = frame[:5] + rows.to_bytes(2) + frame[7:]
        return b"".join([START, *segments, self._scans])


def _read_header(data: bytes) -> tuple[list[bytes], int, int]:
    """Return the segments that decoding needs, where the first scan starts, and the EXIF orientation."""
    segments: list[bytes] = []
    at, orientation = len(START), 0
    while 0 <= (at := data.find(b"\xff", at)) < len(data) - 4:
        marker = data[at + 1]
        if marker == _SCAN:
            return segments, at, orientation or 1
        if marker in _WITHOUT_LENGTH:
            at += 1
            continue
        end = at + 2 + max(2, data[at + 2] << 8 | data[at + 3])
        if marker not in _METADATA:
            segments.append(data[at:end])
        elif marker == _EXIF and not orientation and data.startswith(b"Exif", at + 4):
            orientation = orientation_in(data[at + 10 : end])
        at = end
    raise damaged(f"its {len(data):,} bytes end inside the JPEG header")


def _decode_into(out: Pixels, file: bytes) -> bool:
    """Fill `out`, at the scale that its shape implies. Return False if the file needs another decoder."""
    try:
        simplejpeg.decode_jpeg(file, min_height=out.shape[0], min_width=out.shape[1], buffer=out)
    except ValueError as error:
        # libjpeg reports its first warning after it has filled the buffer. Unread rows cause this one.
        if "extraneous bytes" in str(error):
            return True
        if "Corrupt JPEG data" in str(error) or "Premature end" in str(error):
            raise damaged(error) from None
        return False
    return True
