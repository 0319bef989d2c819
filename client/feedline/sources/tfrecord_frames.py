"""TFRecord's framing: a length, the length's checksum, the data, and the data's checksum."""

import os
import struct
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np

from feedline.extras import require
from feedline_protocol.hashing import Indices

HEADER = 12
FRAME = 16  # bytes of a record that are not its data
LONGEST_RECORD = 1 << 30
_WALKED_AT_ONCE = 1 << 17
_SKIPPED_FROM = 1 << 13  # bytes of data that are cheaper to seek past than to read
_LOST = "The rest of the file cannot be read."


class BrokenFrame(ValueError):
    """Damage after which the next record cannot be found."""


@cache
def crc32c() -> Callable[[bytes], int]:
    """The checksum function, imported on first use because it is an extra."""
    require("tfrecord", "google_crc32c")
    from google_crc32c import value

    function: Callable[[bytes], int] = value
    return function


def masked(crc: Any) -> Any:
    """A checksum as it is stored. Takes an int or an array."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@lru_cache(1 << 14)  # small records have few lengths, so most headers are checked by one look-up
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


def decode(frame: bytes) -> bytes:
    length = length_in(frame[:HEADER])
    if len(frame) < length + FRAME:
        raise _cut(length)
    data = frame[HEADER:-4]
    if masked(crc32c()(data)) != int.from_bytes(frame[-4:], "little"):
        raise _damaged(length)
    return data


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


def spans(descriptor: int, starts: list[int], end: int) -> Indices:
    """What `walk` found as rows of (position, length). Of a broken frame, only the header is kept."""
    found = np.stack([np.array(starts, np.int64), np.diff([*starts, end])], axis=1)
    if starts:
        try:
            whole = length_in(os.pread(descriptor, HEADER, starts[-1])) + FRAME == found[-1, 1]
        except BrokenFrame:
            whole = False
        if not whole:
            found[-1, 1] = min(HEADER, found[-1, 1])
    return found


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
        except Exception as error:  # the records before it are still good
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
