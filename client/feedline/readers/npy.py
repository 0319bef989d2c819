"""Reads the rows of .npy and .npz files, from memory maps or as streams. Nothing is ever unpickled."""

import io
import math
import mmap
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any, cast

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from feedline.dataset import Dataset
from feedline.fingerprint import file_samples
from feedline.io.files import BLOCK_BYTES, File, PathName, PathNames
from feedline.readers import data_names, index_cache
from feedline.readers.finding import find_files, remote_access
from feedline.readers.in_workers import map_files
from feedline.readers.records import FileRecords
from feedline_engine.source import Source
from feedline_protocol.elements.collate import Allocate
from feedline_protocol.elements.columns import Columns
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices
from feedline_protocol.indices import places

LARGEST_READ = 1 << 30  # bytes of a row, or of a whole array in Fortran order
_SHUFFLED_BYTES = 1 << 28
_MOST_SHUFFLED = 100_000  # rows
_FAILED_AT_ONCE = 1024
_HEADER_GUESS = 1 << 12  # bytes of a compressed file that hold its header
_WORTH_REMEMBERING = 1 << 22  # bytes
_MOST_MAPS = 128  # each holds a file descriptor
LONGEST_HEADER = 1 << 16
_ZIP_HEADER = struct.Struct(
    "<4s22xHH"
)  # its magic number, and the lengths of the name and extra field after it


@dataclass(frozen=True, slots=True)
class StoredArray:
    """What an array's header says, and where the array lies."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool
    header_bytes: int
    #: Where its header is in the file, or None if it is compressed in an archive.
    start: int | None = 0
    member: str | None = None
    #: Where its bytes end in an archive.
    end: int | None = None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        return self.header_bytes + math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_spec(self) -> TensorSpec:
        """Rows arrive in this machine's byte order, and text as objects, as `batch` would make them."""
        text = self.dtype.kind in "SU"
        return TensorSpec(self.shape[1:], np.dtype(object) if text else self.dtype.newbyteorder("="))


#: The arrays of a file by their names. The one array of a .npy file has the name None.
Arrays = dict[str | None, StoredArray]


def row_count(layout: Arrays) -> int:
    return next(iter(layout.values())).shape[0]


def as_element(parts: dict[str | None, Any]) -> Any:
    return parts.get(None, parts)


def shared_spec(files: list[File], layouts: list[Arrays]) -> Any:
    """Return the spec of a row, which must be the same in all files."""
    specs = [as_element({name: stored.row_spec for name, stored in layout.items()}) for layout in layouts]
    for file, spec in zip(files, specs, strict=True):
        if spec != specs[0]:
            raise PipelineError(
                f"read_npy needs rows of one kind, but {files[0].path} has {specs[0]} and {file.path} has {spec}. "
                "Read them as separate datasets."
            )
    return specs[0]


def read_layout(file: File, columns: Sequence[str] | None) -> Arrays:
    try:
        with file.open(until=_HEADER_GUESS if file.compressed else 0) as stream:
            start = stream.read(len(npy.MAGIC_PREFIX))
            if start.startswith(b"PK") and not file.compressed:
                layout = _archive(stream, columns)
                if file.plain and all(stored.start is not None for stored in layout.values()):
                    _verify(file, stream, layout)
            elif start != npy.MAGIC_PREFIX:
                raise ValueError(f"it starts with {start!r}, which is not how a .npy or .npz file starts")
            elif columns is not None:
                raise ValueError("columns= chooses arrays of a .npz file, and this is a .npy file")
            else:
                layout = {None: _header(stream, None if file.compressed else file.size, "its array")}
                if not file.compressed:
                    stream.seek(layout[None].stored_bytes)
                    _refuse_second_array(stream)
    except Exception as error:  # numpy, zipfile and the decompressors each have errors of their own
        raise PipelineError(f"read_npy cannot read {file.path}: {str(error).rstrip('.')}.") from None
    if len({stored.shape[:1] for stored in layout.values()}) > 1 or not all(s.shape for s in layout.values()):
        shapes = as_element({name: stored.shape for name, stored in layout.items()})
        advice = "Save it with a first axis." if None in layout else "Choose some with columns=."
        raise PipelineError(
            f"read_npy needs arrays with one number of rows, but {file.path} has the shapes {shapes}. {advice}"
        )
    return layout


def _refuse_second_array(stream: Any) -> None:
    """Read on after an array. A decompressor also verifies its checksum here."""
    if stream.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
        raise ValueError(
            "it holds a second array after its first. Save each in a file of its own, or use np.savez"
        )


def _verify(file: File, stream: Any, layout: Arrays) -> None:
    """Check the checksums of arrays that will be mapped. For a large file, the index cache remembers the result."""
    check, large = f"checksums of {list(layout)}", file.size > _WORTH_REMEMBERING
    if large and index_cache.load(file, check):
        return
    with zipfile.ZipFile(stream) as archive:
        for stored in layout.values():
            with archive.open(str(stored.member)) as content:
                while content.read(BLOCK_BYTES):
                    pass
    if large:
        index_cache.save(file, check, index_cache.Index(np.empty((0, 2), np.int64)))


def _archive(stream: Any, columns: Sequence[str] | None) -> Arrays:
    layout: Arrays = {}
    with zipfile.ZipFile(stream) as archive:
        members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
        if not members:
            raise ValueError("the archive holds no .npy file")
        for name in members if columns is None else columns:
            if (member := members.get(name)) is None:
                raise ValueError(f"it has no array {name!r}. Set columns= to some of {list(members)}")
            with archive.open(member) as content:
                if content.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                    raise ValueError(f"its member {member.filename} is not a .npy file")
                stored = _header(content, member.file_size, f"its array {name!r}")
            stream.seek(member.header_offset)
            _, name_bytes, extra_bytes = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
            start = member.header_offset + _ZIP_HEADER.size + name_bytes + extra_bytes
            end, mapped = start + member.compress_size, member.compress_type == zipfile.ZIP_STORED
            if mapped and start + member.file_size > stream.seek(0, io.SEEK_END):
                raise ValueError(f"its member {member.filename} reaches past its end. Copy it again")
            layout[name] = replace(stored, start=start if mapped else None, member=member.filename, end=end)
    return layout


def _header(stream: IO[bytes] | io.BufferedIOBase, size: int | None, what: str) -> StoredArray:
    """Read what follows the magic prefix."""
    version = tuple(stream.read(2))
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"{what} has the unknown format version {version}")
    width = 2 if version == (1, 0) else 4
    length = int.from_bytes(stream.read(width), "little")
    if length > LONGEST_HEADER:
        raise ValueError(f"{what} has a header of {length:,} bytes, over the limit of {LONGEST_HEADER:,}")
    # numpy has no public reader for version 3, which is version 2 in UTF-8.
    text = stream.read(length).decode("utf-8" if version == (3, 0) else "latin-1")
    escaped = text.encode("ascii", "backslashreplace")
    shape, fortran, dtype = npy.read_array_header_2_0(
        io.BytesIO(struct.pack("<I", len(escaped)) + escaped), max_header_size=len(escaped)
    )
    if dtype.hasobject:
        raise ValueError(
            f"{what} holds pickled objects, which could run code. "
            "Save numbers or fixed-width text, or leave an archive's array out with columns="
        )
    if dtype.shape or not dtype.itemsize or not all(0 <= n < 1 << 62 for n in shape):
        raise ValueError(f"{what} has the impossible shape {shape} of {dtype}")
    header_bytes, data_bytes = len(npy.MAGIC_PREFIX) + 2 + width + length, math.prod(shape) * dtype.itemsize
    if size is not None and header_bytes + data_bytes > size:
        raise ValueError(
            f"{what} of shape {shape} needs {data_bytes:,} bytes, but has {max(0, size - header_bytes):,}. "
            "Copy the file again"
        )
    return StoredArray(shape, dtype, fortran and len(shape) > 1, header_bytes)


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
                    # Each lost row fails in its place, because the length has been promised.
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
        _refuse_second_array(stream)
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
        for number, rows in places(self._file_numbers(indices)) if len(indices) else ():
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


def _layout_or_problem(columns: Sequence[str] | None, file: File) -> Arrays | str:
    try:
        return read_layout(file, columns)
    except PipelineError as error:
        return str(error)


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
    if columns is not None and not (columns := [columns] if isinstance(columns, str) else list(columns)):
        raise PipelineError("read_npy's columns is empty. Name some arrays, or leave it out for all.")
    files = find_files(
        path, "read_npy", compression, remote_access(storage_options, cache_dir, cache_size), data_names.NPY
    )
    found = map_files(partial(_layout_or_problem, columns), files, waits=files[0].remote)
    if problem := next((each for each in found if isinstance(each, str)), None):
        raise PipelineError(problem)
    layouts = cast(list[Arrays], found)
    packed = any(stored.start is None for layout in layouts for stored in layout.values())
    streamed = packed or not all(file.plain for file in files)
    source = NpyStreams(files, columns, layouts) if streamed else NpyRows(files, layouts)
    return Dataset.from_source(source, name=name or "read_npy")
