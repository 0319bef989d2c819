"""File names as tf.data takes them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feedline.sources.files import File, find_files, is_url, local_matches, local_path, names_in
from feedline.sources.memory import Slices
from feedline.sources.stores import public
from feedline_protocol.collate import objects
from feedline_protocol.errors import PipelineError
from feedline_protocol.stamps import stamp


class FileNames(Slices):
    """Names for a later operator to open, so a change in their files changes the fingerprint."""

    fingerprint_is_fixed = False
    of_paths = True

    def __init__(self, names: list[str]) -> None:
        super().__init__(objects(names))
        self._names = os.fsencode("\0".join(names))

    def __fingerprint__(self) -> Any:
        names = os.fsdecode(self._names).split("\0")
        return [(name, None if is_url(name) else stamp(name)) for name in names]


def named_file(name: str, reader: str, compression: str, storage_options: Mapping[str, Any] | None) -> File:
    """Exactly that file: the name is not a pattern, and its suffix means nothing."""
    advice = "For a folder or a pattern, pass Dataset.list_files(pattern)."
    if is_url(name):
        file, *others = find_files(name, reader, compression, storage_options)
        if others:
            raise PipelineError(
                f"{reader} takes names of files, but {public(name)} stands for several. {advice}"
            )
        return file
    path = os.path.abspath(local_path(name))
    if not os.path.isfile(path):
        raise PipelineError(f"{reader} found no file named {path}. {advice}")
    return replace(File.at(path), compression=compression)


def matching_names(patterns: Any, storage_options: Mapping[str, Any] | None) -> list[str]:
    """The matches of all patterns, sorted together. As in tf.data, a local folder is a match like any other."""
    names: list[str] = []
    for pattern in names_in(patterns, "list_files"):
        if is_url(pattern):
            names += [file.address for file in find_files(pattern, "list_files", None, storage_options)]
        elif found := local_matches(path := local_path(pattern)):
            names += found
        else:
            raise PipelineError(f"list_files found no file at {os.path.abspath(path)}. Check the pattern.")
    if not names:
        raise PipelineError("list_files was given an empty list of patterns.")
    return sorted(names)
