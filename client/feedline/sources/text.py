"""Lines of text."""

import codecs
import io
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from feedline.annotations import PathNames
from feedline.dataset import Dataset
from feedline.sources.files import BLOCK_BYTES, File, find_files
from feedline.sources.lines import LONGEST_LINE, Lines
from feedline.sources.records import FileRecords
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices
from feedline_protocol.specs import TensorSpec

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_LINES_AT_ONCE = 4096
_SAMPLE_BYTES = 1 << 16


class TextLines(Lines):
    def __init__(self, files: list[File], encoding: str, split_bytes: int = BLOCK_BYTES) -> None:
        self.encoding = encoding
        self.drops_mark = encoding == "utf-8"
        super().__init__(files, split_bytes)

    def decode_lines(self, data: bytes, file: File, positions: Indices) -> tuple[Indices, list[Any]]:
        data = (data.replace(b"\r\n", b"\n") if b"\r" in data else data).removesuffix(b"\n")
        try:
            return positions, data.decode(self.encoding).split("\n")
        except UnicodeDecodeError:
            return positions, list(map(self._decode, data.split(b"\n")))

    def decode_span(self, data: bytes, file: File, position: int) -> str:
        line = self._decode(data[:-2] if data.endswith(b"\r\n") else data.removesuffix(b"\n"))
        if isinstance(line, Exception):
            raise line
        return line

    def _decode(self, line: bytes) -> str | Exception:
        try:
            return line.decode(self.encoding)
        except UnicodeDecodeError as error:
            return ValueError(f"{error}. If the file is not {self.encoding}, set encoding=.")

    def spec(self) -> TensorSpec:
        return TensorSpec((), object)


class WideTextLines(FileRecords):
    """Text in an encoding in which a line's end cannot be found from its bytes, such as UTF-16."""

    unit = "line"
    shuffle_buffer = Lines.shuffle_buffer

    def __init__(self, files: list[File], encoding: str) -> None:
        self.encoding = encoding
        super().__init__(files)

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, list[Any]]]:
        with file.open() as stream:
            text, number = io.TextIOWrapper(stream, self.encoding, newline="\n"), 1  # type: ignore[type-var]
            while lines := list(islice(iter(lambda: text.readline(LONGEST_LINE), ""), _LINES_AT_ONCE)):
                if max(map(len, lines)) == LONGEST_LINE:
                    raise ValueError(f"a line is over the limit of {LONGEST_LINE:,} characters")
                stripped = [line[:-2] if line.endswith("\r\n") else line.removesuffix("\n") for line in lines]
                yield np.arange(number, number + len(lines)), stripped
                number += len(lines)

    def spec(self) -> TensorSpec:
        return TensorSpec((), object)


def read_text(
    path: PathNames,
    encoding: str = "utf-8",
    *,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Dataset:
    """Each line of the files, as `str` without its line ending."""
    try:
        codec = codecs.lookup(encoding).name.removesuffix("-sig")
        narrow = "\n".encode(codec) == b"\n" and not codec.startswith(("iso2022", "utf-7", "hz"))
    except (LookupError, TypeError):
        raise PipelineError(f"read_text does not know the encoding {encoding!r:.80}.") from None
    files = find_files(path, "read_text", compression, storage_options)
    if narrow:
        refuse_misleading_start(files[0], "Set encoding='utf-16'.")
    source = TextLines(files, codec) if narrow else WideTextLines(files, codec)
    return Dataset.from_source(source, name=name or "read_text")


def refuse_misleading_start(file: File, utf16_advice: str) -> None:
    """Refuse the two kinds of text file whose lines would be misread without any error."""
    try:
        with file.open() as stream:
            start = stream.read1(_SAMPLE_BYTES)
    except Exception:  # reading it will give that error in its place
        return
    if start.startswith(_WIDE_MARKS):
        raise PipelineError(f"{file.path} starts with the byte order mark of UTF-16. {utf16_advice}")
    if b"\n" not in start and start.rstrip(b"\r").count(b"\r"):
        raise PipelineError(
            f"the lines of {file.path} end in CR alone. Save it with LF or CRLF line endings."
        )
