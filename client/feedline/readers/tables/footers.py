"""Opens Parquet files, and reads from their footers what a dataset must know before its first row."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from feedline.io.compression import NONE
from feedline.io.files import File
from feedline.readers.tables.arrow_values import is_dense, is_list, stored_type
from feedline.readers.tables.schemas import FileSchema, Path, leaves_of
from feedline_protocol.elements.nulls import HAS_NULLS, MAY_HAVE_NULLS

_MAGIC = b"PAR1"
_TRAILER = 8  # bytes: the footer's length, and the magic number
_LIKELY_FOOTER = 1 << 16
_TIMES_SAMPLED = 1024


class RowGroups(NamedTuple):
    """The part of a footer that travels to every worker."""

    footer_size: int  # in bytes, with the trailer
    first_rows: list[int]  # of each row group, and then the file's number of rows
    wanted: list[int]  # the row groups that may have a row that the filter keeps


class Footer(NamedTuple):
    schema: FileSchema
    row_groups: RowGroups
    #: The columns that hold Spark's and Impala's INT96 timestamps, whose unit the reader chooses.
    int96: tuple[str, ...]


def as_stored(file: File) -> File:
    """Ignore a suffix such as .parquet.gz if it only names the compression inside the file."""
    if file.compressed:
        with suppress(OSError, ValueError), file.open_raw(until=0) as raw:
            if raw.read(len(_MAGIC)) == _MAGIC:
                return replace(file, compression=NONE)
    return file


@contextmanager
def seekable(file: File) -> Iterator[BinaryIO]:
    if not file.compressed:
        with file.open_raw(until=0) as raw:
            yield raw
        return
    with tempfile.TemporaryFile() as unpacked:
        unpacked.writelines(file.blocks())
        yield cast(BinaryIO, unpacked)


def footer_bytes(raw: BinaryIO, known_size: int | None = None) -> bytes:
    """Read a file's end, with little more than its footer, where pyarrow would always take 64 KiB."""
    size = raw.seek(0, 2)
    start = raw.seek(size - min(size, known_size or max(_TRAILER, min(size // 100, _LIKELY_FOOTER))))
    tail = raw.read(size - start)
    wanted = int.from_bytes(tail[-_TRAILER:-4], "little") + _TRAILER
    if tail.endswith(_MAGIC) and len(tail) < wanted <= size:
        raw.seek(size - wanted)
        tail = raw.read(wanted - len(tail)) + tail
    return _MAGIC + tail[-wanted:]


def parse_footer(data: bytes) -> Any:
    try:
        return pq.read_metadata(pa.BufferReader(data))
    except pa.ArrowInvalid as error:
        raise ValueError(f"this is not a Parquet file, or it is cut short: {error}") from None


def read_footer(
    filter: Any, fields: list[Any], entry: tuple[File, Mapping[str, Any]], int96_unit: str = "us"
) -> Footer | None:
    """Return None for a file that cannot be read. Reading it reports the error in its place."""
    file, from_folders = entry
    try:
        with seekable(file) as raw:
            data = footer_bytes(raw)
            metadata = parse_footer(data)
            reader = pq.ParquetFile(raw, metadata=metadata, coerce_int96_timestamp_unit=int96_unit)
            schema = reader.schema_arrow.remove_metadata()
        wanted = list(range(metadata.num_row_groups))
        counts = [metadata.row_group(group).num_rows for group in wanted]
        if filter:
            added = [field for field in fields if field.name not in schema.names]
            known = {field.name: from_folders.get(field.name) for field in added}
            if (matching := filter.row_groups(data, pa.schema([*schema, *added]), known)) is not None:
                wanted = matching
        nulls = _nulls(metadata, schema, wanted)
        if file.compressed:  # It is one part, so that it is unpacked once.
            counts, wanted = [sum(counts)], [0]
        columns = map(metadata.schema.column, range(metadata.num_columns))
        return Footer(
            FileSchema(file.path, schema, nulls, has_rows=bool(metadata.num_rows and wanted)),
            RowGroups(len(data) - len(_MAGIC), np.cumsum([0, *counts]).tolist(), wanted),
            int96=tuple(column.path for column in columns if column.physical_type == "INT96"),
        )
    except Exception:
        return None


def _nulls(metadata: Any, schema: Any, groups: list[int]) -> dict[Path, str]:
    found: dict[Path, str] = {}
    row_groups, number = list(map(metadata.row_group, groups)), 0
    for path, kind in (leaf for field in schema for leaf in leaves_of(field.name, field.type)):
        if (is_dense(kind) or is_list(kind)) and metadata.schema.column(number).max_definition_level:
            counts = [_null_count(group.column(number)) for group in row_groups if group.num_rows]
            if any(counts) or None in counts:
                found[path] = HAS_NULLS if any(counts) else MAY_HAVE_NULLS
        number += _stored_columns(kind)
    return found


def _null_count(chunk: Any) -> int | None:
    statistics = chunk.statistics
    return int(statistics.null_count) if statistics is not None and statistics.has_null_count else None


def _stored_columns(kind: Any) -> int:
    kind = stored_type(kind)
    if not types.is_nested(kind):
        return 1
    return sum(_stored_columns(kind.field(n).type) for n in range(kind.num_fields))


def has_nanoseconds(file: File, columns: list[str]) -> bool:
    """Whether a file's first INT96 timestamps need nanoseconds, which reach only from the year 1677 to 2262."""
    with suppress(Exception), seekable(file) as raw:
        metadata = parse_footer(footer_bytes(raw))
        readers = [
            pq.ParquetFile(
                raw, metadata=metadata, buffer_size=_LIKELY_FOOTER, coerce_int96_timestamp_unit=unit
            )
            for unit in ("ns", "us")
        ]
        fine, coarse = (next(reader.iter_batches(_TIMES_SAMPLED, [0], columns, False)) for reader in readers)
        pairs = [
            [each[name].drop_null().cast(pa.int64()).to_numpy() for each in (fine, coarse)]
            for name in columns
        ]
        return all((ns // 1000 == us).all() for ns, us in pairs) and any((ns % 1000).any() for ns, _ in pairs)
    return False
