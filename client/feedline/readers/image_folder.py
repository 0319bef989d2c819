"""Reads folders that have one sub-folder of images for each class, on disk or at a URL."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from feedline.dataset import Dataset
from feedline.fingerprint import file_samples
from feedline.io.files import File, PathNames, is_url
from feedline.io.listing import files_under, local_matches, local_path, names_in, visible_entries
from feedline.io.remote import find_remote
from feedline.io.stores import Store, public
from feedline.stored_names import stored_class_name
from feedline_engine.plan import AUTOTUNE
from feedline_engine.process.modules import stamp
from feedline_engine.source import Source
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)


def _packed(paths: list[bytes]) -> tuple[Any, Indices]:
    """Return the paths as one array, which all workers share, and their offsets in it."""
    return np.frombuffer(b"".join(paths), np.uint8), np.cumsum([0, *map(len, paths)], dtype=np.int64)


class RemotePlaces(Source):
    """Each remote image's store, path and label, for `Fetch`."""

    frozen = True

    def __init__(self, files: Sequence[File], labels: Sequence[int]) -> None:
        locations = [file.location for file in files if file.location]
        self.stores = list(dict.fromkeys(store for store, _ in locations))
        self._paths, self._offsets = _packed([os.fsencode(path) for _, path in locations])
        self._store_numbers = np.array([self.stores.index(store) for store, _ in locations], np.int32)
        self._labels = np.array(labels, np.int64)
        digest = hashlib.blake2b()
        for file in files:
            digest.update(ascii(file.stamp).encode())
        self._listing = digest.hexdigest()
        self._sample = file_samples.of_files(files)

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

    def __sampled_fingerprint__(self) -> Any:
        return "RemotePlaces", self._sample, self._labels


class Fetch:
    """Downloads an image. It runs in a `map`, so that a worker can make several requests at once."""

    def __init__(self, stores: list[Store]) -> None:
        self._stores = stores

    def __call__(self, store: int, path: str, label: np.int64) -> tuple[bytes, np.int64]:
        return self._stores[store].request("cat_file", path), label

    def __fingerprint__(self) -> Any:
        return stored_class_name(self)  # RemotePlaces says what is read, and credentials must not count

    def __sampled_fingerprint__(self) -> Any:
        return ("Fetch",)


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

    def read(self, indices: Indices) -> Iterator[tuple[bytes, np.int64]]:
        for index in indices:
            with open(self.describe(index), "rb", buffering=0) as file:
                data = file.readall()
            yield data, self._labels[index]

    def describe(self, index: int) -> str:
        tail = self._tails[self._offsets[index] : self._offsets[index + 1]]
        return os.fsdecode(self._prefix + tail.tobytes())

    def __fingerprint__(self) -> Any:
        stamps = np.fromiter(map(stamp, map(self.describe, range(len(self)))), (np.int64, 2), len(self))
        return self._prefix, self._tails, self._offsets, self._labels, stamps

    def __sampled_fingerprint__(self) -> Any:
        return "LabelledFiles", file_samples.of_listing(len(self), self.describe), self._tails, self._labels


def read_image_folder(
    path: PathNames,
    class_names: Sequence[str] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Dataset:
    """Read `(encoded bytes, label)` for each image, from a sub-folder for each class.

    A label is an `np.int64` index into the dataset's `class_names`. Images come class by class, sorted.

    Args:
        path: A folder, glob or URL, or a list of them. The classes of several folders are joined by name.
        class_names: The sub-folders to read, in the order of their labels. A class may have no folder, so a
            validation set can keep the training set's labels. The default is all, sorted by code point.
        storage_options: Arguments for a URL's fsspec file system.
        name: The operator's name in errors and statistics.
    """
    given, name = names_in(path, "read_image_folder"), name or "read_image_folder"
    if not given:
        raise _error("path must be a folder, a glob or a list of them, not an empty list.")
    if all(map(is_url, given)):
        dataset, classes = _remote(given, class_names, storage_options, name)
    else:
        dataset, classes = _local(_roots(given), class_names, name)
    dataset.class_names = classes
    return dataset


def _remote(
    urls: list[str], class_names: Sequence[str] | None, options: Mapping[str, Any] | None, name: str
) -> tuple[Dataset, list[str]]:
    roots = list(map(public, urls))
    found: dict[str, list[File]] = {}  # by class
    for url in urls:
        # As for local folders, a glob stands for one level.
        if not (files := find_remote(url.replace("**", "*"), options)):
            raise _error(f"no folder matches {public(url)}. Check the path.")
        for file in files:
            assert file.location
            store, path = file.location
            below = path.split("/")[store.path.rstrip("/").count("/") + 1 :]
            if len(below) > 1:
                found.setdefault(below[0], []).extend([file] if _is_image(path) else [])
    classes = _classes(roots, sorted(found), class_names)
    places = RemotePlaces(*_labelled([found.get(each, []) for each in classes], roots))
    listing = Dataset.from_source(places, name=f"{name} listing")
    return listing.map(Fetch(places.stores), num_parallel_calls=AUTOTUNE, name=name), classes


def _local(roots: list[str], class_names: Sequence[str] | None, name: str) -> tuple[Dataset, list[str]]:
    folders = [(root, entry) for root in roots for entry, is_folder in visible_entries(root) if is_folder]
    classes = _classes(roots, sorted({entry for _, entry in folders}), class_names)
    found: dict[str, list[str]] = {each: [] for each in classes}
    for root, entry in folders:
        if entry in found:
            paths = files_under(os.path.join(root, entry), (os.path.realpath(root),))
            found[entry] += filter(_is_image, paths)
    source = LabelledFiles(*_labelled(list(found.values()), roots))
    return Dataset.from_source(source, name=name), classes


def _is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def _labelled(by_class: list[list[Any]], roots: list[str]) -> tuple[list[Any], list[int]]:
    """Return the images of all classes in one list, and their labels in another."""
    if not any(by_class):
        raise _error(
            f"no images in the class folders of {_some(roots)}. Known suffixes: {', '.join(SUFFIXES)}."
        )
    return list(chain(*by_class)), [label for label, images in enumerate(by_class) for _ in images]


def _roots(given: list[str]) -> list[str]:
    roots: list[str] = []
    for item in given:
        if is_url(item):
            raise _error(
                f"{public(item)} is a URL among local folders. Read each kind, and concatenate them."
            )
        pattern = local_path(item)
        absolute = os.path.abspath(pattern)
        if os.path.isfile(absolute):
            raise _error(f"{absolute} is a file. Give the folder that has a sub-folder for each class.")
        matches = list(filter(os.path.isdir, local_matches(pattern, recursive=False)))
        if not matches:
            raise _error(f"no folder matches {absolute}. Check the path.")
        roots += map(os.path.abspath, matches)
    return roots


def _classes(roots: list[str], found: list[str], given: Sequence[str] | None) -> list[str]:
    if not found:
        raise _error(
            f"{_some(roots)} has no sub-folders. Put each class's images in its own, such as "
            f"{os.path.join(roots[0], 'cat', '1.jpg')}, or give the folder above."
        )
    if given is None:
        return found
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if not isinstance(given, list | tuple) or not all(isinstance(item, str) for item in given):
        raise _error(f"class_names must be a list of strings, not {given!r}.")
    if repeated := [item for item, count in Counter(given).items() if count > 1]:
        raise _error(f"class_names has {_some(repeated)} more than once. Name each class once.")
    if set(given).isdisjoint(found):
        raise _error(f"class_names must name some sub-folders of {_some(roots)}, which are {_some(found)}.")
    return list(given)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _error(problem: str) -> PipelineError:
    return PipelineError(f"read_image_folder: {problem}")
