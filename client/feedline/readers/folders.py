"""`read_image_folder` and `read_files`, whose records are whole files. A sub-folder for each class gives the labels."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from feedline.dataset import Dataset
from feedline.io.files import PathName, PathNames, is_hidden, is_url
from feedline.io.listing import (
    Listing,
    files_under,
    list_matches,
    local_matches,
    patterns_in,
    visible_entries,
)
from feedline.io.stores import Access, redacted
from feedline.readers.data_names import IMAGES, kind_of, own_files
from feedline.readers.finding import find_listings, remote_access
from feedline.readers.whole_files import NO_LABEL, whole_files
from feedline_protocol.errors import PipelineError

_IMAGE_FOLDER, _FILES = "read_image_folder", "read_files"


class ClassFolder(NamedTuple):
    path: str
    names: list[str]  # relative to the folder
    files: list[Any]  # local paths, or remote `File`s


#: The folders of each class, by its name.
ClassFolders = dict[str, list[ClassFolder]]


def read_image_folder(
    path: PathNames,
    class_names: Sequence[str] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
    name: str | None = None,
) -> Dataset:
    """Read `(encoded bytes, label)` for each image, from a sub-folder for each class.

    A label is an `np.int64` index into the dataset's `class_names`. Images come class by class, sorted.

    Args:
        path: A folder, glob or URL, or a list of them. The classes of several folders are joined by name.
        class_names: The sub-folders to read, in the order of their labels. A class may have no folder, so a
            validation set can keep the training set's labels. The default is all, sorted by code point.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
        name: The operator's name in errors and statistics.
    """
    given, access = patterns_in(path, _IMAGE_FOLDER), remote_access(storage_options, cache_dir, cache_size)
    if not given:
        raise _error(_IMAGE_FOLDER, "path must be a folder, a glob or a list of them, not an empty list.")
    _refuse_mixed_urls(_IMAGE_FOLDER, given)
    if is_url(given[0]):
        roots, found = list(map(redacted, given)), _remote_classes(given, access, class_names)
    else:
        roots = _local_roots(given)
        found = _local_classes(roots, class_names)
    classes = _classes(_IMAGE_FOLDER, roots, sorted(found), class_names)
    images = _images([found.get(each, []) for each in classes])
    if not any(images):
        known = ", ".join(sorted(IMAGES.own))
        raise _error(
            _IMAGE_FOLDER, f"no images in the class folders of {_some(roots)}. Known suffixes: {known}."
        )
    return _labelled(images, classes, False, name or _IMAGE_FOLDER)


def read_files(
    path: PathNames,
    class_names: Sequence[str] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
    name: str | None = None,
) -> Dataset:
    """Read each file whole, as a dict of its `path` and its `bytes`. Use it for sound, video, or one array a file.

    If the files lie in sub-folders, those are the classes. Each dict then also has a `label`, an `np.int64` index
    into the dataset's `class_names`, and the files come class by class.

    Args:
        path: A file, glob, folder or URL, or a list of them.
        class_names: The sub-folders to read, in the order of their labels. The default is all, sorted by code point.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
        name: The operator's name in errors and statistics.

    Examples:
        >>> import os
        >>> os.makedirs("sounds/cat")
        >>> with open("sounds/cat/1.wav", "w") as file:
        ...     print("miaow", file=file)
        >>> [(row["bytes"], int(row["label"])) for row in fl.read_files("sounds")]
        [(b'miaow\\n', 0)]
    """
    _refuse_mixed_urls(_FILES, patterns_in(path, _FILES))
    listings = find_listings(path, _FILES, remote_access(storage_options, cache_dir, cache_size))
    names = [each for listing in listings for each in listing.names]
    stray = _data_beside_classes(names)
    if class_names is None and (stray or not any("/" in each for each in names)):
        files = [file for listing in listings for file in listing.remote or listing.paths]
        return whole_files(files, [NO_LABEL] * len(files), True, name or _FILES)
    if stray:
        raise _error(_FILES, f"{stray} is in no class folder. Move it into one, or leave class_names out.")
    found: ClassFolders = {}
    for listing in listings:
        _add_classes(found, listing, 0)
    classes = _classes(_FILES, [listing.root for listing in listings], sorted(found), class_names)
    by_class = [[file for folder in found.get(each, []) for file in folder.files] for each in classes]
    if not any(by_class):
        raise _error(_FILES, f"the folders of {_some(classes)} hold no files. Check class_names.")
    return _labelled(by_class, classes, True, name or _FILES)


def _data_beside_classes(names: list[str]) -> str | None:
    """Return a file that is data, but lies in no class folder.

    A file of another kind than those in the folders, such as a table of labels, only describes them,
    unless its kind outnumbers their files.
    """
    inside = Counter(kind_of(name) for name in names if "/" in name)
    beside = {name: kind_of(name) for name in names if "/" not in name}
    counts = Counter(beside.values())
    data = {kind for kind, count in counts.items() if kind in inside or count > inside.total()}
    return next((name for name, kind in beside.items() if kind in data), None)


def _labelled(by_class: list[list[Any]], classes: list[str], as_dicts: bool, name: str) -> Dataset:
    labels = [label for label, files in enumerate(by_class) for _ in files]
    dataset = whole_files(list(chain(*by_class)), labels, as_dicts, name)
    dataset.class_names = classes
    return dataset


def _refuse_mixed_urls(reader: str, given: list[str]) -> None:
    urls = list(filter(is_url, given))
    if 0 < len(urls) < len(given):
        raise _error(
            reader, f"{redacted(urls[0])} is a URL among local paths. Read each kind, and concatenate them."
        )


def _images(by_class: list[list[ClassFolder]]) -> list[list[Any]]:
    """Return each class's images. Raise if another file may be one too."""
    names = [f"{folder.path}/{name}" for folder in chain(*by_class) for name in folder.names]
    own = iter(own_files("", names, IMAGES, _IMAGE_FOLDER))
    return [[file for folder in folders for file in compress(folder.files, own)] for folders in by_class]


def _add_classes(found: ClassFolders, listing: Listing, depth: int) -> None:
    """Add the class folders that lie `depth` levels below a listing's root. An empty one is a class too."""
    folders: dict[str, ClassFolder] = {}
    pairs = zip(listing.names, listing.remote or listing.paths, strict=True)
    for name, file in sorted(pairs, key=lambda pair: pair[0]):
        *above, below = name.split("/", depth + 1)
        if len(above) > depth:
            folder = "/".join(above)
            if folder not in folders:
                folders[folder] = ClassFolder(f"{listing.root}/{folder}", [], [])
                found.setdefault(above[-1], []).append(folders[folder])
            folders[folder].names.append(below)
            folders[folder].files.append(file)
    if listing.is_folder or depth:
        for parent in {folder.rpartition("/")[0] for folder in folders}:
            for entry, is_folder in listing.entries(parent):
                if is_folder and not is_hidden(entry):
                    found.setdefault(entry, [])


def _refuse_stray_images(root: str, names: list[str]) -> None:
    """One picture beside the class folders may be a cover, but several may be data that has no label."""
    if len(strays := [name for name in names if "/" not in name and kind_of(name) == IMAGES.own]) > 1:
        raise _error(
            _IMAGE_FOLDER,
            f"{root} has {len(strays):,} images that are in no class folder, such as {min(strays)}. Move them into "
            "one, or give class_names= to leave them out. To read images with no labels, use read_files.",
        )


def _remote_classes(urls: list[str], access: Access, wanted: Any) -> ClassFolders:
    found: ClassFolders = {}
    for url in urls:
        # As for local folders, a glob stands for one level.
        if not (listing := list_matches(url.replace("**", "*"), access)).names:
            raise _error(_IMAGE_FOLDER, f"no folder matches {redacted(url)}. Check the path.")
        assert listing.location
        store, root = listing.location
        wildcards = store.path.rstrip("/")[len(root) :].strip("/")
        if wanted is None and listing.is_folder and any("/" in name for name in listing.names):
            _refuse_stray_images(redacted(url), listing.names)
        _add_classes(found, listing, 0 if listing.is_folder else wildcards.count("/") + 1)
    return found


def _local_classes(roots: list[str], wanted: Any) -> ClassFolders:
    found: ClassFolders = {}
    for root in roots:
        entries = visible_entries(root)
        if wanted is None and any(is_folder for _, is_folder in entries):
            _refuse_stray_images(root, [entry for entry, is_folder in entries if not is_folder])
        for entry, is_folder in entries:
            if is_folder:
                folder = os.path.join(root, entry)
                unwanted = isinstance(wanted, list | tuple) and entry not in wanted
                paths = [] if unwanted else list(files_under(folder, (os.path.realpath(root),)))
                names = [path[len(folder) + 1 :] for path in paths]
                found.setdefault(entry, []).append(ClassFolder(folder, names, paths))
    return found


def _local_roots(given: list[str]) -> list[str]:
    roots: list[str] = []
    for pattern in given:
        if os.path.isfile(absolute := os.path.abspath(pattern)):
            raise _error(
                _IMAGE_FOLDER, f"{absolute} is a file. Give the folder that has a sub-folder for each class."
            )
        matches = list(filter(os.path.isdir, local_matches(pattern, recursive=False)))
        if not matches:
            raise _error(_IMAGE_FOLDER, f"no folder matches {absolute}. Check the path.")
        roots += map(os.path.abspath, matches)
    return roots


def _classes(reader: str, roots: list[str], found: list[str], given: Sequence[str] | None) -> list[str]:
    if not found:
        raise _error(
            reader,
            f"{_some(roots)} has no sub-folders. Put each class's files in its own, such as "
            f"{os.path.join(roots[0], 'cat', '1.jpg')}, or give the folder above.",
        )
    if given is None:
        return found
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if not isinstance(given, list | tuple) or not all(isinstance(item, str) for item in given):
        raise _error(reader, f"class_names must be a list of strings, not {given!r}.")
    if repeated := [item for item, count in Counter(given).items() if count > 1]:
        raise _error(reader, f"class_names has {_some(repeated)} more than once. Name each class once.")
    if set(given).isdisjoint(found):
        raise _error(
            reader, f"class_names must name some sub-folders of {_some(roots)}, which are {_some(found)}."
        )
    return list(given)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _error(reader: str, problem: str) -> PipelineError:
    return PipelineError(f"{reader}: {problem}")
