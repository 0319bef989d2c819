"""Keeps blocks of remote files on local disk, one copy for all processes, within a size limit.

fsspec's caches have no limit on their size, and no lock between processes.
"""

import fcntl
import hashlib
import os
import secrets
import shutil
import struct
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from feedline_engine.process.machine import cache_folder

BLOCK_BYTES = 1 << 22
SUBFOLDER = "feedline-downloads-1"  # The number is the format's version.
_LOCKS = "locks"  # This file also holds the blocks' total size.
_CHECKSUM_BYTES = 4
_SCAN_EVERY = 30  # seconds, while the cache is full


class Downloads:
    """The blocks that one reader's call has fetched. With no `folder`, none are kept.

    A full cache makes room only by deleting blocks that nobody has used since this object was made. An epoch that
    is larger than the cache then hits the same blocks each time, where plain LRU eviction would give it no hits.
    """

    def __init__(self, folder: str | None = None, limit: int | None = None) -> None:
        self._folder = Path(folder, SUBFOLDER) if folder else None
        self._limit, self._began, self._prefix = limit, time.time(), ""
        self._is_original, self._full_until = True, 0.0
        #: Whether the server sends a whole file for any range.
        self.whole_files = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_original": False, "_full_until": 0.0}

    @property
    def enabled(self) -> bool:
        return self._folder is not None

    def note_whole_files(self) -> None:
        """Record that the server ignores ranges.

        Each split would then fetch its whole file. So with no folder, blocks are kept until the dataset is gone.
        """
        self.whole_files = True
        if self._is_original and not self.enabled:
            with suppress(OSError):
                self._folder, self._prefix = cache_folder() / SUBFOLDER, f"{secrets.token_hex(8)}-"
                weakref.finalize(self, _delete, self._folder, self._prefix, os.getpid())

    def block(self, stamp: object, number: int, size: int, fetch: Callable[[], bytes]) -> bytes | None:
        """Return a block of `size` bytes, which one process fetches. Return None if the cache has no room for it."""
        path = self._path(stamp, number)
        if (data := _read(path, size)) is not None:
            return data
        with self._locked(self._path(stamp, 0 if self.whole_files else number).name):
            if (data := _read(path, size)) is not None:  # Another process has fetched it meanwhile.
                return data
            if not self._reserve(path, size):
                return None
            try:
                data = fetch()
                _fill(path, data)
            except BaseException:
                _draft(path).unlink(missing_ok=True)
                raise
        return data

    def keep_file(self, stamp: object, data: bytes) -> None:
        """Keep the blocks of a file that came whole, apart from any that another call is fetching."""
        for number, start in enumerate(range(0, len(data), BLOCK_BYTES)):
            path, block = self._path(stamp, number), data[start : start + BLOCK_BYTES]
            if not path.exists() and not _draft(path).exists() and self._reserve(path, len(block)):
                _fill(path, block)

    def _path(self, stamp: object, number: int) -> Path:
        assert self._folder
        digest = hashlib.blake2b(ascii(stamp).encode(), digest_size=16).hexdigest()
        return self._folder / f"{self._prefix}{digest}-{number}"

    @contextmanager
    def _locked(self, name: str | None) -> Iterator[int]:
        """Lock one byte of the lock file, against threads too. The lock ends with its process."""
        assert self._folder
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        place = 0  # The first byte guards the total size, and each other one guards a block.
        if name is not None:
            place = 1 + int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
        descriptor = os.open(self._folder / _LOCKS, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, place, 1, 0))
            yield descriptor
        finally:
            os.close(descriptor)

    def _reserve(self, path: Path, size: int) -> bool:
        """Make an empty draft of the block, if there is room."""
        size += _CHECKSUM_BYTES
        with suppress(OSError), self._locked(None) as descriptor:  # A full disk only means less caching.
            counted = os.pread(descriptor, 8, 0)
            total = int.from_bytes(counted) if counted else _total(_blocks(path.parent))
            limit = self._limit or (total + shutil.disk_usage(path.parent).free) // 2
            if total + size > limit and time.monotonic() >= self._full_until:
                total = self._evict(path.parent, limit - max(size, limit // 10))
                if total + size > limit:
                    self._full_until = time.monotonic() + _SCAN_EVERY
            fits = total + size <= limit
            os.pwrite(descriptor, (total + size if fits else total).to_bytes(8), 0)
            if fits:
                with _draft(path).open("wb") as draft:
                    draft.truncate(size)
            return fits
        return False

    def _evict(self, folder: Path, goal: int) -> int:
        """Delete the blocks that have been unused for longest, and return the size of the rest."""
        blocks = _blocks(folder)
        total = _total(blocks)
        for used, size, path in sorted(blocks):
            if total <= goal or used >= self._began:
                break
            Path(path).unlink(missing_ok=True)
            total -= size
        return total


def _blocks(folder: Path) -> list[tuple[float, int, str]]:
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.name != _LOCKS:
                    found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    return found


def _total(blocks: list[tuple[float, int, str]]) -> int:
    return sum(size for _, size, _ in blocks)


def _draft(path: Path) -> Path:
    return path.with_suffix(".draft")


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


def _read(path: Path, size: int) -> bytes | None:
    with suppress(OSError), path.open("rb") as file:
        data = file.read(size)
        if _checksum(data) == file.read():
            _touch(path)
            return data
    return None


def _fill(path: Path, data: bytes) -> None:
    with suppress(OSError):
        with _draft(path).open("r+b") as draft:
            draft.writelines((data, _checksum(data)))
        _touch(_draft(path))
        _draft(path).replace(path)


def _touch(path: Path) -> None:
    now = time.time()  # The file system's own clock lags by some milliseconds.
    os.utime(path, (now, now))


def _delete(folder: Path, prefix: str, owner: int) -> None:
    if os.getpid() == owner:
        for path in folder.glob(f"{prefix}*"):
            path.unlink(missing_ok=True)
