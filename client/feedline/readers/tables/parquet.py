"""Reads Parquet files. A split is a row group, which is streamed, so that its size does not matter."""

import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from feedline.io.compression import NONE
from feedline.io.files import File, Stamp
from feedline.readers.records import FileRecords
from feedline.readers.tables.rows import (
    DEEPEST,
    as_value,
    cells,
    require_columns,
    table_of,
    too_deep,
)
from feedline_protocol.elements.collate import objects
from feedline_protocol.elements.columns import Columns, Values
from feedline_protocol.elements.strings import Strings
from feedline_protocol.hashing import Indices

_SHORT_TEXT = 256  # bytes a row


def values_of(batch: Any, names: tuple[str, ...]) -> Values:
    """Convert a batch, with None for a column that it lacks. A row that cannot be converted fails alone."""
    count, held = batch.num_rows, set(batch.schema.names)
    try:
        return table_of(
            {name: _outer_column(batch[name] if name in held else pa.nulls(count)) for name in names}, count
        )
    except (ValueError, OverflowError, pa.ArrowException) as error:
        if isinstance(error, MemoryError):
            raise
        if count == 1:
            return [ValueError(f"the row holds text that is not UTF-8, or another bad value: {error}")]
        return [*values_of(batch[: count // 2], names), *values_of(batch[count // 2 :], names)]


def _outer_column(array: Any) -> Any:
    """Like `column_of`, but numbers and text are not copied, so nothing else may use the array's buffers."""
    kind = array.type
    if array.null_count or not len(array):
        return column_of(array)
    if (types.is_integer(kind) or types.is_floating(kind)) and (data := array.buffers()[1]).is_mutable:
        dtype = array.to_numpy().dtype  # that view cannot be written to
        return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)
    return _strings(array) if _is_text(kind) else column_of(array)


def _strings(array: Any) -> Any:
    _, offsets, held = array.buffers()
    width = np.int32 if array.type in (pa.string(), pa.binary()) else np.int64
    edges = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :].astype(np.int64)
    data, bounds = np.frombuffer(held or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]
    if array.type in (pa.binary(), pa.large_binary()):
        return Strings.over("bytes", data, bounds)
    if data.max(initial=0) > 127:
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:  # converting raises Python's clearer error
            return column_of(array)
    if len(data) > _SHORT_TEXT * len(array) or not data.min(initial=1):
        return Strings.over("str", data, bounds)
    # With a NUL after each, short rows are split in one go, which saves the trainer time.
    bounds += np.arange(len(bounds))
    terminated, is_text = np.zeros(bounds[-1], np.uint8), np.ones(bounds[-1], bool)
    is_text[bounds[1:] - 1] = False
    terminated[is_text] = data
    return Strings.over("terminated", terminated, bounds)


def column_of(array: Any) -> Any:
    """Convert to the array that `batch` would make, or to a list if that array would depend on the batch."""
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType) and not array.null_count and len(array):
        return array.to_numpy_ndarray().copy()
    if isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.FixedShapeTensorType):
        return column_of(array.storage)
    if types.is_dictionary(kind):
        return column_of(array.dictionary_decode())
    if _is_text(kind):
        return array.to_numpy(zero_copy_only=False, writable=True)
    if array.null_count == len(array):
        return np.full(len(array), None)
    if array.null_count:
        return _with_nulls(array)
    if _is_dense(kind):
        return array.to_numpy(zero_copy_only=False, writable=True)
    if types.is_struct(kind):
        table = table_of(
            dict(zip((f.name for f in kind), map(column_of, array.flatten()), strict=True)), len(array)
        )
        return table.arrays if isinstance(table, Columns) else table
    if types.is_map(kind):
        pairs = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        return [dict(pair.values() for pair in row) for row in _lists(pairs)]
    if _is_list(kind):
        return _lists(array)
    return objects(array.to_pylist())


def _is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _is_dense(kind: Any) -> bool:
    return bool(types.is_primitive(kind) and not types.is_time(kind) and not types.is_null(kind))


def _is_list(kind: Any) -> bool:
    tests = "list", "large_list", "fixed_size_list", "list_view", "large_list_view"
    return any(getattr(types, f"is_{test}")(kind) for test in tests)


def _with_nulls(array: Any) -> list[Any]:
    valid = array.drop_null()
    found = iter(cells(column_of(valid), len(valid)))
    return [next(found) if present else None for present in array.is_valid().to_pylist()]


def _lists(array: Any) -> Any:
    flat, lengths = array.flatten(), array.value_lengths().to_numpy()
    spans = pairwise([0, *np.cumsum(lengths).tolist()])
    inner, levels = flat.type, 1
    while _is_list(inner):
        inner, levels = inner.value_type, levels + 1
    if not _is_dense(inner):
        items = list(cells(column_of(flat), len(flat)))
        return [as_value(items[start:stop]) for start, stop in spans]
    empty = np.empty((0,) * levels, pa.array([], inner).to_numpy(zero_copy_only=False).dtype)
    column = column_of(flat)
    if type(column) is np.ndarray and column.dtype != object:
        if lengths.min() == lengths.max():
            return column.reshape(len(array), lengths[0], *column.shape[1:])
        return [column[start:stop] if stop > start else empty for start, stop in spans]
    items = list(column)
    return [_array_if_regular(items[start:stop]) if stop > start else empty for start, stop in spans]


def _array_if_regular(items: list[Any]) -> Any:
    shapes = {getattr(item, "shape", None) for item in items}
    return as_value(items) if len(shapes) > 1 or None in shapes else np.array(items)


def depth_of(kind: Any) -> int:
    depth, level = 0, [kind]
    while level := [each.field(n).type for each in level for n in range(each.num_fields)]:
        depth += 1
    return depth


_MAGIC = b"PAR1"
_BATCH_BYTES = 1 << 22
_MOST_ROWS = 1 << 16
_TRIAL_ROWS = 64
_BUFFER_BYTES = 1 << 18  # for each column
_FOOTERS_AT_ONCE = 16
_FOOTERS_KEPT = 16  # more than the splits that a shuffle has open

_metadata: OrderedDict[Stamp, Any] = OrderedDict()


class _Footer(NamedTuple):
    names: tuple[str, ...]
    first_rows: list[int]  # of each row group, and then the file's number of rows


class Parquet(FileRecords):
    unit = "row"
    shuffle_buffer = 100_000

    def __init__(self, files: list[File], columns: tuple[str, ...] | None = None) -> None:
        self.columns = columns
        self._first_rows: dict[Stamp, list[int] | None] = {}  # None for a file that cannot be read
        self._names: tuple[str, ...] = ()
        super().__init__(files)

    def _use(self, files: list[File]) -> None:
        with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
            footers = list(pool.map(_read_footer, files))
        self._first_rows = {
            file.stamp: footer.first_rows if footer else None
            for file, footer in zip(files, footers, strict=True)
        }
        known = dict.fromkeys(name for footer in footers if footer for name in footer.names)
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
            reader = _open(raw, _metadata.pop(file.stamp, None))
            _metadata[file.stamp] = reader.metadata
            if len(_metadata) > _FOOTERS_KEPT:
                _metadata.popitem(last=False)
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
        # The footer's sizes are of encoded values, which may be far smaller, so the batches are measured.
        for batch in reader.iter_batches(_TRIAL_ROWS, groups, names, use_threads=False):
            if count := batch.num_rows:
                fitting = _BATCH_BYTES * count // max(1, batch.get_total_buffer_size())
                reader.reader.set_batch_size(max(1, min(fitting, _MOST_ROWS)))
                yield batch


def as_stored(file: File) -> File:
    """Ignore a suffix such as .parquet.gz if it only names the compression inside the file."""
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


def _read_footer(file: File) -> _Footer | None:
    try:
        with _seekable(file) as raw:
            reader = _open(raw)
            footer = reader.metadata
            counts = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
            counts = [sum(counts)] if file.compressed else counts  # one part, so that it is unpacked once
            return _Footer(tuple(reader.schema_arrow.names), np.cumsum([0, *counts]).tolist())
    except Exception:  # reading the file reports the error in its place
        return None
