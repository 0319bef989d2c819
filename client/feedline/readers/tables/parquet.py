"""Reads Parquet files. A split is a row group, which is streamed, so that its size does not matter."""

from collections import OrderedDict
from collections.abc import Iterator
from copy import copy
from functools import partial
from itertools import compress
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.io.files import File, Stamp
from feedline.readers.in_workers import map_files
from feedline.readers.records import FileRecords
from feedline.readers.tables.arrow_values import taken, values_of
from feedline.readers.tables.footers import footer_bytes, has_nanoseconds, parse_footer, read_footer, seekable
from feedline.readers.tables.partitions import Partitions
from feedline.readers.tables.schemas import Path, TableSchema
from feedline_protocol.elements.columns import Values
from feedline_protocol.elements.nulls import HAS_NULLS, NullColumns
from feedline_protocol.hashing import Indices

_BATCH_BYTES = 1 << 22
_MOST_ROWS = 1 << 16
_TRIAL_ROWS = 64
_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 1 << 18, 1 << 22  # for each column
_FETCHED_WHOLE = (
    1 << 26
)  # A remote row group of up to this many bytes is fetched in as few requests as can be.
_FOOTERS_KEPT = 16  # more than the splits that a shuffle has open
_FILES_SAMPLED = 8
_LAST_MILLISECOND = (1 << 63) // 10**6  # Nanoseconds in an int64 reach no further.

_metadata: OrderedDict[Stamp, Any] = OrderedDict()


class Parquet(FileRecords):
    unit = "row"
    shuffle_buffer = 100_000
    filter: Any = None
    fill_nulls: Any = None

    def __init__(
        self,
        files: list[File],
        columns: tuple[str, ...] | None = None,
        partitions: Partitions | None = None,
        filter: Any = None,
        fill_nulls: Any = None,
    ) -> None:
        self.columns = columns
        self.set_if_given(filter=filter, fill_nulls=fill_nulls)
        self._fields, values = partitions or ([], [{}] * len(files))
        if filter and self._fields:
            files, values = self._in_matching_folders(files, values)
        self._from_folders = {file.path: each for file, each in zip(files, values, strict=True) if each}
        super().__init__(files)

    def _in_matching_folders(self, files: list[File], values: list[Any]) -> tuple[list[File], list[Any]]:
        """Drop the files that the filter rules out by their folders. One stays in any case, for its columns."""
        first = read_footer(None, [], (files[0], {}))
        own = list(first.schema.schema) if first else []
        added = [field for field in self._fields if field.name not in {each.name for each in own}]
        known = [{field.name: each.get(field.name) for field in added} for each in values]
        kept = self.filter.may_match(pa.schema([*own, *added]), known)
        if not any(kept):
            kept[0] = True
        return list(compress(files, kept)), list(compress(values, kept))

    def _use(self, files: list[File]) -> None:
        entries = [(file, self._from_folders.get(file.path, {})) for file in files]
        footers = map_files(partial(read_footer, self.filter, self._fields), entries, waits=files[0].remote)
        int96 = {name for footer in footers if footer for name in footer.int96}
        # Spark writes microseconds, and dates such as 9999-12-31 that nanoseconds cannot reach.
        self._times = sorted(name for name in int96 if "." not in name and name in (self.columns or int96))
        fine = self._times and any(has_nanoseconds(file, self._times) for file in files[:_FILES_SAMPLED])
        self._int96_unit = "ns" if fine else "us"
        if fine:
            read = partial(read_footer, self.filter, self._fields, int96_unit="ns")
            footers = map_files(read, entries, waits=files[0].remote)
        schemas = [footer.schema for footer in footers if footer]
        self._table = TableSchema(schemas, self.columns, self.fill_nulls, self._fields)
        self._footers = {
            file.stamp: footer.row_groups if footer else None
            for file, footer in zip(files, footers, strict=True)
        }
        if self.filter and schemas:
            self.filter = copy(self.filter)
            self.filter.bind(self._table)
        used = [name for name in self._table.from_folders if name in self._table.names]
        inferred = [used, self._table.casts, bool(int96) and not fine]
        self.set_if_given(inferred=inferred if any(inferred) else None)
        self._null_columns = self._find_null_columns(used, [values for _, values in entries])
        super()._use(files)

    @property
    def null_columns(self) -> NullColumns:
        return self._null_columns

    def _find_null_columns(self, from_folders: list[str], values: list[Any]) -> NullColumns:
        lacking: dict[Path, str] = {
            (name,): HAS_NULLS for name in from_folders if any(each.get(name) is None for each in values)
        }
        found = self._table.null_columns(lacking)
        if not self.filter:
            return found
        known = [
            {path[0]: None} if path[0] in self.filter.types and len(path) == 1 else {} for path, _ in found
        ]
        return tuple(compress(found, self.filter.may_match(pa.schema(self.filter.types.items()), known)))

    def part_count(self, file: File) -> int:
        footer = self._footers[file.stamp]
        return len(footer.wanted) if footer else 1

    def length(self) -> int | None:
        found = [self._footers[file.stamp] for file in self.files]
        return (
            None if self.filter or None in found else sum(footer.first_rows[-1] for footer in found if footer)
        )

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, Values]]:
        footer = self._footers[file.stamp]
        with seekable(file) as raw:
            metadata = _cached_metadata(file, raw, footer.footer_size if footer else None)
            if footer is None:
                raise OSError(
                    "its footer could not be read when the dataset was made. Make the dataset again."
                )
            self._table.check_depth()
            group = footer.wanted[part]
            row, stop = footer.first_rows[group : group + 2]
            try:
                for batch in self._batches(file, raw, metadata, None if file.compressed else [group]):
                    rows, count = np.arange(row, row + batch.num_rows), batch.num_rows
                    if self.filter and len(kept := self.filter.rows(batch)) < count:
                        rows, batch = rows[kept], taken(batch, kept)
                    if len(rows):
                        yield rows, values_of(batch, self._table.arrays_of)
                    row += count
            except (OSError, pa.ArrowException) as error:
                raise OSError(f"rows {row} to {stop - 1}, in row group {group}, are lost: {error}") from error

    def _batches(self, file: File, raw: BinaryIO, metadata: Any, groups: list[int] | None) -> Iterator[Any]:
        remote = file.remote and groups is not None
        open_file = partial(
            pq.ParquetFile,
            raw,
            metadata=metadata,
            buffer_size=_REMOTE_BUFFER_BYTES if remote else _BUFFER_BYTES,
            pre_buffer=bool(
                remote and groups and metadata.row_group(groups[0]).total_byte_size <= _FETCHED_WHOLE
            ),
            page_checksum_verification=True,
        )
        reader = open_file(coerce_int96_timestamp_unit=self._int96_unit)
        held = set(reader.schema_arrow.names)
        wanted = dict.fromkeys([*self._table.names, *(self.filter.types if self.filter else ())])
        if self._int96_unit == "ns":
            _refuse_far_dates(
                open_file(coerce_int96_timestamp_unit="ms"), groups, held.intersection(self._times)
            )
        values = self._from_folders.get(file.path, {})
        added = [field for field in self._fields if field.name in wanted and field.name not in held]
        # The footer's sizes are of encoded values, which may be far smaller, so the batches are measured.
        for batch in reader.iter_batches(
            _TRIAL_ROWS, groups, [n for n in wanted if n in held], use_threads=False
        ):
            if count := batch.num_rows:
                fitting = _BATCH_BYTES * count // max(1, batch.get_total_buffer_size())
                reader.reader.set_batch_size(max(1, min(fitting, _MOST_ROWS)))
                for field in added:
                    batch = batch.append_column(
                        field, pa.repeat(pa.scalar(values.get(field.name), field.type), count)
                    )
                yield batch


def _cached_metadata(file: File, raw: BinaryIO, footer_size: int | None) -> Any:
    metadata = _metadata.pop(file.stamp, None) or parse_footer(footer_bytes(raw, footer_size))
    _metadata[file.stamp] = metadata
    if len(_metadata) > _FOOTERS_KEPT:
        _metadata.popitem(last=False)
    return metadata


def _refuse_far_dates(reader: Any, groups: list[int] | None, columns: set[str]) -> None:
    for batch in reader.iter_batches(_MOST_ROWS, groups, sorted(columns), use_threads=False):
        for name in columns:
            if (np.abs(batch[name].drop_null().cast(pa.int64()).to_numpy()) > _LAST_MILLISECOND).any():
                raise OSError(
                    f"the column {name!r} has both nanoseconds and a date outside the years 1677 to 2262, and no "
                    "dtype holds both. Leave it out with columns="
                )
