"""Decodes one box of a JPEG, through TurboJPEG's C interface.

No Python binding offers its cropping. pylibjxl's extension module holds libjpeg-turbo and exports that
interface, which reports errors by return value and so is safe to call through ctypes. Where pylibjxl is not
installed, `decode_box` declines, and the caller gets the same pixels more slowly.
"""

import ctypes
import os
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from importlib.machinery import PathFinder
from importlib.util import find_spec

import numpy as np

from feedline.vision.picture import Pixels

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
    # A decoder keeps its tables, so one that was used before could lend them to a file that lacks its own.
    if _library is None or not (decoder := _library.tj3Init(_DECOMPRESS)):
        return None
    try:
        height, width = rows.stop - rows.start, columns.stop - columns.start
        out = np.empty((height, width, 3), np.uint8)
        failed = (
            not out.size  # to TurboJPEG, a side of 0 means all that is left
            or _library.tj3Set(decoder, _STOP_ON_WARNING, 1)
            or _library.tj3DecompressHeader(decoder, file, len(file))
            or _library.tj3SetScalingFactor(decoder, _Scale(1, factor))
            or _library.tj3SetCroppingRegion(decoder, _Region(columns.start, rows.start, width, height))
            or _library.tj3Decompress8(decoder, file, len(file), out.ctypes.data, 3 * width, _RGB)
        )
    finally:
        _library.tj3Destroy(decoder)
    return None if failed else out
