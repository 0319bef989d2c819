"""Writes and reads segments: the runs of rows that one stage leaves in a heap for the next, each with a header."""

from typing import Any

import msgpack
import numpy as np

from feedline_protocol.elements.columns import Columns, Values
from feedline_protocol.elements.strings import ENCODINGS
from feedline_protocol.hashing import Indices
from feedline_protocol.shm.reading import read_column, read_stacked
from feedline_protocol.shm.writing import Buffer, BufferLayout, write_column

# These are the file numbers of the two heaps. A segment's address is twice its offset, plus one if it is on disk.
MEMORY_HEAP, SPILL_HEAP = 1, 2
_PREFIX = 16  # A segment starts with its header's offset and length, in this many bytes.


def address_of(file: int, offset: int) -> int:
    return offset << 1 | (file == SPILL_HEAP)


def place_of(address: int) -> tuple[int, int]:
    return SPILL_HEAP if address & 1 else MEMORY_HEAP, address >> 1


def lay_out_segment(values: Values, trace: tuple[Any, ...]) -> BufferLayout:
    """Lay out rows, and their `trace`: an array each of their keys, sources and records."""
    sink = BufferLayout(_PREFIX)
    columns = write_column(values, sink), write_column(Columns(len(values), trace), sink)
    header = np.frombuffer(msgpack.packb((len(values), isinstance(values, Columns), *columns)), np.uint8)
    sink.arrays.insert(0, (0, np.array([sink.put(header), len(header)], "<u8")))
    return sink


def segment_size(buffer: Buffer) -> int:
    """Return the size of the segment with which `buffer` starts."""
    return sum(buffer[:_PREFIX].view("<u8").tolist())


class SegmentReader:
    def __init__(self, buffer: Buffer) -> None:
        """`buffer` starts with the segment, and may go on past its end."""
        start, length = buffer[:_PREFIX].view("<u8").tolist()
        self.size = start + length
        self._buffer = buffer
        self.count, self._stacked, self._values, self._trace = msgpack.unpackb(
            buffer[start : self.size].data, use_list=False
        )
        self._stacked |= self._values[0] in ENCODINGS  # Text is always read as a column, without a copy.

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
