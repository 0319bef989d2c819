"""Turns the paths, globs, folders and URLs that a reader is given into a list of files."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from feedline.io.compression import NONE, chosen_compression
from feedline.io.files import File, PathNames, is_hidden, is_url
from feedline.io.remote import find_remote
from feedline.io.stores import public
from feedline_protocol.errors import PipelineError

_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")


def names_in(given: Any, reader: str) -> list[str]:
    """Flatten a name, or lists or arrays of names."""
    if isinstance(given, str | bytes | os.PathLike):
        return [os.fsdecode(given)]
    if isinstance(given, np.ndarray):
        return names_in(given.tolist(), reader)
    if not np.iterable(given):
        raise PipelineError(f"{reader} takes paths, not {given!r:.80}.")
    return [name for part in given for name in names_in(part, reader)]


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
    while root and not os.path.isdir(root):  # a folder's name may have brackets
        root = os.path.dirname(root)
    tail = pattern[len(root) :].lstrip("/")
    named = tail.split("/")
    return sorted(
        os.path.join(root, match)
        for match in glob.glob(tail, root_dir=root or None, recursive=recursive)
        if not any(is_hidden(part) and part not in named for part in match.split("/"))
    )


def find_files(
    paths: PathNames,
    reader: str,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    suffixes: tuple[str, ...] = (),
) -> list[File]:
    """Return the files for the function named `reader`, or raise a PipelineError if there are none.

    A list keeps its order. The files of a glob or a folder are sorted, and hidden ones are left out.
    If some of a folder's files have one of `suffixes`, perhaps before a compression's, only those count.
    """
    found: list[File] = []
    for text in names_in(paths, reader):
        if is_url(text):
            files = find_remote(text, storage_options)
        else:
            files = _find_local(text := os.path.abspath(local_path(text)))
        if not files:
            raise PipelineError(f"{reader} found no file at {public(text)}. Check the path or the pattern.")
        typed = [file for file in files if _has_suffix(file.path, suffixes)]
        found += typed if typed and (os.path.isdir(text) or not glob.has_magic(text)) else files
    if not found:
        raise PipelineError(f"{reader} was given an empty list of files.")
    return [replace(file, compression=chosen_compression(file.path, compression)) for file in found]


def _has_suffix(path: str, suffixes: tuple[str, ...]) -> bool:
    name = os.path.basename(path).lower()
    bare = name if chosen_compression(name, None) == NONE else os.path.splitext(name)[0]
    return name.endswith(suffixes) or _SHARD_NUMBER.sub("", bare).endswith(suffixes)


def _find_local(pattern: str) -> list[File]:
    found: set[str] = set()
    for match in local_matches(pattern):
        found.update(files_under(match) if os.path.isdir(match) else [match])
    return list(map(File.at, sorted(found)))


def files_under(folder: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the visible files at any depth. Links are followed, unless they lead to one of `ancestors`."""
    if (real := os.path.realpath(folder)) not in ancestors:
        for name, is_folder in visible_entries(folder):
            path = os.path.join(folder, name)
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
