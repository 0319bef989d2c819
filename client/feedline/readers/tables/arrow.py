"""Reads Arrow's IPC files and streams, which include Feather and the folders of Hugging Face's `save_to_disk`."""

import json
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from feedline.io.files import File, Stamp
from feedline.io.listing import Listing
from feedline.readers.in_workers import read_headers
from feedline.readers.records import FileRecords, record_numbers
from feedline.readers.tables.arrow_values import is_dense, is_list, stored_type, taken, values_of
from feedline.readers.tables.schemas import FileSchema, Path, TableSchema, leaves_of
from feedline_engine.source import MapAll, Source
from feedline_protocol.elements.columns import Values
from feedline_protocol.elements.nulls import HAS_NULLS, MAY_HAVE_NULLS, NullColumns
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices
from feedline_protocol.indices import places

_MAGIC = b"ARROW1"
_RUN_BYTES = 1 << 22
_PART_BYTES = 1 << 24
_MOST_UNPACKED = 1 << 28  # bytes of compressed files that each worker may hold unpacked, for random access
_FILES_KEPT = 1024
_FEW_ROWS = 8  # Up to this many of a batch, slices are quicker than `take`.

_mapped: OrderedDict[Stamp, list[Any]] = OrderedDict()


class _Batches(NamedTuple):
    """How a file's rows are divided into record batches."""

    #: The first row of each batch, and then the number of rows. None for a file that can only be streamed.
    first_rows: list[int] | None = None
    parts: tuple[int, ...] = ()  # the first batch of each part, and then the number of batches
    unpacked_bytes: int = 0  # if its batches are compressed


@contextmanager
def _opened(file: File, whole: bool = True) -> Iterator[Any]:
    """Return a reader, which has random access only for a local file in the file format."""
    try:
        with file.open(until=None if whole else 0) as stream:
            is_file = stream.peek(len(_MAGIC)).startswith(_MAGIC[:1])  # type: ignore[attr-defined]
            if file.plain:
                with pa.memory_map(file.path) as mapped:
                    yield pa.ipc.open_file(mapped) if is_file else pa.ipc.open_stream(mapped)
            else:
                # The file format is a stream between a magic number, padded with zeros, and a footer.
                if is_file:
                    stream.read(8)
                    while stream.peek(1).startswith(b"\0"):  # type: ignore[attr-defined]
                        stream.read(8)
                yield pa.ipc.open_stream(stream)
    except pa.ArrowException as error:
        raise ValueError(f"this is not an Arrow or Feather 2 file, or it is damaged: {error}") from None


def _batches(reader: Any, start: int = 0, stop: int | None = None) -> Iterator[Any]:
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        return map(reader.get_batch, range(reader.num_record_batches)[start:stop])
    return islice(reader, start, stop)


def _inspect(columns: tuple[str, ...] | None, file: File) -> tuple[FileSchema, _Batches]:
    try:
        with _opened(file, whole=file.plain) as reader:
            schema = reader.schema.remove_metadata()
            fields = [field for field in schema if columns is None or field.name in columns]
            if not file.plain:
                leaves = (
                    leaf for field in fields if field.nullable for leaf in leaves_of(field.name, field.type)
                )
                return FileSchema(file.path, schema, {path: MAY_HAVE_NULLS for path, _ in leaves}), _Batches()
            nulls: dict[Path, str] = {}
            counts, sizes = [0], [0]
            for batch in _batches(reader):
                counts.append(batch.num_rows)
                sizes.append(batch.get_total_buffer_size())
                nulls |= {p: HAS_NULLS for f in fields for p in _with_nulls((f.name,), batch.column(f.name))}
    except (OSError, ValueError, KeyError) as error:
        raise PipelineError(f"read_arrow cannot read {file.path}: {str(error).rstrip('.')}.") from None
    ends = np.cumsum(sizes)
    firsts = np.flatnonzero(np.diff(ends[:-1] // _PART_BYTES, prepend=-1)).tolist()
    unpacked = int(ends[-1]) if ends[-1] > file.size else 0
    batches = _Batches(np.cumsum(counts).tolist(), (*firsts, len(counts) - 1), unpacked)
    return FileSchema(file.path, schema, nulls, any(counts)), batches


def _with_nulls(path: Path, array: Any) -> Iterator[Path]:
    if types.is_struct(array.type):
        for field, part in zip(array.type, array.flatten(), strict=True):
            yield from _with_nulls((*path, field.name), part)
    elif array.null_count and (is_dense(kind := stored_type(array.type)) or is_list(kind)):
        yield path


class ArrowFiles(FileRecords):
    unit = "row"
    shuffle_buffer = 100_000
    fill_nulls: Any = None

    def __init__(
        self, files: list[File], columns: tuple[str, ...] | None = None, fill_nulls: Any = None
    ) -> None:
        self.columns = columns
        self.set_if_given(fill_nulls=fill_nulls)
        super().__init__(files)

    def _use(self, files: list[File]) -> None:
        found = read_headers(partial(_inspect, self.columns), files)
        self._table = TableSchema([schema for schema, _ in found], self.columns, self.fill_nulls)
        self._table.check_depth()
        self._layouts = {file.stamp: batches for file, (_, batches) in zip(files, found, strict=True)}
        super()._use(files)

    @property
    def null_columns(self) -> NullColumns:
        return self._table.null_columns()

    def first_rows(self, file: File) -> list[int] | None:
        return self._layouts[file.stamp].first_rows

    def part_count(self, file: File) -> int:
        return len(self._layouts[file.stamp].parts) - 1 if file.plain else 1

    def length(self) -> int | None:
        found = list(map(self.first_rows, self.files))
        return None if None in found else sum(first_rows[-1] for first_rows in found if first_rows)

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, Values]]:
        first_rows, parts, _ = self._layouts[file.stamp]
        start, stop = parts[part : part + 2] if file.plain else (0, None)
        row = first_rows[start] if first_rows else 0
        with _opened(file) as reader:
            for batch in _batches(reader, start, stop):
                batch.validate(full=False)
                step = max(1, _RUN_BYTES * batch.num_rows // max(1, batch.get_total_buffer_size()))
                for run in (batch[at : at + step] for at in range(0, batch.num_rows, step)):
                    yield np.arange(row, row + run.num_rows), values_of(run, self._table.arrays_of)
                    row += run.num_rows

    def can_index(self) -> bool:
        unpacked = sum(layout.unpacked_bytes for layout in self._layouts.values())
        return all(file.plain for file in self.files) and unpacked <= _MOST_UNPACKED

    def indexed(self, map_all: MapAll) -> Source:
        return _ArrowRows(self, self._table)


class _ArrowRows(Source):
    """Rows that are gathered from memory maps."""

    frozen = True

    def __init__(self, files: ArrowFiles, table: TableSchema) -> None:
        self._files, self._table = files, table
        each = [np.array(files.first_rows(file)) for file in files.files]
        self._firsts = np.cumsum([0, *(rows[-1] for rows in each)])
        self._batch_firsts = [rows[:-1] for rows in each]

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __fingerprint__(self) -> Any:
        return self._files.__fingerprint__()

    def __sampled_fingerprint__(self) -> Any:
        return self._files.__sampled_fingerprint__()

    def _file_numbers(self, indices: Indices) -> Indices:
        return np.searchsorted(self._firsts, indices, "right") - 1

    def numbers(self, indices: Indices) -> Indices:
        files = self._file_numbers(indices)
        return record_numbers(files, indices - self._firsts[files])

    def read(self, indices: Indices) -> Values:
        pieces, order = [], []
        for number, chosen in places(self._file_numbers(indices)):
            batches, firsts = self._batches_of(self._files.files[number]), self._batch_firsts[number]
            rows = indices[chosen] - self._firsts[number]
            parts = []
            for at, within in places(np.searchsorted(firsts, rows, "right") - 1):
                wanted, batch = rows[within] - firsts[at], batches[at]
                if len(wanted) > _FEW_ROWS:
                    parts.append(taken(batch, wanted))
                else:
                    parts += [batch.slice(n, 1) for n in wanted.tolist()]
                order.append(chosen[within])
            pieces.append(pa.record_batch(self._table.arrays_of(_joined(parts))))
        # This also copies the rows out of the map, so that a function may write to them.
        batch = taken(_joined(pieces), np.argsort(np.concatenate(order)))
        values = values_of(batch, lambda part: dict(zip(part.schema.names, part.columns, strict=True)))
        if isinstance(values, list):
            for value in values:
                if isinstance(value, Exception):
                    raise value
        return values

    def _batches_of(self, file: File) -> list[Any]:
        # This is checked at each read, because touching a map of a file that has shrunk ends the process.
        if file.current() != file:
            raise OSError(
                f"{file.path} has changed since this epoch began. The next epoch reads it as it is now."
            )
        key = *file.stamp, *self._table.names
        if (batches := _mapped.pop(key, None)) is None:
            with _opened(file) as reader:
                held = [name for name in self._table.names if name in reader.schema.names]
                batches = [batch.select(held) for batch in _batches(reader)]
        _mapped[key] = batches
        if len(_mapped) > _FILES_KEPT:
            _mapped.popitem(last=False)
        return batches

    def describe(self, index: int) -> str:
        return self._files.describe(int(self.numbers(np.array([index]))[0]))


def _joined(batches: list[Any]) -> Any:
    if len(batches) == 1:
        return batches[0]
    table = pa.Table.from_batches(batches)
    if not table.num_columns:
        return pa.record_batch([pa.nulls(table.num_rows)], [""])
    return pa.record_batch([column.combine_chunks() for column in table.columns], schema=table.schema)


def saved_by_hugging_face(listing: Listing) -> Listing:
    """In a folder from `save_to_disk`, keep the files that its state names, in that order."""
    names = listing.names if listing.is_folder else []
    if "dataset_dict.json" in names:
        splits = sorted({name.partition("/")[0] for name in names if "/" in name}) or ["train"]
        raise PipelineError(
            f"{listing.root} holds the splits {', '.join(splits)}, which would be read as one. "
            f"Give the folder of one, such as {listing.root}/{splits[-1]}."
        )
    if "state.json" not in names or "dataset_info.json" not in names:
        return listing
    try:
        wanted = [entry["filename"] for entry in json.loads(listing.read("state.json"))["_data_files"]]
        places = {name: at for at, name in enumerate(names)}
        if missing := [name for name in wanted if name not in places]:
            raise ValueError(f"{missing[0]} is missing")
        order = [places[name] for name in wanted]
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise PipelineError(
            f"{listing.root}/state.json does not fit the files beside it: {error}. Copy them again."
        ) from None
    return replace(listing, names=wanted, remote=listing.remote and [listing.remote[at] for at in order])
