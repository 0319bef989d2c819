"""A saved dataset: a folder of chunk stores, and one small file that says which of them is current."""

import os
import re
import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.storage import files, manifest
from feedline.storage.chunk_store import ChunkStore
from feedline_engine.source import Source
from feedline_protocol.elements.specs import conform
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices

_POINTER = "feedline-save.json"
_KIND = "feedline-save"
_CHUNK_STORE = re.compile(r"shelf-[0-9a-f]{16}")
_ABANDONED_AFTER = 24 * 3600  # seconds with no new chunk


def begin_save(path: str, compression: str | None = None) -> ChunkStore:
    """Return a new chunk store under `path` that no reader sees until `commit_save`."""
    path = os.path.abspath(path)
    chunk_store = ChunkStore(os.path.join(path, f"shelf-{secrets.token_hex(8)}"), compression)
    if os.path.lexists(path) and not os.path.isdir(path):
        raise PipelineError(f"save: {path} is not a folder. Give a new or empty folder.")
    names = files.names_in(path)
    others = [
        n for n in names if not (n == "lost+found" or _CHUNK_STORE.fullmatch(n) or files.DRAFT.fullmatch(n))
    ]
    if others and _POINTER not in names:
        raise PipelineError(
            f"save: {path} holds {min(others)!r} and is not a saved dataset. Give a new or empty folder."
        )
    with suppress(files.Damaged):
        _current(path)  # This refuses a newer format before any work is done.
    os.makedirs(chunk_store.folder)
    return chunk_store


def commit_save(
    path: str, chunk_store: ChunkStore, total: int, class_names: list[Any] | None, spec: Any
) -> None:
    """Make `chunk_store` the dataset at `path` in one step, and then remove the one that it replaces."""
    path = os.path.abspath(path)
    if not chunk_store.finish(total):
        raise PipelineError(
            f"save: {chunk_store.folder} holds {chunk_store.stored():,} of {total:,} elements. Check that nothing else "
            "deletes files there, and save again."
        )
    about = _about(chunk_store.folder)
    about.write(0, [{"class_names": class_names, "spec": spec}])
    about.finish(1)
    files.sync_folder(chunk_store.folder)
    earlier = None
    with suppress(files.Damaged):
        earlier = _current(path)
    files.put(path, _POINTER, [files.document(_KIND, shelf=os.path.basename(chunk_store.folder))])
    files.sync_folder(path)
    for name in filter(_CHUNK_STORE.fullmatch, files.names_in(path)):
        folder = os.path.join(path, name)
        if folder != chunk_store.folder and (folder == earlier or _is_abandoned(folder)):
            shutil.rmtree(folder, ignore_errors=True)


def abort_save(path: str, chunk_store: ChunkStore) -> None:
    """Remove a chunk store, unless it has been committed."""
    with suppress(PipelineError):
        if _current(os.path.abspath(path)) == chunk_store.folder:
            return
    shutil.rmtree(chunk_store.folder, ignore_errors=True)


def open_saved(path: str) -> tuple[ChunkStore, list[Any] | None]:
    """Return the current chunk store at `path`, which knows its spec, and its class names."""
    path = os.path.abspath(path)
    while True:
        folder = _current(path)
        if folder is None:
            raise PipelineError(f"load: {path} {_why_no_save(path)}")
        try:
            return _open(folder)
        except files.Damaged:
            if _current(path) == folder:  # Otherwise a later save has just replaced it.
                raise


def _open(folder: str) -> tuple[ChunkStore, list[Any] | None]:
    found = manifest.read(folder)
    if found is None:
        raise files.damaged(os.path.join(folder, manifest.NAME), "is missing")
    for chunk in found.chunks:
        if not chunk.is_in(folder):
            problem = f"is missing, or does not have its {chunk.size:,} bytes"
            raise files.damaged(os.path.join(folder, chunk.name), problem)
    (about,) = _about(folder).read(np.zeros(1, np.int64))
    return ChunkStore(folder, spec=about["spec"]), about["class_names"]


def _about(folder: str) -> ChunkStore:
    return ChunkStore(os.path.join(folder, "about"))


def _current(path: str) -> str | None:
    pointer = os.path.join(path, _POINTER)
    content = files.read_document(pointer, _KIND)
    if content is None:
        return None
    if not _CHUNK_STORE.fullmatch(str(content.get("shelf"))):
        raise files.damaged(pointer, "is damaged: it names no chunk store")
    return os.path.join(path, content["shelf"])


def _is_abandoned(folder: str) -> bool:
    try:
        return time.time() - os.stat(folder).st_mtime > _ABANDONED_AFTER
    except OSError:
        return False


def _why_no_save(path: str) -> str:
    if not os.path.exists(path):
        return "does not exist. Give the folder that was given to save()."
    if any(map(_CHUNK_STORE.fullmatch, files.names_in(path))):
        return "holds a save that has not finished. Wait for it or, if it was stopped, save again."
    return f"is not a dataset that Feedline saved: it has no {_POINTER}. Give the folder that was given to save()."


@dataclass
class Conforming(Source):
    """A saved dataset whose elements are converted to the `element_spec` that was given to `load`."""

    chunk_store: ChunkStore
    declared: Any

    frozen = True

    def __len__(self) -> int:
        return len(self.chunk_store)

    def read(self, indices: Indices) -> list[Any]:
        return [conform(value, self.declared) for value in self.chunk_store.read(indices)]

    def describe(self, index: int) -> str:
        return self.chunk_store.describe(index)

    def spec(self) -> Any:
        return self.declared
