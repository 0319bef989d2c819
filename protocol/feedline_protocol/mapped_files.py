"""Arrays that are memory maps of files. They travel as their paths, since they may be far too large to copy."""

import mmap
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

_COPIED_BELOW = 1 << 20  # bytes
_TOO_LARGE_TO_READ = 1 << 28  # A state's check reads no more of a file than this.
_DEEPEST, _MOST_PARTS = 4, 1000  # The search for a map leaves out deeper or longer containers.


class MappedArray(NamedTuple):
    path: str
    writable: bool
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int
    strides: tuple[int, ...]
    stamp: tuple[int, int, int]  # the file's inode, size and time of modification

    def reduced(self) -> tuple[Any, ...]:
        return _mapped_again, tuple(self)


def mapped_array(value: Any, least_bytes: int = _COPIED_BELOW) -> MappedArray | None:
    """Return where an `np.memmap`, or a view of one, lies in its file, if others can read the same from there."""
    if type(value) not in (np.ndarray, np.memmap) or value.nbytes < least_bytes:
        return None
    whole: Any = value
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if (
        type(whole) is not np.memmap
        or not isinstance(whole.base, mmap.mmap)
        or whole.mode == "c"
        or not whole.filename
    ):
        return None
    try:
        status = os.stat(path := str(whole.filename))
    except OSError:
        return None
    if _is_deleted(whole.ctypes.data):  # Another file has taken its name.
        return None
    start = whole.offset + value.ctypes.data - whole.ctypes.data
    stamp = status.st_ino, status.st_size, status.st_mtime_ns
    return MappedArray(path, whole.mode != "r", value.shape, value.dtype, start, value.strides, stamp)


def _is_deleted(address: int) -> bool:
    with open("/proc/self/maps", "rb") as maps:
        spans = (line.split(b" ", 1)[0].split(b"-") for line in maps if line.endswith(b"(deleted)\n"))
        return any(int(low, 16) <= address < int(high, 16) for low, high in spans)


def _mapped_again(
    path: str, writable: bool, shape: Any, dtype: Any, start: int, strides: Any, stamp: Any
) -> Any:
    if (size := os.stat(path).st_size) < stamp[1]:
        raise OSError(f"{path} has {size:,} bytes, and had {stamp[1]:,} when it was mapped")
    return np.ndarray(shape, dtype, np.memmap(path, mode="r+" if writable else "r"), start, strides)


def maps_large_file(holder: Any, depth: int = _DEEPEST) -> bool:
    """Whether an object's attributes include a map of a file that is too large to read for a check."""
    if isinstance(holder, np.ndarray) or not depth:
        return mapped_array(holder, _TOO_LARGE_TO_READ) is not None
    parts = holder if isinstance(holder, dict | list | tuple) else getattr(holder, "__dict__", ())
    if isinstance(parts, Mapping):
        parts = parts.values()
    return len(parts) < _MOST_PARTS and any(maps_large_file(part, depth - 1) for part in parts)
