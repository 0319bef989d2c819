"""The base class for files of lines. It cuts a file into byte ranges, so that one file feeds all workers."""

import codecs
import io
import threading
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, ClassVar, TypeAlias

import numpy as np

from feedline.io.files import BLOCK_BYTES, File
from feedline.readers.records import SpannedRecords
from feedline.readers.text_starts import (
    CHECKED_BYTES,
    SEARCHED_BYTES,
    ends_lines_with_returns,
    problem_with,
    with_line_feeds,
)
from feedline_engine.lineage import describes_fully
from feedline_protocol.elements.columns import Values
from feedline_protocol.hashing import Indices

LONGEST_LINE = 1 << 28
_REMOTE_PARTS_AS_ONE = 16  # Remote parts are larger, since a request costs more than reading a megabyte.
_COUNTED_UP_TO = 1 << 26  # bytes of a file that are worth reading to number a line in a message

#: Changes a file's blocks so that LF ends each record. It keeps their total length, and so all positions.
Rewrite: TypeAlias = Callable[[Iterator[bytes]], Iterator[bytes]]


class Lines(SpannedRecords):
    """One record for each line. A line ends at "\\n", and belongs to the part in which it starts.

    A subclass writes `decode_span`, which gets one line with its ending. It may also override
    `holds_record` to skip lines such as blank ones, and `decode_lines` to decode many at once for speed.
    """

    shuffle_buffer = 100_000
    #: Whether a UTF-8 byte order mark is left out of the first line.
    drops_mark: bool = True
    #: Whether a file's first bytes are looked at, to refuse it or to rewrite it.
    checks_start: ClassVar[bool] = True

    def __init__(self, files: list[File], split_bytes: int = BLOCK_BYTES) -> None:
        self._split_bytes = split_bytes
        self._rewrites: dict[File, Rewrite | None] = {}
        super().__init__(files)

    def decode_lines(self, data: bytes, file: File, first: int) -> tuple[Indices, Values]:
        """Return the positions and values of the records in whole lines, which start at position `first`."""
        spans = self._spans(data)
        records: list[Any] = []
        for start, length in zip(*spans.T.tolist(), strict=True):
            try:
                records.append(self.decode_span(data[start : start + length], file, first + start))
            except Exception as error:
                records.append(error)
        return first + spans[:, 0], records

    def record_starts(self, data: bytes) -> Indices:
        """Return where each line starts in `data`. Override this if a record can take several lines."""
        return line_starts(data)

    def holds_record(self, data: bytes, starts: Indices) -> Any:
        """Return a mask or slice of `starts` that chooses the lines that are records."""
        return slice(None)

    def _spans(self, data: bytes) -> Indices:
        starts = self.record_starts(data)
        spans = np.stack([starts, np.diff(starts, append=len(data))], axis=1)
        return np.asarray(spans[self.holds_record(data, starts)])

    def _part_bytes(self, file: File) -> int:
        return self._split_bytes * (_REMOTE_PARTS_AS_ONE if file.remote else 1)

    def part_count(self, file: File) -> int:
        return -(-file.size // self._part_bytes(file)) if file.seekable else 1

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, Values]]:
        for data, first in self.whole_lines(file, part):
            positions, values = self.decode_lines(data, file, first)
            if len(positions):
                yield positions, values

    def find_spans(self, file: File, part: int) -> Indices:
        spans = [np.empty((0, 2), np.int64)]
        end = part * self._part_bytes(file)
        try:
            for data, first in self.whole_lines(file, part):
                spans.append(self._spans(data) + np.array([first, 0]))
                end = first + len(data)
        except ValueError:
            spans.append(np.array([[end, ~part]]))  # A negative length marks a part that failed.
        return np.concatenate(spans)

    def whole_lines(self, file: File, part: int) -> Iterator[tuple[bytes, int]]:
        """Yield a part's content in runs of whole lines, each with its position."""
        for data, first in self._range(file, part) if file.seekable else self._stream(file):
            if first == 0 and self.drops_mark and data.startswith(codecs.BOM_UTF8):
                data, first = data[len(codecs.BOM_UTF8) :], len(codecs.BOM_UTF8)
            if data:
                yield data, first

    def rewrite_for(self, start: bytes) -> Rewrite | None:
        """Return the rewrite, if any, that a file with this start needs. Such a file is not cut into parts."""
        return with_line_feeds if ends_lines_with_returns(start) else None

    def decode_stored(self, data: bytes, file: File, position: int) -> Any:
        if not data.endswith(b"\n") and self.checks_start and (rewrite := self._rewrite_of(file)):
            data = self.rewritten_span(data, rewrite)
        return self.decode_span(data, file, position)

    def _rewrite_of(self, file: File) -> Rewrite | None:
        if file not in self._rewrites:
            with file.open_raw() as raw:
                self._rewrites[file] = self.rewrite_for(first_bytes(raw))
        return self._rewrites[file]

    def rewritten_span(self, data: bytes, rewrite: Rewrite) -> bytes:
        return b"".join(rewrite(iter([data])))

    def blocks(self, file: File) -> Iterator[bytes]:
        """Yield a file's content as lines, in blocks. Raise a ValueError if it is not text."""
        blocks = file.blocks()
        if self.checks_start and (first := next(blocks, None)) is not None:
            blocks = chain([first], blocks)
            if rewrite := self._checked(first_bytes(io.BytesIO(first)), file):
                blocks = rewrite(blocks)
        yield from blocks

    def _checked(self, start: bytes, file: File) -> Rewrite | None:
        if problem := problem_with(start, file):
            raise ValueError(f"the file {problem}")
        return self.rewrite_for(start)

    def _range(self, file: File, part: int) -> Iterator[tuple[bytes, int]]:
        start = part * self._part_bytes(file)
        stop = start + self._part_bytes(file)
        if self.checks_start:
            if file.remote and not start:
                file = file.with_head(CHECKED_BYTES)
            with file.open_raw(until=0) as raw:
                first_line = first_bytes(raw)
            if problem_with(first_line, file) or self.rewrite_for(first_line):
                if not start:  # The first part stands for the whole file.
                    yield from self._stream(file)
                return
        with file.open_raw(until=stop) as raw:
            raw.seek(max(0, start - 1))
            if start:
                raw.readline(stop - start + 1)
            while (first := raw.tell()) < stop and (data := raw.read(min(BLOCK_BYTES, stop - first))):
                if not data.endswith(b"\n"):
                    rest = raw.readline(LONGEST_LINE)
                    if len(rest) == LONGEST_LINE:
                        yield data[: data.rfind(b"\n") + 1], first
                        raise _too_long(first + data.rfind(b"\n") + 1)
                    data += rest
                yield data, first

    def _stream(self, file: File) -> Iterator[tuple[bytes, int]]:
        unfinished: list[bytes] = []
        first = 0
        for block in self.blocks(file):
            if end := block.rfind(b"\n") + 1:
                data, unfinished = b"".join([*unfinished, block[:end]]), []
                yield data, first
                first += len(data)
            unfinished.append(block[end:])
            if sum(map(len, unfinished)) > LONGEST_LINE:
                raise _too_long(first)
        yield b"".join(unfinished), first

    def describe_at(self, file: File, position: int) -> str:
        place = super().describe_at(file, position)
        if file.encoding:
            place = f"{place} of its text as UTF-8"
        if position > _COUNTED_UP_TO and not describes_fully.get():
            return place
        try:
            before = _LINE_COUNTER.lines_before(file, position, self.blocks)
        except (OSError, ValueError):
            return place
        return f"{file.path}, line {before + 1} ({place.removeprefix(f'{file.path}, ')})"


class _LineCounter(threading.local):
    """Keeps its place in the last file, so that describing many of its lines in order reads it once."""

    _file: File | None = None
    _start = 0

    def lines_before(self, file: File, position: int, read: Callable[[File], Iterator[bytes]]) -> int:
        if file != self._file or position < self._start:
            self._blocks, self._block, self._start, self._lines = read(file), b"", 0, 0
        self._file = None  # A read that fails leaves nothing to go on from.
        while position > self._start + len(self._block) and (block := next(self._blocks, None)) is not None:
            self._start, self._lines = self._start + len(self._block), self._lines + self._block.count(b"\n")
            self._block = block
        self._file = file
        return self._lines + self._block.count(b"\n", 0, position - self._start)


_LINE_COUNTER = _LineCounter()


def first_bytes(stream: Any) -> bytes:
    """Read enough of a file's start to judge it."""
    start: bytes = stream.read(CHECKED_BYTES)
    return start if b"\n" in start else start + stream.read(SEARCHED_BYTES - CHECKED_BYTES)


def line_starts(data: bytes) -> Indices:
    ends = np.flatnonzero(np.frombuffer(data, np.uint8, len(data) - 1) == ord("\n"))
    return np.append(0, ends + 1)


def _too_long(position: int) -> ValueError:
    return ValueError(
        f"the line at byte {position} is over the limit of {LONGEST_LINE:,} bytes. Is this a text file?"
    )
