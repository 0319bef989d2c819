"""Keeps the positions of a file's records in the user's cache folder, until the file changes."""

import hashlib
import json
import os
import tempfile
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from feedline.io.files import File
from feedline_engine.process.machine import index_folder
from feedline_protocol.hashing import Indices

_VERSION = 5


class Index(NamedTuple):
    spans: Indices  # a row of (position, length) for each record
    #: A message for each bad record that the scan found, by its position.
    faults: Mapping[int, str] = MappingProxyType({})
    #: For each link in an archive, by its position, the position and length of the bytes that it stands for.
    links: Mapping[int, list[int]] = MappingProxyType({})


def stamp(file: File) -> str:
    # A copy can keep the size and the modification time, but not the inode's change time.
    changed = 0 if file.remote else os.stat(file.path).st_ctime_ns
    return json.dumps([_VERSION, *file.stamp, file.compression, changed])


def load(file: File, reader: str) -> Index | None:
    """Return the index that was saved for this version of the file, unless its checksums show damage."""
    with (
        suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
        np.load(_path(file, reader)) as saved,
    ):
        if saved["stamp"].item().decode() == stamp(file):
            with suppress(OSError):  # `feedline cache` shows this as the last use.
                os.utime(_path(file, reader))
            return Index(saved["spans"], *map(dict, json.loads(saved["notes"].item())))
    return None


def save(file: File, reader: str, index: Index) -> Index:
    with suppress(OSError):  # Without a cache folder, the file is only scanned more often.
        path, notes = _path(file, reader), json.dumps([list(index.faults.items()), list(index.links.items())])
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            np.savez(draft, stamp=stamp(file).encode(), spans=index.spans, notes=notes.encode())
            draft.replace(path)
    return index


def _path(file: File, reader: str) -> Path:
    # The name leaves out the version, so that a changed file's index replaces the old one.
    name = hashlib.blake2b(os.fsencode(f"{file.path}\0{reader}"), digest_size=16).hexdigest()
    return index_folder() / f"{name}.npz"
