"""Chooses a file's compression, and reads a compressed file as a stream."""

import bz2
import gzip
import io
import lzma
import sys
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
    """Return the compression that the user stated, or else the one that the path's suffix implies."""
    if stated is None:
        return _BY_SUFFIX.get(path[path.rfind(".") :].lower(), NONE)
    names = [NONE, *dict.fromkeys(_BY_SUFFIX.values())]
    if (name := str(stated).lower() or NONE) not in names:
        raise PipelineError(f"the compression must be one of {', '.join(names)}, not {stated!r:.80}.")
    return name


def decompressed(raw: BinaryIO, compression: str) -> io.BufferedIOBase:
    """Return the content of all members of `raw`. Reading a member that is cut short raises EOFError."""
    if compression == "gzip":
        return gzip.GzipFile(fileobj=raw)
    if compression == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        # `zstd --long=31` writes a larger window than the decoder accepts by default.
        widest: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
        return cast(io.BufferedIOBase, zstd.ZstdFile(raw, options=widest))
    return io.BufferedReader(_Members(raw, _DECOMPRESSORS[compression]), 1 << 16)


class _Members(io.RawIOBase):
    """Decompresses members in turn. `BZ2File` and `LZMAFile` would take a damaged one for the file's end."""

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
        """Return the next member's first bytes, after any padding of zeros, or None at the end."""
        given: bytes = self._stream.unused_data
        while not (given := given.lstrip(b"\0")):
            if not (given := self._raw.read(_INPUT_BYTES)):
                return None
        return given
