"""Parquet files. A split is a row group, which is streamed, so that its size does not matter."""

import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.sources.compression import NONE
from feedline.sources.files import File, Stamp
from feedline.sources.records import FileRecords
from feedline.sources.tables.arrow import depth_of, values_of
from feedline.sources.tables.rows import DEEPEST, SHUFFLE_BUFFER, require_columns, too_deep
from feedline_protocol.columns import Values
from feedline_protocol.hashing import Indices

_MAGIC = b"PAR1"
_BATCH_BYTES = 1 << 22
_MOST_ROWS = 1 << 16
_TRIAL_ROWS = 64
_BUFFER_BYTES = 1 << 18  # for each column
_FOOTERS_AT_ONCE = 16
_FOOTERS_KEPT = 16  # more than the splits that a shuffle has open

_footers: OrderedDict[Stamp, Any] = OrderedDict()


class _Outline(NamedTuple):
    names: tuple[str, ...]
    first_rows: list[int]  # of each row group, and then the file's number of rows


class Parquet(FileRecords):
    unit = "row"
    shuffle_buffer = SHUFFLE_BUFFER

    def __init__(self, files: list[File], columns: tuple[str, ...] | None = None) -> None:
        self.columns = columns
        self._first_rows: dict[Stamp, list[int] | None] = {}  # None for a file that cannot be read
        self._names: tuple[str, ...] = ()
        super().__init__(files)

    def _use(self, files: list[File]) -> None:
        with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
            outlines = list(pool.map(_outline, files))
        self._first_rows = {
            file.stamp: outline.first_rows if outline else None
            for file, outline in zip(files, outlines, strict=True)
        }
        known = dict.fromkeys(name for outline in outlines if outline for name in outline.names)
        if self.columns and known:
            require_columns(self.columns, known, files[0].path)
        self._names = self.columns or tuple(known)
        super()._use(files)

    def part_count(self, file: File) -> int:
        first_rows = self._first_rows[file.stamp]
        return 1 if first_rows is None else len(first_rows) - 1

    def length(self) -> int | None:
        found = [self._first_rows[file.stamp] for file in self.files]
        return None if None in found else sum(first_rows[-1] for first_rows in found if first_rows)

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, Values]]:
        with _seekable(file) as raw:
            reader = _open(raw, _footers.pop(file.stamp, None))
            _footers[file.stamp] = reader.metadata
            if len(_footers) > _FOOTERS_KEPT:
                _footers.popitem(last=False)
            if (first_rows := self._first_rows[file.stamp]) is None:
                raise OSError(
                    "its footer could not be read when the dataset was made. Make the dataset again."
                )
            row, stop = first_rows[part : part + 2]
            try:
                for batch in self._batches(reader, None if file.compressed else [part]):
                    yield np.arange(row, row + batch.num_rows), values_of(batch, self._names)
                    row += batch.num_rows
            except (OSError, pa.ArrowException) as error:
                raise OSError(f"rows {row} to {stop - 1}, in row group {part}, are lost: {error}") from error

    def _batches(self, reader: Any, groups: list[int] | None) -> Iterator[Any]:
        schema = reader.schema_arrow
        names = [name for name in self._names if name in schema.names]
        for name in names:
            if depth_of(schema.field(name).type) >= DEEPEST:
                raise too_deep(f"the column {name!r}")
        # The footer's sizes are of encoded values, which may be far smaller, so the rows read are weighed.
        for batch in reader.iter_batches(_TRIAL_ROWS, groups, names, use_threads=False):
            if count := batch.num_rows:
                fitting = _BATCH_BYTES * count // max(1, batch.get_total_buffer_size())
                reader.reader.set_batch_size(max(1, min(fitting, _MOST_ROWS)))
                yield batch


def as_stored(file: File) -> File:
    """A name such as data.parquet.gz often only tells of the compression inside the file."""
    if file.compressed:
        with suppress(OSError), file.open_raw() as raw:
            if raw.read(len(_MAGIC)) == _MAGIC:
                return replace(file, compression=NONE)
    return file


@contextmanager
def _seekable(file: File) -> Iterator[BinaryIO]:
    if not file.compressed:
        with file.open_raw() as raw:
            yield raw
        return
    with tempfile.TemporaryFile() as unpacked:
        unpacked.writelines(file.blocks())
        yield cast(BinaryIO, unpacked)


def _open(raw: BinaryIO, footer: Any = None) -> Any:
    try:
        return pq.ParquetFile(
            raw, metadata=footer, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
    except pa.ArrowInvalid as error:
        raise ValueError(f"this is not a Parquet file, or it is cut short: {error}") from None


def _outline(file: File) -> _Outline | None:
    try:
        with _seekable(file) as raw:
            reader = _open(raw)
            footer = reader.metadata
            counts = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
            counts = [sum(counts)] if file.compressed else counts  # one part, so that it is unpacked once
            return _Outline(tuple(reader.schema_arrow.names), np.cumsum([0, *counts]).tolist())
    except Exception:  # reading it gives the error in its place
        return None
