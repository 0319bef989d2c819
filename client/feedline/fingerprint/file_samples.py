"""Digests that stand for files in a state: their order, sizes and some content, but not their folder."""

import hashlib
import os
import stat
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from feedline.fingerprint.common import SAMPLED_ITEMS, WHOLE_ITEMS, encoded, spread
from feedline.io.files import File, is_url
from feedline.io.stores import redacted

_FILES_READ = 32
_FILES_MEASURED = 1024
_WHOLE_BYTES = 1 << 16
_BLOCKS = 8
_BLOCK_BYTES = 4096


def of_files(files: Sequence[File]) -> bytes:
    """Digest a reader's files. A file that is not read counts by its size and base name."""
    read = set(spread(len(files), _FILES_READ))
    named = spread(len(files), WHOLE_ITEMS if len(files) <= WHOLE_ITEMS else SAMPLED_ITEMS)
    samples = []
    for number in sorted(read.union(named)):
        file = files[number]
        is_read = number in read and not file.remote
        sample = _sample(file.path, read=True) if is_read else file.path.rpartition("/")[2]
        samples.append((sample, file.compression))
    sizes = np.array([file.size for file in files], "<i8")
    return hashlib.sha256(sizes.tobytes() + encoded(samples)).digest()


def of_listing(count: int, path_at: Callable[[int], str]) -> bytes:
    """Digest paths whose sizes are not known yet. Their names count from the folder that they share."""
    paths = list(map(path_at, spread(count, _FILES_MEASURED if count <= _FILES_MEASURED else SAMPLED_ITEMS)))
    read = set(spread(len(paths), _FILES_READ))
    samples = [None if is_url(path) else _sample(path, number in read) for number, path in enumerate(paths)]
    names = [redacted(path) if is_url(path) else path for path in paths]
    start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (commonpath rewrites URLs)
    return hashlib.sha256(encoded((count, [name[start:] for name in names], samples))).digest()


def _sample(path: str, read: bool) -> Any:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # A folder's size depends on its disk, and a pipe would block.
            return None
        content = _content(path, status.st_size, status.st_mtime_ns) if read else None
        return status.st_size, content
    except OSError:
        return "unreadable"


@lru_cache(maxsize=4096)
def _content(path: str, size: int, modified: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if size <= _WHOLE_BYTES:
            return hashlib.sha256(file.readall()).digest()
        starts = spread(size - _BLOCK_BYTES + 1, _BLOCKS)
        return hashlib.sha256(b"".join(os.pread(file.fileno(), _BLOCK_BYTES, at) for at in starts)).digest()
