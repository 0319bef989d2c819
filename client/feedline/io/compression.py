"""Reading compressed files as streams, and telling a file's kind from its first bytes."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from feedline_protocol.errors import PipelineError

NONE = "none"
_BY_SUFFIX = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".tgz": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zlib": "zlib",
}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zlib": zlib.decompressobj,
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
    if compression == "zstd":
        from backports import zstd

        return cast(io.BufferedIOBase, zstd.ZstdFile(raw))
    return io.BufferedReader(_Members(raw, _DECOMPRESSORS[compression]), 1 << 16)


class _Members(io.RawIOBase):
    """The standard library has no file class for zlib, and its others take a damaged member for the end."""

    def __init__(self, raw: BinaryIO, make: Callable[[], Any]) -> None:
        self._raw, self._make, self._stream = raw, make, make()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._stream.eof:
                if not (given := self._next_member()):
                    return 0
                self._stream = self._make()
            elif getattr(self._stream, "needs_input", True):
                given = getattr(self._stream, "unconsumed_tail", b"") or self._raw.read(_INPUT_BYTES)
            else:
                given = None
            if data := self._stream.decompress(given or b"", len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if given == b"" and not self._stream.eof:
                raise EOFError("the compressed file ends before the end of its stream")

    def _next_member(self) -> bytes | None:
        """Its first bytes, after any padding of zeros."""
        given: bytes = self._stream.unused_data
        while not (given := given.lstrip(b"\0")):
            if not (given := self._raw.read(_INPUT_BYTES)):
                return None
        return given


_COMPRESSED = "is compressed with {0}, but its name does not say so. Set compression='{0}'."
_PROBLEMS = {
    rb"\x1f\x8b\x08": _COMPRESSED.format("gzip"),
    rb"\x28\xb5\x2f\xfd": _COMPRESSED.format("zstd"),
    rb"BZh[1-9]1AY&SY": _COMPRESSED.format("bz2"),
    rb"\xfd7zXZ\x00": _COMPRESSED.format("xz"),
    rb"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as CSV.",
    rb"\xd0\xcf\x11\xe0\xa1\xb1": "is an Office document. Save it as CSV or text.",
    rb"PAR1\x15": "is a Parquet file. Use read_parquet.",
}


def other_kind(start: bytes) -> str | None:
    """What such a file is and what to do, worded to follow its name."""
    return next((problem for pattern, problem in _PROBLEMS.items() if re.match(pattern, start)), None)
