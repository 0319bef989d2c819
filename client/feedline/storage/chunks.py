"""A chunk file: a header, an index, and one checksummed record for each element.

A chunk never changes, and its name follows from its content, so writers need no locks.
"""

import hashlib
import os
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from feedline.storage import files, records
from feedline_protocol.errors import PipelineError

_MAGIC = b"FEEDLINE"
_HEADER = struct.Struct("<8sQ8s")  # magic, version, digest
_ENTRY = struct.Struct("<QQI")  # offset, length, checksum
_NAME = re.compile(r"([0-9]{12,})-([1-9][0-9]*)-([1-9][0-9]*)-([0-9a-f]{16})\.chunk")
_MOST_AT_ONCE = 1 << 20  # bytes of neighbouring records that one system call reads


@dataclass(frozen=True, slots=True)
class Chunk:
    """What a chunk's name says: it has the elements from `start` to `stop`, in `size` bytes."""

    name: str
    start: int
    stop: int
    size: int
    digest: bytes

    @classmethod
    def named(cls, name: str) -> Self | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        start, count, size = map(int, match.groups()[:3])
        return cls(name, start, start + count, size, bytes.fromhex(match[4]))

    def is_in(self, folder: str) -> bool:
        try:
            return os.stat(os.path.join(folder, self.name)).st_size == self.size
        except FileNotFoundError:
            return False


def _checksum(record: bytes | memoryview, position: int) -> int:
    # Starting from the position catches an intact record that is in the wrong place.
    return zlib.crc32(record, (position + 1) & 0xFFFFFFFF)


def build(start: int, values: list[Any], compress: bool) -> tuple[str, list[bytes]]:
    """Return a chunk's file name and its bytes."""
    encoder = records.Encoder(compress)
    bodies: list[bytes] = []
    try:
        for value in values:
            bodies.append(encoder.record(value))
        bodies.append(encoder.class_table())
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise PipelineError(
            f"element {start + min(len(bodies), len(values) - 1)} cannot be stored: {error}. "
            "Store only arrays, plain values and objects that can be pickled."
        ) from error
    index = bytearray()
    offset = _HEADER.size + _ENTRY.size * len(bodies)
    for position, body in enumerate(bodies, start):
        index += _ENTRY.pack(offset, len(body), _checksum(body, position))
        offset += len(body)
    digest = hashlib.sha256(index).digest()[:8]
    name = f"{start:012d}-{len(values)}-{offset}-{digest.hex()}.chunk"
    return name, [_HEADER.pack(_MAGIC, files.VERSION, digest), bytes(index), *bodies]


def read(folder: str, chunk: Chunk, positions: list[int]) -> list[Any]:
    """Return the elements at `positions` of the chunk store, reading and checking only their own bytes."""
    path = f"{folder}/{chunk.name}"
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return _Reader(path, descriptor, chunk).elements(positions)
    finally:
        os.close(descriptor)


class _Reader:
    def __init__(self, path: str, descriptor: int, chunk: Chunk) -> None:
        self._path, self._descriptor, self._chunk = path, descriptor, chunk
        self._loaded: list[Any] | None = None
        if (size := os.lseek(descriptor, 0, os.SEEK_END)) != chunk.size:
            raise files.damaged(path, f"is damaged: it has {size:,} bytes instead of {chunk.size:,}")
        magic, version, digest = _HEADER.unpack(self._bytes(0, _HEADER.size))
        if magic != _MAGIC or digest != chunk.digest or not 0 < version < 1 << 8:
            raise files.damaged(path, "is damaged: its header is wrong")
        files.check_version(path, version)

    def elements(self, positions: list[int]) -> list[Any]:
        breaks = [at for at, (a, b) in enumerate(pairwise(positions), 1) if b != a + 1]
        values = []
        for first, last in pairwise([0, *breaks, len(positions)]):
            start = positions[first]
            for position, record in enumerate(self._records(start, last - first), start):
                try:
                    values.append(records.decode(record, self._classes))
                except (files.Damaged, MemoryError, OSError):
                    raise
                except Exception as error:
                    raise PipelineError(
                        f"row {position - self._chunk.start} of {self._path} cannot be rebuilt: {error}. Read it "
                        "with the Python and the modules that wrote it, or write the data again."
                    ) from error
        return values

    def _classes(self) -> list[Any]:
        if self._loaded is None:
            (table,) = self._records(self._chunk.stop, 1)
            self._loaded = records.load_classes(bytes(table))
        return self._loaded

    def _records(self, first: int, count: int) -> Iterator[memoryview]:
        index = self._bytes(_HEADER.size + _ENTRY.size * (first - self._chunk.start), _ENTRY.size * count)
        entries = list(_ENTRY.iter_unpack(index))
        end = min(entries[-1][0] + entries[-1][1], self._chunk.size)
        held, held_at = memoryview(b""), 0
        for position, (offset, length, checksum) in enumerate(entries, first):
            if not length or offset + length > self._chunk.size:
                raise self._bad_row(position)
            if offset < held_at or offset + length > held_at + len(held):
                wanted = max(length, min(end - offset, _MOST_AT_ONCE))
                held, held_at = memoryview(self._bytes(offset, wanted)), offset
            record = held[offset - held_at : offset - held_at + length]
            if _checksum(record, position) != checksum:
                raise self._bad_row(position)
            yield record

    def _bad_row(self, position: int) -> files.Damaged:
        what = "its class table" if position == self._chunk.stop else f"row {position - self._chunk.start}"
        return files.damaged(self._path, f"is damaged: {what} fails its checksum")

    def _bytes(self, offset: int, length: int) -> bytes:
        data = os.pread(self._descriptor, length, offset)
        while len(data) < length:  # One call reads at most 2 GB.
            if not (more := os.pread(self._descriptor, length - len(data), offset + len(data))):
                raise files.damaged(self._path, "is damaged: it ends early")
            data += more
        return data
