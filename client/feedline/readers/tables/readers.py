"""`read_csv`, `read_jsonl`, `read_parquet` and `read_arrow`. pyarrow is imported only when one of them needs it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline import checks
from feedline.checks import require
from feedline.dataset import Dataset
from feedline.io.files import File, PathName, PathNames
from feedline.readers import data_names
from feedline.readers.finding import files_of, find_files, find_listings, remote_access
from feedline.readers.tables.dialect import Dialect
from feedline.readers.tables.header import Layout
from feedline.readers.tables.jsonl import JsonLines
from feedline.readers.tables.rows import checked_names
from feedline.readers.text import codec_name, refuse_misleading_start
from feedline_protocol.errors import PipelineError


def read_csv(
    path: PathNames,
    columns: Sequence[str] | None = None,
    *,
    delimiter: str | None = None,
    quote: str | None = "auto",
    skip_rows: int | None = None,
    column_names: Sequence[str] | None = None,
    column_types: Mapping[str, Any] | None = None,
    null_values: Sequence[str] | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str = "utf-8",
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
    name: str | None = None,
) -> Dataset:
    """Read each row of CSV files, as a dict. Needs the `tables` extra.

    The dialect, the header's line and the columns' types are settled once, from a sample. A cell that is no number,
    in a column of numbers, fails its row.

    Args:
        path: A file, glob, folder or URL, or a list of them.
        columns: The columns to keep, in this order.
        delimiter: One ASCII character. By default the file shows whether it is `,`, `;`, `|` or a tab.
        quote: The character around fields that hold delimiters, newlines or doubled quotes, or None.
            `"auto"` is a double quote, but None for a file of tabs whose rows that would break.
        skip_rows: The number of lines above the header. By default a title or notes there are passed over.
        column_names: Names for files with no header. To replace a header, also set `skip_rows=1`.
        column_types: Types such as `{"zip": str, "x": "float32"}`. A value that does not fit fails its row.
        null_values: Texts that are null in every column, in place of `NA`, `null` and the like.
        decimal: The decimal mark, `"."` or `","`. By default each column's numbers show which.
        thousands: The mark between groups of digits: `","`, `"."`, `" "` or `"'"`. It settles what `1,250` is.
        encoding: The name of a Python codec.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"`, `"zlib"` or `"none"`. The default goes by the suffix.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
        name: The operator's name in errors and statistics.

    Examples:
        >>> with open("towns.csv", "w") as file:
        ...     print("zip,size", "01067,2.5", sep="\\n", file=file)
        >>> list(fl.read_csv("towns.csv"))
        [{'zip': '01067', 'size': np.float64(2.5)}]
    """
    require("tables", "pyarrow")
    from feedline.readers.tables.csv import Csv

    access = remote_access(storage_options, cache_dir, cache_size)
    files = find_files(path, "read_csv", compression, access, data_names.CSV)
    by_suffix = "\t" if ".tsv" in files[0].path.rpartition("/")[2].lower() else ","
    dialect = Dialect(
        by_suffix if delimiter is None else _character(delimiter, "delimiter"),
        None if quote is None else _character('"' if quote == "auto" else quote, "quote"),
    )
    if dialect.delimiter == dialect.quote:
        raise PipelineError(f"read_csv's delimiter and quote are both {dialect.quote!r}. They must differ.")
    if thousands not in (None, ",", ".", " ", "'") or (thousands and thousands == decimal):
        raise PipelineError(
            f"read_csv's thousands must be ',', '.', ' ' or \"'\", and not the decimal mark. It is {thousands!r:.80}."
        )
    if decimal not in (None, ".", ","):
        raise PipelineError(f"read_csv's decimal must be '.' or ',', not {decimal!r:.80}.")
    if not isinstance(column_types, Mapping | None):
        raise PipelineError(f"read_csv's column_types must map names to types, not {column_types!r:.80}.")
    for column in column_types or ():
        if not isinstance(column, str):
            raise PipelineError(
                f"read_csv's column_types takes columns by name, not {column!r:.80}. Put a name in quotes."
            )
    skipped = 0 if skip_rows is None else checks.integer(skip_rows, "read_csv's skip_rows", 0)
    source = Csv(
        files,
        Layout(
            dialect, delimiter is not None, skipped, checked_names(column_names, "read_csv's column_names")
        ),
        checked_names(columns, "read_csv's columns"),
        {column: _kind(column, kind) for column, kind in (column_types or {}).items()},
        () if null_values in ([], ()) else checked_names(null_values, "read_csv's null_values"),
        decimal,
        thousands,
        _checked_encoding(encoding, files[0], "read_csv"),
        placed=skip_rows is not None,
        sniffs_quote=quote == "auto",
    )
    return Dataset.from_source(source, name=name or "read_csv")


def read_jsonl(
    path: PathNames,
    columns: Sequence[str] | None = None,
    *,
    encoding: str = "utf-8",
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
    name: str | None = None,
) -> Dataset:
    """Read the JSON object on each line that is not blank, or each object of one JSON array, as a dict.

    Python's `json` parses each line alone, so numbers are `int` and `float`, rows may differ in keys and
    types, and a bad line fails alone. Lists of numbers become arrays.

    Args:
        path: A file, glob, folder or URL, or a list of them.
        columns: The keys to keep, in this order. A key that a row lacks is None.
        encoding: The name of a Python codec.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"`, `"zlib"` or `"none"`. The default goes by the suffix.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
        name: The operator's name in errors and statistics.
    """
    access = remote_access(storage_options, cache_dir, cache_size)
    files = find_files(path, "read_jsonl", compression, access, data_names.JSON_LINES)
    codec = _checked_encoding(encoding, files[0], "read_jsonl")
    source = JsonLines(files, checked_names(columns, "read_jsonl's columns"), codec)
    source.check_start()
    return Dataset.from_source(source, name=name or "read_jsonl")


def read_parquet(
    path: PathNames,
    columns: Sequence[str] | None = None,
    *,
    filter: Any = None,
    fill_nulls: Any = None,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
    name: str | None = None,
) -> Dataset:
    """Read each row of Parquet files, as a dict. Needs the `tables` extra.

    Rows have the columns of all the files, with None where a file lacks one. Folders such as `year=2024` are
    columns too.

    Args:
        path: A file, glob, folder or URL, or a list of them.
        columns: The columns to read, in this order.
        filter: Keeps the rows that match a pyarrow expression, such as `pc.field("year") >= 2024`, or a list such as
            `[("year", ">=", 2024)]`. Partitions and row groups that cannot match are not read.
        fill_nulls: A value for the nulls of every column that can hold it, or a dict of one for each column.
        compression: That of a file that is compressed as a whole. The default goes by the suffix.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
        name: The operator's name in errors and statistics.
    """
    require("tables", "pyarrow")
    from feedline.readers.tables import partitions
    from feedline.readers.tables.footers import as_stored
    from feedline.readers.tables.parquet import Parquet

    access = remote_access(storage_options, cache_dir, cache_size)
    listings = find_listings(path, "read_parquet", access, data_names.PARQUET, partitions.table_files)
    if filter is not None:
        from feedline.readers.tables.filters import RowFilter

        filter = RowFilter(filter)
    source = Parquet(
        list(map(as_stored, files_of(listings, compression))),
        checked_names(columns, "read_parquet's columns"),
        partitions.partitions_of(listings),
        filter,
        fill_nulls,
    )
    return Dataset.from_source(source, name=name or "read_parquet")


def read_arrow(
    path: PathNames,
    columns: Sequence[str] | None = None,
    *,
    fill_nulls: Any = None,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
    name: str | None = None,
) -> Dataset:
    """Read each row of Arrow IPC files, Feather files or a `save_to_disk` folder, as a dict. Needs the `tables` extra.

    Local files are mapped in place, so any row can be read alone. Values are as `read_parquet` gives them.

    Args:
        path: A file, glob, folder or URL, or a list of them.
        columns: The columns to read, in this order.
        fill_nulls: A value for the nulls of every column that can hold it, or a dict of one for each column.
        compression: That of a file that is compressed as a whole. The default goes by the suffix.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
        name: The operator's name in errors and statistics.
    """
    require("tables", "pyarrow")
    from feedline.readers.tables.arrow import ArrowFiles, saved_by_hugging_face

    access = remote_access(storage_options, cache_dir, cache_size)
    files = files_of(
        find_listings(path, "read_arrow", access, data_names.ARROW, saved_by_hugging_face), compression
    )
    source = ArrowFiles(files, checked_names(columns, "read_arrow's columns"), fill_nulls)
    return Dataset.from_source(source, name=name or "read_arrow")


def _checked_encoding(encoding: str, first: File, reader: str) -> str:
    codec = codec_name(encoding, reader)
    if not codec.startswith(("utf-16", "utf-32")):
        refuse_misleading_start(first)
    return codec


def _character(value: Any, what: str) -> str:
    if not (isinstance(value, str) and len(value) == 1 and value.isascii() and value not in "\0\r\n"):
        raise PipelineError(f"read_csv's {what} must be one ASCII character, not {value!r:.80}.")
    return value


def _kind(column: str, given: Any) -> str:
    with suppress(TypeError, ValueError):
        dtype = np.dtype(str if given in ("string", "text") else given)
        if given is not None and dtype.kind in "biufUTO":
            return dtype.name if dtype.kind in "biuf" else "str"
    raise PipelineError(
        f"the type of {column!r} in column_types must be str, bool or a number's dtype, not {given!r:.80}."
    )
