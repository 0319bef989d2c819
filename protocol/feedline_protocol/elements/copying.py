"""Copies elements, and copies large arrays into the rows of a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.elements import tensors
from feedline_protocol.elements.ragged import Ragged
from feedline_protocol.elements.structure import ListValue, map_leaves

_PAGE = 4096
_SLOW_DISTANCE = 768
_WORTH_CHECKING = 1 << 17  # For fewer bytes than this, finding an address costs more than it saves.


def private_copy(value: Any) -> Any:
    """Copy a value's arrays and tensors, so that writing to the result harms nothing."""
    if type(value) is list and value and type(value[-1]) is int and set(map(type, value)) == {int}:
        return value[:]
    return map_leaves(_copy_leaf, value, nested=_is_plain_container)


def _is_plain_container(value: Any) -> bool:
    if type(value) in (tuple, list, dict, ListValue):
        return True
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if type(leaf) is Ragged:
        return Ragged(_copy_leaf(leaf.values), leaf.row_splits.copy())
    return leaf.detach().clone() if tensors.is_any_tensor(leaf) else leaf


def copy_rows(arrays: Sequence[NDArray[Any]], rows: NDArray[Any]) -> None:
    """Copy arrays of one shape and dtype into `rows`, which is contiguous.

    On AMD processors `memcpy` is up to six times slower when the target's offset in its page is just past the
    source's. An allocator gives a function's results the same address again and again, so a whole run can have that
    bad luck.
    """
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
