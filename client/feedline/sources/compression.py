"""Reading compressed files as streams."""

import bz2
import gzip
import io
import lzma
import os
import zlib
from typing import Any, BinaryIO, cast

from feedline_protocol.errors import PipelineError

NONE = "none"
_BY_SUFFIX = {
    ".gz": "gzip",
    ".tgz": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zlib": "zlib",
}
_INPUT_BYTES = 1 << 14


def chosen_compression(path: str, stated: str | None) -> str:
    """`stated` wins. Without it, the suffix decides."""
    if stated is None:
        return _BY_SUFFIX.get(os.path.splitext(path)[1].lower(), NONE)
    names = [NONE, *dict.fromkeys(_BY_SUFFIX.values())]
    if (name := str(stated).lower() or NONE) not in names:
        raise PipelineError(f"the compression must be one of {', '.join(names)}, not {stated!r:.80}.")
    return name


def decompressed(raw: BinaryIO, compression: str) -> io.BufferedIOBase:
    """All members of the stream. One that is cut short raises EOFError."""
    if compression == "gzip":
        return gzip.GzipFile(fileobj=raw)
    if compression == "bz2":
        return bz2.BZ2File(raw)
    if compression == "xz":
        return lzma.LZMAFile(raw)
    if compression == "zstd":
        from backports import zstd

        return cast(io.BufferedIOBase, zstd.ZstdFile(raw))
    return io.BufferedReader(_Inflater(raw), 1 << 16)


class _Inflater(io.RawIOBase):
    """The standard library has no file class for a bare zlib stream."""

    def __init__(self, raw: BinaryIO) -> None:
        self._raw, self._stream = raw, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._stream.eof:
            given = self._stream.unconsumed_tail or self._raw.read(_INPUT_BYTES)
            if data := self._stream.decompress(given, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not given and not self._stream.eof:
                raise EOFError("the compressed file ends before the end of its stream")
        return 0
