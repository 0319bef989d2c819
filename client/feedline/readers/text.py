"""`read_text`, and the decoding and first checks that it shares with `read_csv` and `read_jsonl`."""

import codecs
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.dataset import Dataset
from feedline.io.files import BLOCK_BYTES, File, PathName, PathNames
from feedline.readers.finding import find_files, remote_access
from feedline.readers.lines import Lines, line_starts
from feedline.readers.text_starts import CHECKED_BYTES, problem_with
from feedline_protocol.elements.columns import Columns, Values
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.elements.strings import Strings
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices


class EncodedLines(Lines):
    """Lines of text. Files in which records cannot be found without decoding are read as UTF-8 streams."""

    def __init__(self, files: list[File], encoding: str, split_bytes: int = BLOCK_BYTES) -> None:
        self.encoding = encoding
        #: The encoding of the bytes that the files give.
        self._codec = encoding if self.can_scan(encoding) else "utf-8"
        if self._codec != encoding:
            files = [replace(file, encoding=encoding) for file in files]
        super().__init__(files, split_bytes)

    @staticmethod
    def can_scan(encoding: str) -> bool:
        """Whether records can be found in the bytes: here, whether each byte below 128 is always ASCII."""
        return encoding.startswith(("utf-8", "ascii", "iso8859", "cp125", "cp437", "cp85", "koi8", "mac-"))

    def text(self, data: bytes) -> str:
        try:
            return data.decode(self._codec)
        except UnicodeDecodeError as error:
            seen = data[max(0, error.start - 20) : error.end + 20]
            raise ValueError(
                f"{seen!r} is not {self.encoding}. If the file is in another encoding, "
                "set encoding=, such as 'cp1252'."
            ) from None


class TextLines(EncodedLines):
    def __init__(self, files: list[File], encoding: str, split_bytes: int = BLOCK_BYTES) -> None:
        super().__init__(files, encoding, split_bytes)
        self.drops_mark = self._codec == "utf-8"

    @staticmethod
    def can_scan(encoding: str) -> bool:
        # Only newlines need to be found, which is also possible in Shift JIS and the like.
        return "\n".encode(encoding) == b"\n" and not encoding.startswith(("iso2022", "utf-7", "hz"))

    def decode_lines(self, data: bytes, file: File, first: int) -> tuple[Indices, Values]:
        starts = line_starts(data)
        lines = data.replace(b"\r\n", b"\n") if b"\r" in data else data
        try:
            if self._codec != "utf-8" or b"\0" in lines:
                return first + starts, lines.removesuffix(b"\n").decode(self._codec).split("\n")
            if not lines.isascii():
                lines.decode()  # This only validates the text, which travels as bytes.
        except UnicodeDecodeError:
            return super().decode_lines(data, file, first)
        terminated = lines.replace(b"\n", b"\0") + (b"" if lines.endswith(b"\n") else b"\0")
        bounds = np.append(starts if lines is data else line_starts(lines), len(terminated))
        return first + starts, Columns(len(starts), Strings.over("terminated", terminated, bounds))

    def decode_span(self, data: bytes, file: File, position: int) -> str:
        return self.text(data[:-2] if data.endswith(b"\r\n") else data.removesuffix(b"\n"))

    def spec(self) -> TensorSpec:
        return TensorSpec((), object)


def read_text(
    path: PathNames,
    encoding: str = "utf-8",
    *,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
    name: str | None = None,
) -> Dataset:
    """Read each line of text files, as a `str` without its line ending.

    A line ends at LF or CRLF, or at CR in a file that has only those. Blank lines are kept, and a
    byte order mark is dropped.

    Args:
        path: A file, glob, folder or URL, or a list of them.
        encoding: The name of a Python codec. A line that does not decode fails alone.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"`, `"zlib"` or `"none"`. The default goes by the suffix.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
        name: The operator's name in errors and statistics.

    Examples:
        >>> with open("poem.txt", "w") as file:
        ...     print("one", "two", sep="\\n", file=file)
        >>> list(fl.read_text("poem.txt"))
        ['one', 'two']
    """
    codec = codec_name(encoding, "read_text")
    files = find_files(path, "read_text", compression, remote_access(storage_options, cache_dir, cache_size))
    if TextLines.can_scan(codec):
        refuse_misleading_start(files[0])
    return Dataset.from_source(TextLines(files, codec), name=name or "read_text")


def codec_name(encoding: str, reader: str) -> str:
    try:
        "".encode(encoding)  # This refuses codecs that are not for text.
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, TypeError):
        raise PipelineError(f"{reader} does not know the encoding {encoding!r:.80}.") from None


def refuse_misleading_start(file: File) -> None:
    """Refuse a file whose lines would be misread, with no error or with one that hides the cause."""
    start = b""
    # Damage is ignored here, because reading the file reports it in its place.
    with suppress(Exception), file.open(until=CHECKED_BYTES) as stream:
        start = stream.read(CHECKED_BYTES)
    if problem := problem_with(start, file):
        raise PipelineError(f"{file.path} {problem}")
