"""Reads the rows of .npy and .npz files, from memory maps or as streams. Nothing is ever unpickled."""

import mmap
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.dataset import Dataset
from feedline.fingerprint import file_samples
from feedline.io.files import BLOCK_BYTES, File, PathName, PathNames
from feedline.readers import data_names
from feedline.readers.finding import find_files, remote_access
from feedline.readers.in_workers import read_headers
from feedline.readers.npy_headers import (
    Arrays,
    StoredArray,
    as_element,
    read_layout,
    refuse_second_array,
    row_count,
    shared_spec,
)
from feedline.readers.records import FileRecords
from feedline_engine.source import Source
from feedline_protocol.elements.collate import Allocate
from feedline_protocol.elements.columns import Columns
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices
from feedline_protocol.indices import places

LARGEST_READ = 1 << 30  # bytes of a row, or of a whole array in Fortran order
_SHUFFLED_BYTES = 1 << 28
_MOST_SHUFFLED = 100_000  # rows
_FAILED_AT_ONCE = 1024
_MOST_MAPS = 128  # Each map holds a file descriptor.


class NpyStreams(FileRecords):
    """Rows that are read from each file's start, because some file is compressed or remote."""

    unit = "row"

    def __init__(self, files: list[File], columns: Sequence[str] | None, layouts: list[Arrays]) -> None:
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
                    # Each lost row fails in its place, so that the epoch still has the stated length.
                    yield from _lost_rows(first, count, error)
                    return
                yield rows, Columns(len(rows), as_element(arrays))

    def spec(self) -> Any:
        return self._spec


def _lost_rows(first: int, count: int, error: Exception) -> Iterator[tuple[Indices, Any]]:
    for start in range(first, count, _FAILED_AT_ONCE):
        rows = np.arange(start, min(count, start + _FAILED_AT_ONCE))
        yield rows, [error] * len(rows)


def _opened(stack: ExitStack, file: File, stored: StoredArray) -> Any:
    # Each array has its own handle, so that each is read straight through.
    stream: Any = stack.enter_context(file.open(until=stored.end))
    if stored.member is not None:
        stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(stream)).open(stored.member))
    return stream


def _runs(stream: Any, stored: StoredArray, step: int) -> Iterator[NDArray[Any]]:
    stream.read(stored.header_bytes)
    count, dtype = stored.shape[0], stored.row_spec.dtype
    # In Fortran order, each row has a value in every part of the file.
    whole = _read(stream, stored, count, True) if stored.fortran else None
    for first in range(0, count, step):
        stop = min(count, first + step)
        rows = _read(stream, stored, stop - first, stop == count) if whole is None else whole[first:stop]
        yield rows.astype(dtype, order="C")


def _read(stream: Any, stored: StoredArray, rows: int, last: bool) -> NDArray[Any]:
    if (size := rows * stored.row_bytes) > LARGEST_READ:
        raise ValueError(
            f"this needs {size:,} bytes at once, over the limit of {LARGEST_READ:,}. "
            "Use a local copy that is not compressed."
        )
    if len(data := stream.read(size)) < size:
        raise EOFError(f"the file ends before the last of its {stored.shape[0]:,} rows. Copy it again.")
    if last:
        refuse_second_array(stream)
    return np.ndarray((rows, *stored.shape[1:]), stored.dtype, data, order="F" if stored.fortran else "C")


class NpyRows(Source):
    """Rows that are gathered from memory maps of plain local files."""

    frozen = True

    def __init__(self, files: list[File], layouts: list[Arrays]) -> None:
        self._files, self._layouts = files, layouts
        self._spec = shared_spec(files, layouts)
        self._firsts = np.cumsum([0, *map(row_count, layouts)])
        self._maps: dict[int, mmap.mmap] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __fingerprint__(self) -> Any:
        stamps = [file.stamp for file in map(File.current, self._files)]
        return stamps, list(self._layouts[0])

    def __sampled_fingerprint__(self) -> Any:
        return "NpyRows", file_samples.of_files(self._files), list(self._layouts[0])

    def read(self, indices: Indices) -> Columns:
        return self.read_into(indices, np.empty)

    def read_into(self, indices: Indices, allocate: Allocate) -> Columns:
        arrays = {}
        for name, stored in self._layouts[0].items():
            shape, dtype = (len(indices), *stored.shape[1:]), np.dtype(stored.row_spec.dtype)
            arrays[name] = allocate(shape, dtype) if dtype.kind in "biufc" else np.empty(shape, dtype)
        for number, rows in places(self._file_numbers(indices)):
            mapped, wanted = self._mapped(number), indices[rows] - self._firsts[number]
            for name, stored in self._layouts[number].items():
                _gather(mapped, stored, wanted, arrays[name], rows)
        return Columns(len(indices), as_element(arrays))

    def _file_numbers(self, indices: Any) -> Any:
        return np.searchsorted(self._firsts, indices, "right") - 1

    def _mapped(self, number: int) -> mmap.mmap:
        file = self._files[number]
        # This is checked at each read, because touching a map of a file that has shrunk ends the process.
        if file.current() != file:
            raise OSError(f"{file.path} has changed since read_npy was called. Call it again.")
        if (mapped := self._maps.get(number)) is None:
            with file.open_raw() as raw:
                mapped = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ)
            if len(self._maps) >= _MOST_MAPS:
                self._maps.popitem()
            self._maps[number] = mapped
        return mapped

    def describe(self, index: int) -> str:
        number = self._file_numbers(index)
        return f"{self._files[number].path}, row {index - self._firsts[number]}"

    def spec(self) -> Any:
        return self._spec


def _gather(
    mapped: mmap.mmap, stored: StoredArray, wanted: Indices, out: NDArray[Any], rows: Indices
) -> None:
    assert stored.start is not None
    offset = stored.start + stored.header_bytes
    if not stored.row_bytes:
        return
    if len(rows) == len(out) and not stored.fortran and stored.dtype == out.dtype:
        # Rows are taken as bytes, because `take` would copy the whole of an array that an archive leaves unaligned.
        table = np.ndarray((stored.shape[0], stored.row_bytes), np.uint8, mapped, offset)
        table.take(wanted, 0, out.reshape(len(out), -1).view(np.uint8), "clip")
    else:
        order: Any = "F" if stored.fortran else "C"
        out[rows] = np.ndarray(stored.shape, stored.dtype, mapped, offset, order=order)[wanted]


def read_npy(
    path: PathNames,
    columns: Sequence[str] | None = None,
    *,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
    name: str | None = None,
) -> Dataset:
    """Read each row of .npy files, or of .npz files a dict with a row of each array.

    All files must have the same row shapes and dtypes. Rows arrive in C order and native byte order, and
    fixed-width text as `str` or `bytes`. Arrays of objects are refused, because nothing is unpickled.

    Args:
        path: A file, glob, folder or URL, or a list of them.
        columns: The arrays of a .npz file to read, which must have one length. The default is all.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"`, `"zlib"` or `"none"`. The default goes by the suffix.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
        name: The operator's name in errors and statistics.

    Examples:
        >>> np.savez("data.npz", x=np.eye(2), y=[7, 8])
        >>> fl.read_npy("data.npz").peek()[0]
        {'x': array([1., 0.]), 'y': np.int64(7)}
    """
    if columns is not None:
        columns = [columns] if isinstance(columns, str) else list(columns)
        if not columns:
            raise PipelineError("read_npy's columns is empty. Name some arrays, or leave it out for all.")
    access = remote_access(storage_options, cache_dir, cache_size)
    files = find_files(path, "read_npy", compression, access, data_names.NPY)
    layouts = read_headers(partial(read_layout, columns=columns), files)
    packed = any(stored.start is None for layout in layouts for stored in layout.values())
    streamed = packed or not all(file.plain for file in files)
    source = NpyStreams(files, columns, layouts) if streamed else NpyRows(files, layouts)
    return Dataset.from_source(source, name=name or "read_npy")
