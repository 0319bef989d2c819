"""Pieces: runs of rows that one stage leaves for the next, each with its own header."""

from typing import Any

import msgpack
import numpy as np

from feedline_protocol.elements.columns import Columns, Values
from feedline_protocol.elements.strings import ENCODINGS
from feedline_protocol.hashing import Indices
from feedline_protocol.shm.reading import read_column, read_stacked
from feedline_protocol.shm.writing import Buffer, Gathered, write_column

# The numbers of the two heaps' files. A piece's address is its offset, times two, plus one if it is on disk.
MEMORY_HEAP, SPILL_HEAP = 1, 2
_PREFIX = 16  # bytes: the header's offset and length


def address_of(file: int, offset: int) -> int:
    return offset << 1 | (file == SPILL_HEAP)


def place_of(address: int) -> tuple[int, int]:
    return SPILL_HEAP if address & 1 else MEMORY_HEAP, address >> 1


def lay_out_segment(values: Values, trace: tuple[Any, ...]) -> Gathered:
    """Lay out rows with their keys, sources and records."""
    sink = Gathered(_PREFIX)
    columns = (
        len(values),
        isinstance(values, Columns),
        write_column(values, sink),
        write_column(Columns(len(values), trace), sink),
    )
    header = np.frombuffer(msgpack.packb(columns), np.uint8)
    sink.arrays.insert(0, (0, np.array([sink.put(header), len(header)], "<u8")))
    return sink


class SegmentReader:
    def __init__(self, buffer: Buffer) -> None:
        """`buffer` starts with the piece, and may go on past it."""
        start, length = buffer[:_PREFIX].view("<u8").tolist()
        self.size = start + length
        self._buffer = buffer
        self.count, self._stacked, self._values, self._trace = msgpack.unpackb(
            buffer[start : self.size].data, use_list=False
        )
        self._stacked |= self._values[0] in ENCODINGS  # text stays where it is, however it was written

    def values(self, rows: Indices | slice, copy: bool) -> Values:
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        if isinstance(rows, slice) and (copy or not self._stacked):
            rows = np.arange(rows.start, rows.stop)
        if self._stacked:
            return Columns(count, read_stacked(self._values, self._buffer, self.count, rows))
        assert not isinstance(rows, slice)
        return list(read_column(self._values, self._buffer, self.count, rows, copy))

    def trace(self, rows: Indices) -> list[Any]:
        return [read_column(part, self._buffer, self.count, rows) for part in self._trace[2]]
