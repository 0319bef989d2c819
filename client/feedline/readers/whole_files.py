"""Sources whose records are whole files with labels, on disk or at a URL."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.dataset import Dataset
from feedline.fingerprint import file_samples
from feedline.io.files import File, refuse_lfs_pointer
from feedline.io.stores import Store
from feedline.stored_names import stored_class_name
from feedline_engine.plan import AUTOTUNE
from feedline_engine.process.modules import stamp
from feedline_engine.source import Source
from feedline_protocol.hashing import Indices

NO_LABEL = -1


def _packed(texts: list[bytes]) -> tuple[Any, Indices]:
    """Return the texts as one array, which all workers share, and their offsets in it."""
    return np.frombuffer(b"".join(texts), np.uint8), np.cumsum([0, *map(len, texts)], dtype=np.int64)


def _unpacked(packed: tuple[Any, Indices], index: int) -> bytes:
    data, offsets = packed
    return bytes(data[offsets[index] : offsets[index + 1]])


def _record(path: str, data: bytes, label: np.int64) -> dict[str, Any]:
    return {"path": path, "bytes": data} | ({} if label == NO_LABEL else {"label": label})


class LabelledFiles(Source):
    """The bytes of local files, each with its label."""

    frozen = True

    def __init__(self, paths: Sequence[str], labels: Sequence[int]) -> None:
        encoded = [os.fsencode(path) for path in paths]
        self._prefix = os.path.commonpath(encoded)
        self._tails, self._offsets = _packed([path[len(self._prefix) :] for path in encoded])
        self._labels = np.array(labels, np.int64)

    def __len__(self) -> int:
        return len(self._labels)

    def read(self, indices: Indices) -> Iterator[Any]:
        for index in indices:
            with open(self.describe(index), "rb", buffering=0) as file:
                data = file.readall()
            yield refuse_lfs_pointer(data), self._labels[index]

    def describe(self, index: int) -> str:
        return os.fsdecode(self._prefix + _unpacked((self._tails, self._offsets), index))

    def __fingerprint__(self) -> Any:
        stamps = np.fromiter(map(stamp, map(self.describe, range(len(self)))), (np.int64, 2), len(self))
        return self._prefix, self._tails, self._offsets, self._labels, stamps

    def __sampled_fingerprint__(self) -> Any:
        return "LabelledFiles", file_samples.of_listing(len(self), self.describe), self._tails, self._labels


class NamedFiles(LabelledFiles):
    """Local files as dicts of their path, their bytes and any label."""

    def read(self, indices: Indices) -> Iterator[Any]:
        for index, (data, label) in zip(indices, super().read(indices), strict=True):
            yield _record(self.describe(index), data, label)

    def __sampled_fingerprint__(self) -> Any:
        return "NamedFiles", *super().__sampled_fingerprint__()


class RemotePlaces(Source):
    """Each remote file's store, path, size, version and label, for `Fetch`."""

    frozen = True

    def __init__(self, files: Sequence[File], labels: Sequence[int]) -> None:
        locations = [file.location for file in files if file.location]
        numbers = {
            store: number for number, store in enumerate(dict.fromkeys(store for store, _ in locations))
        }
        self.stores = list(numbers)
        self._paths = _packed([os.fsencode(path) for _, path in locations])
        self._versions = _packed(
            [f"{file.version}\0{file.query}\0{file.compression}".encode() for file in files]
        )
        self._store_numbers = np.array([numbers[store] for store, _ in locations], np.int32)
        self._sizes = np.array([file.size for file in files], np.int64)
        self._labels = np.array(labels, np.int64)
        digest = hashlib.blake2b()
        for file in files:
            digest.update(ascii(file.stamp).encode())
        self._listing = digest.hexdigest()
        self._sample = file_samples.of_files(files)

    def __len__(self) -> int:
        return len(self._labels)

    def _path(self, index: int) -> str:
        return os.fsdecode(_unpacked(self._paths, index))

    def read(self, indices: Indices) -> list[tuple[int, str, int, bytes, np.int64]]:
        return [
            (
                int(self._store_numbers[n]),
                self._path(n),
                int(self._sizes[n]),
                _unpacked(self._versions, n),
                self._labels[n],
            )
            for n in indices.tolist()
        ]

    def describe(self, index: int) -> str:
        return self.stores[int(self._store_numbers[index])].name(self._path(index))

    def __fingerprint__(self) -> Any:
        return self._listing, self._labels

    def __sampled_fingerprint__(self) -> Any:
        return "RemotePlaces", self._sample, self._labels


class Fetch:
    """Downloads a file. It runs in a `map`, so that a worker can make several requests at once."""

    def __init__(self, stores: list[Store]) -> None:
        self._stores = stores

    def __call__(self, number: int, path: str, size: int, version: bytes, label: np.int64) -> Any:
        store = self._stores[number]
        if not store.downloads.enabled:
            return refuse_lfs_pointer(store.request("cat_file", path)), label
        tag, query, compression = version.decode().split("\0")
        # The compression is only ever a web server's Content-Encoding, which `cat_file` undoes too.
        file = File(store.name(path), size, tag, compression, (store, path), query)
        with file.open() if file.compressed else file.open_raw() as stream:
            return stream.read(-1 if file.compressed else size), label

    def __fingerprint__(self) -> Any:
        return stored_class_name(self)  # RemotePlaces says what is read, and credentials must not count.

    def __sampled_fingerprint__(self) -> Any:
        return (stored_class_name(self),)


class FetchNamed(Fetch):
    def __call__(self, number: int, path: str, size: int, version: bytes, label: np.int64) -> Any:
        return _record(self._stores[number].name(path), *super().__call__(number, path, size, version, label))


def whole_files(files: list[Any], labels: list[int], as_dicts: bool, name: str) -> Dataset:
    """Return a dataset of `files`, which are all local paths or all remote `File`s."""
    if isinstance(files[0], str):
        return Dataset.from_source((NamedFiles if as_dicts else LabelledFiles)(files, labels), name=name)
    places = RemotePlaces(files, labels)
    fetch = (FetchNamed if as_dicts else Fetch)(places.stores)
    return Dataset.from_source(places, name=f"{name} listing").map(
        fetch, num_parallel_calls=AUTOTUNE, name=name
    )
