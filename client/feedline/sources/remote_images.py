"""Image folders at fsspec URLs. The source gives places, and a map fetches them, so that requests overlap."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.sources import samples
from feedline.sources.files import File
from feedline.sources.remote import find_remote
from feedline.sources.stores import Store
from feedline_protocol.hashing import Indices
from feedline_protocol.source import Source


class Listed(NamedTuple):
    file: File
    parts: list[str]  # of its path below the folder that was given


def list_below(url: str, storage_options: Mapping[str, Any] | None) -> Iterator[Listed]:
    # As for local folders, a glob stands for one level.
    for file in find_remote(url.replace("**", "*"), storage_options):
        assert file.location
        store, path = file.location
        yield Listed(file, path.split("/")[store.path.rstrip("/").count("/") + 1 :])


class RemotePlaces(Source):
    """Each image's store, path and label. The paths are packed in one array, which all workers share."""

    frozen = True

    def __init__(self, files: Sequence[File], labels: Sequence[int]) -> None:
        locations = [file.location for file in files if file.location]
        self.stores = list(dict.fromkeys(store for store, _ in locations))
        paths = [os.fsencode(path) for _, path in locations]
        self._paths = np.frombuffer(b"".join(paths), np.uint8)
        self._offsets = np.cumsum([0, *map(len, paths)], dtype=np.int64)
        self._store_numbers = np.array([self.stores.index(store) for store, _ in locations], np.int32)
        self._labels = np.array(labels, np.int64)
        digest = hashlib.blake2b()
        for file in files:
            digest.update(ascii(file.stamp).encode())
        self._listing = digest.hexdigest()
        self._sample = samples.of_files(files)

    def __len__(self) -> int:
        return len(self._labels)

    def _path(self, index: int) -> str:
        return os.fsdecode(self._paths[self._offsets[index] : self._offsets[index + 1]].tobytes())

    def read(self, indices: Indices) -> list[tuple[int, str, np.int64]]:
        return [(int(self._store_numbers[n]), self._path(n), self._labels[n]) for n in indices.tolist()]

    def describe(self, index: int) -> str:
        return self.stores[int(self._store_numbers[index])].name(self._path(index))

    def __fingerprint__(self) -> Any:
        return self._listing, self._labels

    def __likeness__(self) -> Any:
        return "RemotePlaces", self._sample, self._labels


class Fetch:
    def __init__(self, stores: list[Store]) -> None:
        self._stores = stores

    def __call__(self, store: int, path: str, label: np.int64) -> tuple[bytes, np.int64]:
        return self._stores[store].ask("cat_file", path), label

    def __fingerprint__(self) -> Any:
        return type(self).__name__  # the places say what is read, and credentials must not count

    def __likeness__(self) -> Any:
        return ("Fetch",)
