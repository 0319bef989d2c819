"""Lists what a path, a glob, a folder or a URL stands for."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from feedline.io.braces import expand_braces
from feedline.io.files import File, is_hidden, is_url
from feedline.io.remote import entries_in, find_remote, parts_before_glob, readable
from feedline.io.stores import Access, Store
from feedline_protocol.errors import PipelineError


@dataclass(frozen=True, slots=True)
class Listing:
    """The visible files that one pattern stands for, sorted."""

    #: The folder that was named, or the last one before any wildcard. A URL's has no credentials.
    root: str
    #: Each file's path below the root, as it would be on disk.
    names: list[str]
    #: The last part of the pattern, or "*" for a folder.
    wanted: str
    is_folder: bool
    remote: list[File] | None = None
    #: For a URL, its store and the root's path there.
    location: tuple[Store, str] | None = None

    @property
    def paths(self) -> list[str]:
        prefix = os.path.join(self.root, "")
        return [prefix + name for name in self.names]

    @property
    def is_file(self) -> bool:
        return self.names == [self.wanted]

    def only(self, kept: list[bool]) -> "Listing":
        remote = self.remote and list(compress(self.remote, kept))
        return replace(self, names=list(compress(self.names, kept)), remote=remote)

    def read(self, name: str) -> bytes:
        """Return a small file in the root."""
        if self.location:
            return bytes(self.location[0].request("cat_file", f"{self.location[1]}/{name}"))
        return Path(self.root, name).read_bytes()

    def entries(self, below: str = "") -> list[tuple[str, bool]]:
        """Return the names in the root or in a folder relative to it, hidden ones too, and whether each is a folder."""
        if self.location:
            store, root = self.location
            while below.startswith(".."):
                root, below = root.rpartition("/")[0], below[3:]
            return entries_in(store, f"{root}/{below}".rstrip("/") if root else below)
        with suppress(OSError), os.scandir(os.path.join(self.root, below)) as entries:
            return [(entry.name, entry.is_dir()) for entry in entries]
        return []


def names_in(given: Any, reader: str) -> list[str]:
    """Flatten a name, or lists or arrays of names."""
    if isinstance(given, str | bytes | os.PathLike):
        return [os.fsdecode(given)]
    if isinstance(given, np.ndarray):
        return names_in(given.tolist(), reader)
    if not np.iterable(given):
        raise PipelineError(f"{reader} takes paths, not {given!r:.80}.")
    return [name for part in given for name in names_in(part, reader)]


def patterns_in(given: Any, reader: str) -> list[str]:
    """Like `names_in`, with braces expanded unless they are part of a name that exists."""
    names = [name if is_url(name) else local_path(name) for name in names_in(given, reader)]
    return [
        pattern
        for name in names
        for pattern in (expand_braces(name, reader) if "{" in name and not _exists(name) else [name])
    ]


def _exists(pattern: str) -> bool:
    return not is_url(pattern) and bool(local_matches(pattern))


def local_path(name: str) -> str:
    """Expand `~`, and turn a `file://` URL into a path. `Path.as_uri` escapes such a URL, and fsspec does not."""
    if not name.startswith("file://"):
        return os.path.expanduser(name)
    path = os.path.expanduser(re.sub(r"^file://(localhost(?=/))?", "", name))
    return path if os.path.exists(path) or glob.glob(path) else unquote(path)


def local_matches(pattern: str, recursive: bool = True) -> list[str]:
    """Return the path itself if it exists, or else its sorted matches that are not hidden."""
    if os.path.exists(pattern):
        return [pattern]
    root = pattern
    while root and not os.path.isdir(root):  # A folder's name may have brackets, so it is not globbed.
        root = os.path.dirname(root)
    tail = pattern[len(root) :].lstrip("/")
    named = tail.split("/")
    return sorted(
        os.path.join(root, match)
        for match in glob.glob(tail, root_dir=root or None, recursive=recursive)
        if not any(is_hidden(part) and part not in named for part in match.split("/"))
    )


def list_matches(pattern: str, access: Access) -> Listing:
    return _list_remote(pattern, access) if is_url(pattern) else _list_local(os.path.abspath(pattern))


def _list_local(pattern: str) -> Listing:
    found: set[str] = set()
    for match in local_matches(pattern):
        found.update(files_under(match) if os.path.isdir(match) else [match])
    root = pattern
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    start = len(os.path.join(root, ""))
    wanted = "*" if root == pattern else os.path.basename(pattern)
    return Listing(root, [path[start:] for path in sorted(found)], wanted, root == pattern)


def _list_remote(url: str, access: Access) -> Listing:
    store, files = find_remote(url, access)
    paths = [file.location[1] for file in files if file.location]
    parts = (store.path.partition("?")[0] if store.is_web else store.path).rstrip("/").split("/")
    prefix = "/".join([*parts, ""]).lstrip("/")
    is_file = paths == [store.path]
    is_folder = not is_file and all(path.lstrip("/").startswith(prefix) for path in paths)
    if is_folder:
        fixed = len(parts)
    else:
        fixed = len(parts) - 1 if is_file else parts_before_glob(parts)
    root = "/".join(parts[:fixed])
    start = len(readable(store, root).lstrip("/"))
    names = [readable(store, path).lstrip("/")[start:].lstrip("/") for path in paths]
    wanted = "*" if is_folder else readable(store, parts[-1])
    return Listing(store.name(root), names, wanted, is_folder, files, (store, root))


def files_under(folder: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the visible files at any depth. Links are followed, unless they lead to one of `ancestors`."""
    if (real := os.path.realpath(folder)) not in ancestors:
        prefix = os.path.join(folder, "")
        for name, is_folder in visible_entries(folder):
            path = prefix + name
            yield from files_under(path, (*ancestors, real)) if is_folder else [path]


def visible_entries(folder: str) -> list[tuple[str, bool]]:
    """Return the sorted names in a folder that are not hidden, and whether each is a folder."""
    try:
        with os.scandir(folder) as entries:
            return sorted((entry.name, entry.is_dir()) for entry in entries if not is_hidden(entry.name))
    except OSError as error:
        raise PipelineError(
            f"cannot list {error.filename}: {error.strerror}. Check its permissions."
        ) from None
