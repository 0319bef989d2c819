"""Indexes of record offsets, kept in the user's cache folder. Any of them can be made again."""

import hashlib
import os
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from feedline.sources.files import File
from feedline_protocol.folders import cache_folder
from feedline_protocol.hashing import Indices

_VERSION = 2


def _place(file: File, kind: str) -> Path:
    """One place for each file and reader, so that a changed file's index replaces the old one."""
    name = hashlib.blake2b(os.fsencode(f"{file.path}\0{kind}"), digest_size=16).hexdigest()
    return cache_folder() / "offsets" / f"{name}.npz"


def _stamp(file: File) -> list[int]:
    # A copy can keep the size and the modification time, but not the inode's own time.
    status = os.stat(file.path)
    return [_VERSION, file.size, int(file.version), status.st_ctime_ns]


def recall(file: File, kind: str) -> Indices | None:
    # The archive's checksums reject a damaged index.
    with (
        suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
        np.load(_place(file, kind)) as kept,
    ):
        if kept["stamp"].tolist() == _stamp(file):
            return np.asarray(kept["spans"])
    return None


def remember(file: File, kind: str, spans: Indices) -> Indices:
    with suppress(OSError):  # without a cache folder, the index is only made more often
        place = _place(file, kind)
        place.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=place.parent) as folder:
            np.savez(Path(folder, place.name), stamp=_stamp(file), spans=spans)
            Path(folder, place.name).replace(place)
    return spans
