"""Reads a remote file by range requests. It imports fsspec, so it is loaded only when a URL is opened."""

import io
from concurrent.futures import Future, ThreadPoolExecutor

from fsspec.spec import AbstractBufferedFile

from feedline.io.stores import RemoteError, Store, content_tag

_LEAST_BYTES = 1 << 16  # a smaller request is no quicker
_QUICK_GROWTH_BYTES = 1 << 21
_MOST_AHEAD_BYTES = 1 << 23
_BACKGROUND_AFTER_BYTES = 1 << 25  # more than a split of a file, whose reader would stop short


class RangeReader(AbstractBufferedFile):  # type: ignore[misc]
    """A seekable file on fsspec's read-ahead cache, whose requests grow while reading goes on in order.

    fsspec's caches have one block size, which is either too small for a scan or too large for a footer.
    """

    def __init__(self, store: Store, path: str, size: int, version: int | str) -> None:
        self._store, self._path, self._version = store, path, version
        self._checked = False
        self._run_start = self._run_end = 0  # the bytes that have been fetched in order
        self._whole = b""  # the file, if its server ignores ranges
        self._pool = ThreadPoolExecutor(1)
        self._prefetched: Future[bytes] | None = None  # the bytes from `_run_end` on
        # A BufferedReader asks for the last block of a long read separately, so that much is always added.
        super().__init__(
            None, store.name(path), "rb", io.DEFAULT_BUFFER_SIZE, cache_type="readahead", size=size
        )

    def _fetch_range(self, start: int, end: int) -> bytes:
        """Return at least that range. The cache keeps all that is returned."""
        prefetched, self._prefetched = self._prefetched, None
        if start != self._run_end:
            self._run_start, prefetched = start, None
        run = start - self._run_start
        ahead = max(_LEAST_BYTES, min(run, _QUICK_GROWTH_BYTES), min(run // 4, _MOST_AHEAD_BYTES))
        data = prefetched.result() if prefetched else b""
        if start + len(data) < end:
            data += self._request(start + len(data), max(end, start + ahead))
        self._run_end = start + len(data)
        if run >= _BACKGROUND_AFTER_BYTES and self._run_end < self.size:
            self._prefetched = self._pool.submit(self._request, self._run_end, self._run_end + ahead)
        return data

    def _request(self, start: int, end: int) -> bytes:
        if not self._checked:
            now = self._store.request("info", self._path)
            if now.get("size") != self.size or content_tag(now) not in ("", self._version):
                raise self._changed()
            self._checked = True
        end = min(end, self.size)
        data: bytes = self._whole or self._store.request("cat_file", self._path, start=start, end=end)
        if len(data) == self.size:
            self._whole = data
            return data[start:end]
        if len(data) != end - start:
            raise self._changed()
        return data

    def _changed(self) -> RemoteError:
        return RemoteError(f"{self.path} has changed since it was listed. Make the dataset again.")

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._whole, self._prefetched = b"", None
        super().close()
