"""Lines of text files. Each file is cut into byte ranges, so that one large file feeds all workers."""

import codecs
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Self

import numpy as np

from feedline.annotations import PathNames
from feedline.dataset import Dataset
from feedline.sources.files import File, find_files
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices
from feedline_protocol.source import SplitSource
from feedline_protocol.specs import TensorSpec

SPLIT_BYTES = 1 << 20
LONGEST_LINE = 1 << 28
_OFFSET_BITS = 42  # a record's number is its file's, and then its offset


class Lines(SplitSource):
    """A split has the lines that start in it."""

    frozen = True

    def __init__(self, files: list[File], encoding: str, split_bytes: int = SPLIT_BYTES) -> None:
        self._files, self._encoding, self._split_bytes = files, encoding, split_bytes
        self._first_splits = [0, *accumulate(-(-file.size // split_bytes) for file in files)]

    def current(self) -> Self:
        files = [file.current() for file in self._files]
        return self if files == self._files else type(self)(files, self._encoding, self._split_bytes)

    def __fingerprint__(self) -> Any:
        return [(file.path, file.size, file.version) for file in self.current()._files], self._encoding

    def split_count(self) -> int:
        return self._first_splits[-1]

    def read_split(self, split: int) -> Iterator[tuple[Indices, list[Any]]]:
        number = bisect_right(self._first_splits, split) - 1
        start = (split - self._first_splits[number]) * self._split_bytes
        stop = start + self._split_bytes
        with self._files[number].open() as file:
            if start:
                file.seek(start - 1)
                file.readline(stop - start + 1)
            elif self._encoding == "utf-8" and file.read(3) != codecs.BOM_UTF8:
                file.seek(0)
            first = file.tell()
            data = file.read(max(stop - first, 0 if start else 1))
            if data and not data.endswith(b"\n"):
                data += file.readline(LONGEST_LINE)
                if len(data) >= LONGEST_LINE:
                    raise ValueError(f"a line is longer than the limit of {LONGEST_LINE:,} bytes")
        if data:
            ends = np.flatnonzero(np.frombuffer(data, np.uint8, len(data) - 1) == ord("\n"))
            yield (number << _OFFSET_BITS) + first + np.append(0, ends + 1), self._decode(data)

    def _decode(self, data: bytes) -> list[Any]:
        data = (data.replace(b"\r\n", b"\n") if b"\r" in data else data).removesuffix(b"\n")
        try:
            return list(data.decode(self._encoding).split("\n"))
        except UnicodeDecodeError:
            return list(map(self._decode_line, data.split(b"\n")))

    def _decode_line(self, line: bytes) -> str | Exception:
        try:
            return line.decode(self._encoding)
        except UnicodeDecodeError as error:
            return ValueError(f"{error}. If the file is not {self._encoding}, set encoding=.")

    def describe(self, number: int) -> str:
        return f"{self._files[number >> _OFFSET_BITS].path}, byte {number & (1 << _OFFSET_BITS) - 1}"

    def describe_split(self, split: int) -> str:
        return self._files[bisect_right(self._first_splits, split) - 1].path

    def spec(self) -> TensorSpec:
        return TensorSpec((), object)


def read_text(path: PathNames, encoding: str = "utf-8", *, name: str | None = None) -> Dataset:
    """Each line of the files, as `str` without its line ending."""
    try:
        codec = codecs.lookup(encoding).name
    except LookupError:
        raise PipelineError(f"read_text does not know the encoding {encoding!r:.80}.") from None
    return Dataset.from_source(Lines(find_files(path, "read_text"), codec), name=name or "read_text")
