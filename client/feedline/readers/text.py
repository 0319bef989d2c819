"""Lines of text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.dataset import Dataset
from feedline.io.compression import other_kind
from feedline.io.files import BLOCK_BYTES, File, PathNames, find_files
from feedline.io.recoding import codec_name, recoded
from feedline.readers.lines import UTF16_PROBLEM, Lines, is_utf16, line_starts
from feedline_protocol.elements.columns import Columns, Values
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.elements.strings import Strings
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices

_SAMPLE_BYTES = 1 << 16


class TextLines(Lines):
    def __init__(self, files: list[File], encoding: str, split_bytes: int = BLOCK_BYTES) -> None:
        self.encoding = encoding
        #: The encoding of the bytes that the files give.
        self._codec = encoding if _is_narrow(encoding) else "utf-8"
        self.drops_mark = self._codec == "utf-8"
        super().__init__(files if self._codec == encoding else recoded(files, encoding), split_bytes)

    def decode_lines(self, data: bytes, file: File, positions: Indices) -> tuple[Indices, Values]:
        starts = positions - positions[0]
        if b"\r" in data:
            starts = line_starts(data := data.replace(b"\r\n", b"\n"))
        if self._codec == "utf-8" and b"\0" not in data and _is_utf8(data):
            data = data.replace(b"\n", b"\0") + (b"" if data.endswith(b"\n") else b"\0")
            return positions, Columns(
                len(starts), Strings.over("terminated", data, np.append(starts, len(data)))
            )
        data = data.removesuffix(b"\n")
        try:
            return positions, data.decode(self._codec).split("\n")
        except UnicodeDecodeError:
            return positions, list(map(self._decode, data.split(b"\n")))

    def decode_span(self, data: bytes, file: File, position: int) -> str:
        line = self._decode(data[:-2] if data.endswith(b"\r\n") else data.removesuffix(b"\n"))
        if isinstance(line, Exception):
            raise line
        return line

    def _decode(self, line: bytes) -> str | Exception:
        try:
            return line.decode(self._codec)
        except UnicodeDecodeError as error:
            return ValueError(f"{error}. If the file is not {self.encoding}, set encoding=.")

    def spec(self) -> TensorSpec:
        return TensorSpec((), object)


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _is_narrow(codec: str) -> bool:
    return "\n".encode(codec) == b"\n" and not codec.startswith(("iso2022", "utf-7", "hz"))


def read_text(
    path: PathNames,
    encoding: str = "utf-8",
    *,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Dataset:
    """Each line of the files, as `str` without its line ending."""
    codec = codec_name(encoding, "read_text")
    files = find_files(path, "read_text", compression, storage_options)
    if _is_narrow(codec):
        refuse_misleading_start(files[0])
    return Dataset.from_source(TextLines(files, codec), name=name or "read_text")


def refuse_misleading_start(file: File) -> None:
    """Refuse a file whose lines would be misread, with no error or with one that hides the cause."""
    try:
        with file.open() as stream:
            start = stream.read1(_SAMPLE_BYTES)
    except Exception:  # reading it will give that error in its place
        return
    if problem := other_kind(start):
        raise PipelineError(f"{file.path} {problem}")
    if is_utf16(start):
        raise PipelineError(f"{file.path} {UTF16_PROBLEM}")
    if b"\n" not in start and start.rstrip(b"\r").count(b"\r"):
        raise PipelineError(
            f"the lines of {file.path} end in CR alone. Save it with LF or CRLF line endings."
        )
