"""Rows of .npy and .npz files that cannot be mapped, because they are compressed or remote."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.sources.files import BLOCK_BYTES, File
from feedline.sources.npy_layout import Layout, Stored, as_element, read_layout, row_count, shared_spec
from feedline.sources.records import FileRecords
from feedline_protocol.columns import Columns
from feedline_protocol.hashing import Indices

LARGEST_PIECE = 1 << 30  # bytes of a row, or of a whole array in Fortran order
_SHUFFLED_BYTES = 1 << 28
_MOST_SHUFFLED = 100_000  # rows
_FAILED_AT_ONCE = 1024


class NpyStreams(FileRecords):
    unit = "row"

    def __init__(self, files: list[File], columns: Sequence[str] | None, layouts: list[Layout]) -> None:
        self.columns = columns
        self._layouts = dict(zip((file.stamp for file in files), layouts, strict=True))
        super().__init__(files)

    def _use(self, files: list[File]) -> None:
        super()._use(files)
        self._layouts = {
            file.stamp: self._layouts.get(file.stamp) or read_layout(file, self.columns) for file in files
        }
        layouts = [self._layouts[file.stamp] for file in files]
        self._spec, self._length = shared_spec(files, layouts), sum(map(row_count, layouts))
        self._row_bytes = max(1, *(sum(s.row_bytes for s in layout.values()) for layout in layouts))
        self.shuffle_buffer = min(_MOST_SHUFFLED, max(2, _SHUFFLED_BYTES // self._row_bytes))

    def length(self) -> int:
        return self._length

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, Columns]]:
        layout = self._layouts[file.stamp]
        count, step = row_count(layout), max(1, BLOCK_BYTES // self._row_bytes)
        with ExitStack() as stack:
            runs = {name: _runs(_opened(stack, file, s), s, step) for name, s in layout.items()}
            for first in range(0, count, step):
                rows = np.arange(first, min(count, first + step))
                try:
                    arrays = {name: next(run) for name, run in runs.items()}
                except Exception as error:
                    # Each lost row fails in its place, because the length has been promised.
                    yield from _lost(first, count, error)
                    return
                yield rows, Columns(len(rows), as_element(arrays))

    def spec(self) -> Any:
        return self._spec


def _lost(first: int, count: int, error: Exception) -> Iterator[tuple[Indices, Any]]:
    for start in range(first, count, _FAILED_AT_ONCE):
        rows = np.arange(start, min(count, start + _FAILED_AT_ONCE))
        yield rows, [error] * len(rows)


def _opened(stack: ExitStack, file: File, stored: Stored) -> Any:
    # Each array has its own handle, so that each is read straight through.
    stream: Any = stack.enter_context(file.open())
    if stored.member is not None:
        stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(stream)).open(stored.member))
    return stream


def _runs(stream: Any, stored: Stored, step: int) -> Iterator[NDArray[Any]]:
    stream.read(stored.header_bytes)
    count, dtype = stored.shape[0], stored.row_spec.dtype
    # In Fortran order, each row has a value in every part of the file.
    whole = _read(stream, stored, count, True) if stored.fortran else None
    for first in range(0, count, step):
        stop = min(count, first + step)
        rows = _read(stream, stored, stop - first, stop == count) if whole is None else whole[first:stop]
        yield rows.astype(dtype, order="C")


def _read(stream: Any, stored: Stored, rows: int, last: bool) -> NDArray[Any]:
    if (size := rows * stored.row_bytes) > LARGEST_PIECE:
        raise ValueError(
            f"this needs {size:,} bytes at once, over the limit of {LARGEST_PIECE:,}. "
            "Use a local copy that is not compressed."
        )
    if len(data := stream.read(size)) < size:
        raise EOFError(f"the file ends before the last of its {stored.shape[0]:,} rows. Copy it again.")
    if last:
        stream.read(1)  # a decompressor verifies its checksum at the end
    return np.ndarray((rows, *stored.shape[1:]), stored.dtype, data, order="F" if stored.fortran else "C")
