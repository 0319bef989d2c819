"""A file's content as a stream for many small reads."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from feedline.sources.files import File

_BUFFER_BYTES = 1 << 15


@contextmanager
def open_content(file: File, position: int = 0) -> Iterator[io.BufferedReader]:
    """A read fails only if its own bytes are damaged. Only a plain file can be opened at a position."""
    with file.open() as stream:
        if position:
            stream.seek(position)
        if isinstance(stream, io.BufferedReader) and not (file.compressed or file.remote):
            yield io.BufferedReader(stream.raw, _BUFFER_BYTES)
        else:
            yield io.BufferedReader(_Piecewise(stream), _BUFFER_BYTES)


class _Piecewise(io.RawIOBase):
    """A decompressor's own `read` is slow to call, and drops what it had when it meets damage."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto1(buffer)
