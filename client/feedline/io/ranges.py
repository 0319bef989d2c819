"""Reads a remote file by range requests.

fsspec's read-ahead caches have one block size, which is too small for a scan or too large for a footer, and cannot
be told where to stop.
"""

import io
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from feedline.io.downloads import BLOCK_BYTES
from feedline.io.stores import RemoteError, Store, Version

BUFFER_BYTES = 1 << 13  # Python's default buffer is 128 KiB from 3.14 on, which small reads would all fetch.
_LEAST_BYTES = 1 << 16  # A smaller request is no quicker.
_QUICK_GROWTH_BYTES = 1 << 21
_MOST_AHEAD_BYTES = 1 << 23
_BACKGROUND_AFTER_BYTES = 1 << 22


class RangeReader(io.RawIOBase):
    """A seekable file whose requests grow while reading goes on in order, but do not reach past `until`."""

    def __init__(
        self, store: Store, path: str, version: Version, stamp: object, head: bytes, until: int
    ) -> None:
        self._store, self._path, self._version, self._stamp = store, path, version, stamp
        self._size, self._until, self._position = version.size, until, 0
        self._head, self._head_is_checked = head, store.downloads.enabled
        self._start, self._data = 0, b""  # the bytes that were fetched last
        self._run_start = 0  # where reading in order began
        self._pool = ThreadPoolExecutor(1)
        self._prefetched: Future[tuple[int, bytes]] | None = None  # the bytes that follow

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(f"cannot seek to byte {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        at = self._position
        if at >= self._size or not len(buffer):
            return 0
        if not self._start <= at < self._start + len(self._data):
            if at < len(self._head):
                self._start, self._data = self._from_head()
            else:
                self._start, self._data = self._next(at, len(buffer))
        part = memoryview(self._data)[at - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _from_head(self) -> tuple[int, bytes]:
        if not self._head_is_checked:
            self._store.check(self._path, self._version)
        self._head_is_checked, self._prefetched = True, None
        return 0, self._head

    def _next(self, start: int, wanted: int) -> tuple[int, bytes]:
        prefetched, self._prefetched = self._prefetched, None
        if start != self._start + len(self._data):
            self._run_start, prefetched = start, None
        run = start - self._run_start
        ahead = max(_LEAST_BYTES, min(run, _QUICK_GROWTH_BYTES), min(run // 4, _MOST_AHEAD_BYTES))
        if start < self._until:
            # A BufferedReader asks for the last block of a long read separately.
            end = max(start + wanted, min(start + max(ahead, wanted + BUFFER_BYTES), self._until))
        elif self._until:  # The last record may reach far past `until`, so these requests grow too.
            end = start + max(wanted, min(ahead, start - max(self._until, self._run_start)))
        else:
            end = start + wanted
        first, data = prefetched.result() if prefetched else self._fetch(start, min(end, self._size))
        end = first + len(data)
        if run >= _BACKGROUND_AFTER_BYTES and end < self._until:
            self._prefetched = self._pool.submit(self._fetch, end, min(end + ahead, self._until))
        return first, data

    def _fetch(self, start: int, end: int) -> tuple[int, bytes]:
        """Return some bytes that include the one at `start`, and where they begin."""
        if (downloads := self._store.downloads).enabled:
            first = start - start % BLOCK_BYTES
            last = min(first + BLOCK_BYTES, self._size)
            block = downloads.block(
                self._stamp, first // BLOCK_BYTES, last - first, partial(self._exactly, first, last)
            )
            if block is not None:
                return first, block
        return self._request(start, end)

    def _exactly(self, start: int, end: int) -> bytes:
        parts = []
        while start < end:
            first, data = self._request(start, end)
            parts.append(data[start - first : end - first])
            start += len(parts[-1])
        return b"".join(parts)

    def _request(self, start: int, end: int) -> tuple[int, bytes]:
        data = self._store.read(self._path, self._version, start, end)
        if len(data) == self._size > end - start:  # The server has ignored the range.
            self._store.downloads.note_whole_files()
            if self._store.downloads.enabled:
                self._store.downloads.keep_file(self._stamp, data)
            return 0, data
        if not 0 < len(data) <= end - start:
            raise RemoteError(
                f"{self._store.name(self._path)} gave {len(data):,} bytes for a range of {end - start:,}. "
                "If it has changed since it was listed, make the dataset again."
            )
        return start, data

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._data, self._prefetched = b"", None
        super().close()
