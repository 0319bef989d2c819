"""Folders that have one sub-folder of images for each class, on disk or at a URL."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.dataset import Dataset
from feedline.fingerprint import file_samples
from feedline.io.files import File, PathNames, is_hidden, is_url, local_matches, local_path, names_in
from feedline.io.remote import find_remote
from feedline.io.stores import Store, public
from feedline_engine.plan import AUTOTUNE
from feedline_engine.process.modules import stamp
from feedline_engine.source import Source
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices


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
    def __init__(self, stores: list[Store]) -> None:
        self._stores = stores

    def __call__(self, store: int, path: str, label: np.int64) -> tuple[bytes, np.int64]:
        return self._stores[store].ask("cat_file", path), label

    def __fingerprint__(self) -> Any:
        return type(self).__name__  # the places say what is read, and credentials must not count

    def __sampled_fingerprint__(self) -> Any:
        return ("Fetch",)


SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)


class LabelledFiles(Source):
    """Files and their labels. The paths are packed in one array, which all workers share."""

    frozen = True

    def __init__(self, paths: Sequence[str], labels: Sequence[int]) -> None:
        encoded = [os.fsencode(path) for path in paths]
        self._prefix = os.path.commonpath(encoded)
        tails = [path[len(self._prefix) :] for path in encoded]
        self._tails = np.frombuffer(b"".join(tails), np.uint8)
        self._offsets = np.cumsum([0, *map(len, tails)], dtype=np.int64)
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
    """Give `(encoded bytes, label)` for each image under the sub-folders of `path`, in sorted order.

    A label is an index into `class_names`: the sorted sub-folders, unless you give the list. Then only those
    are read, and a class may have no folder. `path` may be a glob or a list: classes are joined by name.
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
    found = []
    for url in urls:
        if not (listed := list(list_below(url, options))):
            raise _error(f"no folder matches {public(url)}. Check the path.")
        found += [item for item in listed if item.parts[1:]]
    classes = _classes(roots, sorted({item.parts[0] for item in found}), class_names)
    labels = {class_name: label for label, class_name in enumerate(classes)}
    images = [item for item in found if item.parts[0] in labels and item.parts[-1].lower().endswith(SUFFIXES)]
    if not images:
        raise _no_images(roots)
    images.sort(key=lambda item: labels[item.parts[0]])
    places = RemotePlaces([item.file for item in images], [labels[item.parts[0]] for item in images])
    listing = Dataset.from_source(places, name=f"{name} listing")
    return listing.map(Fetch(places.stores), num_parallel_calls=AUTOTUNE, name=name), classes


def _local(roots: list[str], class_names: Sequence[str] | None, name: str) -> tuple[Dataset, list[str]]:
    try:
        folders = [{entry.name for entry in _visible(root) if entry.is_dir()} for root in roots]
        classes = _classes(roots, sorted(set().union(*folders)), class_names)
        paths: list[str] = []
        labels: list[int] = []
        for label, class_name in enumerate(classes):
            for root, present in zip(roots, folders, strict=True):
                if class_name in present:
                    paths += _images(os.path.join(root, class_name), (os.path.realpath(root),))
            labels += [label] * (len(paths) - len(labels))
    except OSError as error:
        raise _error(f"cannot list {error.filename}: {error.strerror}. Check its permissions.") from error
    if not paths:
        raise _no_images(roots)
    return Dataset.from_source(LabelledFiles(paths, labels), name=name), classes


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


def _images(folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link back up the tree
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _images(entry.path, (*ancestors, real))
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def _visible(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not is_hidden(entry.name)]
    return sorted(visible, key=lambda entry: entry.name)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _no_images(roots: list[str]) -> PipelineError:
    return _error(f"no images in the class folders of {_some(roots)}. Known suffixes: {', '.join(SUFFIXES)}.")


def _error(problem: str) -> PipelineError:
    return PipelineError(f"read_image_folder: {problem}")
