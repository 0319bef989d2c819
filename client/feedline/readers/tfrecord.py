"""Reads TFRecord files. A plain local one is cut into byte ranges, so that one large file feeds all workers."""

import io
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from feedline import checks
from feedline.checks import require
from feedline.dataset import Dataset
from feedline.io.compression import NONE
from feedline.io.files import BLOCK_BYTES, File, PathName, PathNames
from feedline.readers import data_names
from feedline.readers.finding import find_files, remote_access
from feedline.readers.in_workers import map_files
from feedline.readers.records import SpannedRecords
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.hashing import Indices

HEADER = 12
FRAME = 16  # bytes of a record that are not its data
LONGEST_RECORD = 1 << 30
_SPLIT_BYTES = 1 << 22
_MAGIC_NUMBERS = {b"\x1f\x8b\x08": "gzip", **{b"\x78%c" % level: "zlib" for level in b"\x01\x5e\x9c\xda"}}
_BUFFER_BYTES = 1 << 15
_WALKED_AT_ONCE = 1 << 17
_SKIPPED_FROM = 1 << 13  # bytes of data that are cheaper to seek past than to read
_LOST = "The rest of the file cannot be read."


class BrokenFrame(ValueError):
    """Damage after which the next record cannot be found."""


@cache
def crc32c() -> Callable[[bytes], int]:
    """Return the checksum function, which is imported on first use because it is an extra."""
    require("tfrecord", "google_crc32c")
    from google_crc32c import value

    function: Callable[[bytes], int] = value
    return function


def masked(crc: Any) -> Any:
    """Return a checksum, or an array of them, in the form that the file stores."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(1 << 14)  # Small records have few lengths, so most headers are checked by one look-up.
def length_in(header: bytes) -> int:
    if len(header) < HEADER:
        raise BrokenFrame(f"the file ends {len(header)} bytes into a record's header. Copy it again.")
    length, stored = struct.unpack("<QI", header)
    if masked(crc32c()(header[:8])) != stored:
        raise BrokenFrame(
            f"a record's length fails its checksum. {_LOST} Check that it is a TFRecord file, "
            "and state its compression if it has any."
        )
    if length > LONGEST_RECORD:
        raise BrokenFrame(f"a record of {length:,} bytes is over the limit of {LONGEST_RECORD:,}. {_LOST}")
    return int(length)


def _cut(length: int) -> BrokenFrame:
    return BrokenFrame(f"the file ends inside a record of {length:,} bytes. Copy it again.")


def _damaged(length: int) -> ValueError:
    return ValueError(
        f"a record of {length:,} bytes fails its checksum. Copy the file again, or use ignore_errors()."
    )


def walk(descriptor: int, position: int, stop: int, size: int) -> tuple[list[int], int]:
    """Return where the records before `stop` start, and where the last ends. Only headers are checked.

    A broken frame counts as a record that reaches to the file's end.
    """
    starts: list[int] = []
    length = _SKIPPED_FROM
    try:
        while position < stop:
            wanted = HEADER if length >= _SKIPPED_FROM else min(_WALKED_AT_ONCE, stop - position + HEADER)
            data, base = os.pread(descriptor, wanted, position), position
            at, last = 0, max(0, min(len(data) - HEADER, stop - base - 1))
            while at <= last:
                starts.append(base + at)
                length = length_in(data[at : at + HEADER])
                at += length + FRAME
            position = base + at
    except BrokenFrame:
        return starts, size
    return starts, min(position, size)


def read_runs(
    read: Callable[[int], bytes], position: int, stop: int, size: int, run_bytes: int
) -> Iterator[tuple[Indices, list[Any], int]]:
    """Yield runs of the records that start before `stop`: their positions, their data, and the next position.

    An exception stands for a bad record. `size` bounds the content's length.
    """
    while position < stop:
        first, limit = position, min(stop, position + run_bytes)
        records: list[Any] = []
        checksums: list[bytes] = []
        broken: Exception | None = None
        try:
            while position < limit:
                if not (header := read(HEADER)):
                    stop = position
                    break
                length = length_in(header)
                if (end := position + length + FRAME) > size:
                    raise _cut(length)
                data, checksum = read(length), read(4)
                if len(checksum) < 4:
                    raise _cut(length)
                records.append(data)
                checksums.append(checksum)
                position = end
        except Exception as error:  # The records before it are still good.
            broken = error
        positions = np.cumsum(
            np.append(first, np.fromiter(map(len, records), np.int64, len(records)) + FRAME)
        )
        computed = masked(np.fromiter(map(crc32c(), records), np.uint32, len(records)))
        for row in np.flatnonzero(computed != np.frombuffer(b"".join(checksums), "<u4")).tolist():
            records[row] = _damaged(len(records[row]))
        if isinstance(broken, BrokenFrame):
            yield positions, [*records, broken], size
            return
        if records:
            yield positions[:-1], records, position
        if broken:
            raise broken


class _PartialReads(io.RawIOBase):
    """Wraps a decompressor, whose own `read` is slow to call and drops what it has when it meets damage."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto1(buffer)


class TFRecords(SpannedRecords):
    """A record belongs to the part in which it starts.

    A part's first record is found by following the lengths from the last place known. Searching for
    a valid header would be quicker, but would be misled by records that hold TFRecord files.
    """

    def __init__(self, files: list[File], split_bytes: int = _SPLIT_BYTES, detects: bool = False) -> None:
        crc32c()  # This reports a missing extra here, and not in a worker.
        self._split_bytes, self._detects = split_bytes, detects
        self._firsts: dict[tuple[File, int], int] = {}  # where each part's first record starts, once known
        super().__init__(files)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_firsts": {}}

    def part_count(self, file: File) -> int:
        return -(-file.size // self._split_bytes) if file.plain else 1

    def _stop(self, file: File, part: int) -> int:
        return min(file.size, (part + 1) * self._split_bytes)

    def _first(self, file: File, part: int) -> int:
        known = next((each for each in range(part, 0, -1) if (file, each) in self._firsts), 0)
        position = self._firsts.get((file, known), 0)
        if known < part:
            with file.open_raw() as raw:
                for each in range(known, part):
                    _, position = walk(raw.fileno(), position, self._stop(file, each), file.size)
                    self._firsts[file, each + 1] = position
        return position

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, list[Any]]]:
        if file.remote and self._detects:
            file = file.with_head(_BUFFER_BYTES)
            file = replace(file, compression=_compression_of(file))
        size = checks.LARGEST if file.compressed else file.size
        position, stop = (self._first(file, part), self._stop(file, part)) if file.plain else (0, size)
        run_bytes = min(BLOCK_BYTES, self._split_bytes)
        with file.open() as content:
            raw: Any = content.raw if file.plain else _PartialReads(content)  # type: ignore[attr-defined]
            stream = io.BufferedReader(raw, _BUFFER_BYTES)
            if position:
                stream.seek(position)
            for positions, records, end in read_runs(stream.read, position, stop, size, run_bytes):
                if file.plain and end >= stop:
                    self._firsts[file, part + 1] = end
                yield positions, records

    def find_spans(self, file: File, part: int) -> Indices:
        with file.open_raw() as raw:
            starts, end = walk(raw.fileno(), self._first(file, part), self._stop(file, part), file.size)
            self._firsts[file, part + 1] = end
            spans = np.stack([np.array(starts, np.int64), np.diff([*starts, end])], axis=1)
            if not starts:
                return spans
            with suppress(BrokenFrame):
                if length_in(os.pread(raw.fileno(), HEADER, starts[-1])) + FRAME == spans[-1, 1]:
                    return spans
        spans[-1, 1] = min(HEADER, spans[-1, 1])  # The header is enough to report a broken frame.
        return spans

    def decode_span(self, data: bytes, file: File, position: int) -> bytes:
        length = length_in(data[:HEADER])
        if len(data) < length + FRAME:
            raise _cut(length)
        record = data[HEADER:-4]
        if masked(crc32c()(record)) != int.from_bytes(data[-4:], "little"):
            raise _damaged(length)
        return record

    def spec(self) -> TensorSpec:
        return TensorSpec((), object)


def _compression_of(file: File) -> str:
    """TensorFlow compresses a file without changing its name, so the first bytes decide unless they are a header."""
    if not file.compressed:
        with suppress(OSError, ValueError), file.open_raw(until=0) as raw:
            start = raw.read(HEADER)
            with suppress(BrokenFrame):
                length_in(start)
                return NONE
            return next((name for magic, name in _MAGIC_NUMBERS.items() if start.startswith(magic)), NONE)
    return file.compression


def read_tfrecord(
    path: PathNames,
    *,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
    name: str | None = None,
) -> Dataset:
    """Read each record of TFRecord files, as `bytes`. Needs the `tfrecord` extra, and no TensorFlow.

    Both checksums of each record are verified. Map `parse_example` to decode the records.

    Args:
        path: A file, glob, folder or URL, or a list of them.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"`, `"zlib"` or `"none"`. By default the file shows which.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
        name: The operator's name in errors and statistics.
    """
    crc32c()
    access = remote_access(storage_options, cache_dir, cache_size)
    files = find_files(path, "read_tfrecord", compression, access, data_names.TFRECORD)
    if compression is None:  # The worker that reads a remote file looks at it, to save a request.
        kinds = iter(map_files(_compression_of, [file for file in files if not file.remote]))
        files = [file if file.remote else replace(file, compression=next(kinds)) for file in files]
    return Dataset.from_source(TFRecords(files, detects=compression is None), name=name or "read_tfrecord")
