"""Writing one delivery into a block."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.layout.writing import INLINE, Buffer, Gathered


class BlockWriter(Gathered):
    """A sink for one delivery. Large batches are made in the block; the rest is copied there at the end."""

    def __init__(self, room: Callable[[int], Buffer], has_block: bool) -> None:
        """`room` returns the block with at least so many bytes. Growing it keeps what was written."""
        super().__init__()
        self._grow, self._has_block = room, has_block
        self._mapped: dict[int, Buffer] = {}  # by address: the block gets a new one when it grows

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        nbytes = prod(shape) * dtype.itemsize
        if nbytes <= INLINE or dtype.kind not in "biufc":
            return np.empty(shape, dtype)
        offset = self.claim(nbytes)
        buffer = self._room()
        self._mapped[_address(buffer)] = buffer
        return np.ndarray(shape, dtype, buffer, offset)

    def put(self, array: NDArray[Any]) -> int:
        if self._mapped and array.flags.c_contiguous:
            address = _address(array)
            for start, buffer in self._mapped.items():
                if start <= address < start + len(buffer):
                    return address - start
        return super().put(array)

    def finish(self) -> bytes:
        """Return the delivery if it is small enough for a message. Else it is in the block."""
        if not self._has_block and self.size <= INLINE:
            return self.copy_to(np.zeros(self.size, np.uint8)).tobytes()
        self.copy_to(self._room())
        return b""

    def _room(self) -> Buffer:
        self._has_block = True
        return self._grow(self.size)


def _address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])
