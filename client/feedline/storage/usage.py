"""Which caches on disk exist, when each was last used, and whether a job is reading it."""

import fcntl
import hashlib
import os
import re
import secrets
import shutil
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from feedline.storage import files, manifest
from feedline_engine.process.machine import cache_folder, index_folder

_LOCK = ".readers"  # The lock is on a file, since one on a folder does not reach other machines.
_STORE_NAME = re.compile(r"[0-9a-f]{32}(-[0-9]+)?")


class Hold:
    """Keeps a cache from being pruned, for as long as this object lives."""

    def __init__(self, store: str) -> None:
        with suppress(OSError):  # Whoever cannot write to a cache can still read it.
            os.makedirs(store, exist_ok=True)
            lock = os.open(os.path.join(store, _LOCK), os.O_RDONLY | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_SH)  # `feedline cache` holds it only for a moment.
            os.utime(lock)
            parent = os.path.dirname(store)
            _registry().mkdir(exist_ok=True)
            os.symlink(parent, _registry() / hashlib.blake2b(os.fsencode(parent), digest_size=16).hexdigest())


@dataclass
class Entry:
    kind: str  # "cache", or "indexes" for all of those together
    path: str
    bytes: int
    last_use: float
    in_use: bool = False


def entries(folders: Iterable[str] = ()) -> list[Entry]:
    """List the caches in `folders`. By default, list the indexes and all caches that this user has opened."""
    parents = list(folders)
    found = [] if parents else _indexes()
    for parent in parents or [os.readlink(link) for link in sorted(_registry().glob("*"))]:
        for store in _stores_in(parent):
            with suppress(FileNotFoundError), _exclusive(store) as is_free:
                stats = [each.stat() for each in os.scandir(store)]
                last_use = max((each.st_mtime for each in stats), default=os.stat(store).st_mtime)
                found.append(
                    Entry("cache", store, sum(each.st_size for each in stats), last_use, not is_free)
                )
    return sorted(found, key=lambda entry: -entry.last_use)


def prune(entry: Entry, used_before: float) -> int:
    """Delete what no job is reading and none has used since `used_before`. Return the bytes that this frees."""
    if entry.kind == "indexes":  # A job keeps its indexes in memory, so it never reads these for long.
        old = {path: stat.st_size for path, stat in _index_files() if stat.st_mtime < used_before}
        for path in old:
            files.discard(str(path))
        return sum(old.values())
    with _exclusive(entry.path) as is_free:
        if not is_free or entry.last_use >= used_before:
            return 0
        # The cache is renamed first, so that no job finds it half deleted.
        gone = f"{entry.path}.{secrets.token_hex(4)}.pruned"
        os.rename(entry.path, gone)
    shutil.rmtree(gone)
    return entry.bytes


def _registry() -> Path:
    """Return the folder that has a link to each folder in which this user has opened a cache."""
    return cache_folder() / "caches"


def _stores_in(parent: str) -> list[str]:
    names = sorted(filter(_STORE_NAME.fullmatch, files.names_in(parent)))
    stores = (os.path.join(os.path.abspath(parent), name) for name in names)
    return [store for store in stores if _LOCK in files.names_in(store) or manifest.listed(store)]


@contextmanager
def _exclusive(store: str) -> Iterator[bool]:
    """Yield whether the cache is free. If it is, no job can take hold of it meanwhile."""
    try:
        lock = os.open(os.path.join(store, _LOCK), os.O_RDWR)
    except (FileNotFoundError, PermissionError) as error:
        yield isinstance(error, FileNotFoundError)
        return
    try:
        is_free = False
        with suppress(OSError):  # Where the file system has no locks, any cache may be in use.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        yield is_free
    finally:
        os.close(lock)


def _index_files() -> Iterator[tuple[Path, os.stat_result]]:
    for path in index_folder().glob("*.npz"):
        with suppress(FileNotFoundError):
            yield path, path.stat()


def _indexes() -> list[Entry]:
    if not (stats := [stat for _, stat in _index_files()]):
        return []
    size, last_use = sum(each.st_size for each in stats), max(each.st_mtime for each in stats)
    return [Entry("indexes", str(index_folder()), size, last_use)]
