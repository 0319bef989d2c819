"""Tables in text files that are not UTF-8."""

from contextlib import suppress

from feedline.io.files import File
from feedline.io.recoding import recoded
from feedline.readers.lines import Lines
from feedline.readers.tables.rows import SHUFFLE_BUFFER

# In these, a byte below 128 always stands for its ASCII character, so rows can be found without decoding.
_LIKE_ASCII = ("utf-8", "ascii", "iso8859", "cp125", "cp437", "cp85", "koi8", "mac-")


class EncodedLines(Lines):
    shuffle_buffer = SHUFFLE_BUFFER

    def __init__(self, files: list[File], encoding: str, split_bytes: int) -> None:
        self.encoding = encoding
        #: The encoding of the bytes that the files give.
        self._codec = encoding if encoding.startswith(_LIKE_ASCII) else "utf-8"
        if self._codec != encoding:
            files = recoded(files, encoding)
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
