"""Tables in text files that are not UTF-8."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from feedline.sources.files import File
from feedline.sources.lines import Lines
from feedline.sources.tables.rows import SHUFFLE_BUFFER
from feedline_protocol.errors import PipelineError

# In these, a byte below 128 always stands for its ASCII character, so rows can be found without decoding.
_LIKE_ASCII = ("utf-8", "ascii", "iso8859", "cp125", "cp437", "cp85", "koi8", "mac-")

# A lone surrogate is not UTF-8 either, so the row that holds it fails, and no other.
codecs.register_error("feedline.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


@dataclass(frozen=True, slots=True)
class Recoded(File):
    """A file whose content is given as UTF-8. Like a compressed one, it can be read only from its start."""

    encoding: str = "utf-16"

    @property
    def compressed(self) -> bool:
        return True

    def blocks(self) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(self.encoding)("feedline.mark")
        for block in File(**_fields(self)).blocks():
            yield decoder.decode(block).encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


def _fields(file: File) -> dict[str, Any]:
    return {field.name: getattr(file, field.name) for field in fields(File)}


def codec_name(encoding: str, reader: str) -> str:
    try:
        "".encode(encoding)  # refuses codecs that are not for text
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, TypeError):
        raise PipelineError(f"{reader} does not know the encoding {encoding!r:.80}.") from None


class EncodedLines(Lines):
    shuffle_buffer = SHUFFLE_BUFFER

    def __init__(self, files: list[File], encoding: str, split_bytes: int) -> None:
        self.encoding = encoding
        #: The encoding of the bytes that the files give.
        self._codec = encoding if encoding.startswith(_LIKE_ASCII) else "utf-8"
        if self._codec != encoding:
            files = [Recoded(**_fields(file), encoding=encoding) for file in files]
        super().__init__(files, split_bytes)

    def text(self, data: bytes) -> str:
        try:
            return data.decode(self._codec)
        except UnicodeDecodeError as error:
            seen = data[max(0, error.start - 20) : error.end + 20]
            raise ValueError(
                f"{seen!r} is not {self.encoding}. If the file is in another encoding, "
                "set encoding=, such as 'cp1252'."
            ) from None

    def describe_at(self, file: File, position: int) -> str:
        return super().describe_at(file, position) + " of its text as UTF-8" * isinstance(file, Recoded)


def start_of(file: File, size: int) -> tuple[bytes, bool]:
    """About `size` bytes of whole lines, and whether that is all. Damage is left for the reading to report."""
    data = b""
    with suppress(Exception):
        for block in file.blocks():
            if len(data := data + block) > size:
                break
        else:
            return data, True
    return data[: (data.find(b"\n", size) + 1) or (data.rfind(b"\n") + 1)], False
