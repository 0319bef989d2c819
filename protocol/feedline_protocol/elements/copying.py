"""Copies large arrays into the rows of a batch, avoiding `memcpy` where it is slowest.

On AMD processors `memcpy` is up to six times slower when the target's offset in its page is just past the source's.
An allocator gives a function's results the same address again and again, so a whole run can have that bad luck.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PAGE = 4096
_SLOW_DISTANCE = 768
_WORTH_CHECKING = 1 << 17  # For fewer bytes than this, finding an address costs more than it saves.


def copy_rows(arrays: Sequence[NDArray[Any]], rows: NDArray[Any]) -> None:
    """Copy arrays of one shape and dtype into `rows`, which is contiguous."""
    slow = _slow_for_memcpy(arrays, rows)
    if not any(slow):
        # One call copies all rows, since each copy pushes the interpreter out of the CPU's cache.
        np.concatenate(arrays, out=rows.reshape(-1, *rows.shape[2:]))
        return
    for array, row, is_slow in zip(arrays, rows, slow, strict=True):
        if is_slow and array.flags.c_contiguous:
            # A ufunc has its own loop, and does not call `memcpy`.
            np.bitwise_or(array.view(np.uint8), 0, out=row.view(np.uint8))
        else:
            row[...] = array


def _slow_for_memcpy(arrays: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[bool]:
    """Return a flag for each array, or none if they are small or must be converted."""
    row_bytes = rows[0].nbytes
    if row_bytes < _WORTH_CHECKING or arrays[0].dtype != rows.dtype:
        return []
    start = rows.ctypes.data
    distances = (start + n * row_bytes - array.ctypes.data for n, array in enumerate(arrays))
    return [distance % _PAGE < _SLOW_DISTANCE for distance in distances]
