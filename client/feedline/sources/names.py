"""File names as tf.data takes them."""

import glob
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.sources.files import File, find_files, is_hidden, is_url
from feedline_protocol.errors import PipelineError


def names_in(given: Any, reader: str) -> list[str]:
    """Flatten a name, or lists or arrays of names."""
    if isinstance(given, str | bytes | os.PathLike):
        return [os.fsdecode(given)]
    if isinstance(given, np.ndarray):
        return names_in(given.tolist(), reader)
    if not np.iterable(given):
        raise PipelineError(f"{reader} takes paths, not {given!r:.80}.")
    return [name for part in given for name in names_in(part, reader)]


def _local(name: str) -> str:
    return os.path.expanduser(name.removeprefix("file://"))


def named_file(name: str, reader: str, compression: str, storage_options: Mapping[str, Any] | None) -> File:
    """Exactly that file: the name is not a pattern, and its suffix means nothing."""
    advice = "For a folder or a pattern, pass Dataset.list_files(pattern)."
    if is_url(name):
        file, *others = find_files(name, reader, compression, storage_options)
        if others:
            raise PipelineError(f"{reader} takes names of files, but {name} stands for several. {advice}")
        return file
    path = os.path.abspath(_local(name))
    if not os.path.isfile(path):
        raise PipelineError(f"{reader} found no file named {path}. {advice}")
    return replace(File.at(path), compression=compression)


def matching_names(patterns: Any, storage_options: Mapping[str, Any] | None) -> list[str]:
    """The matches of all patterns, sorted together. As in tf.data, a local folder is a match like any other."""
    names: list[str] = []
    for pattern in names_in(patterns, "list_files"):
        if is_url(pattern):
            names += [file.path for file in find_files(pattern, "list_files", None, storage_options)]
        elif os.path.exists(path := _local(pattern)):
            names.append(path)
        elif found := [m for m in glob.glob(path, recursive=True) if not is_hidden(os.path.basename(m))]:
            names += found
        else:
            raise PipelineError(f"list_files found no file at {os.path.abspath(path)}. Check the pattern.")
    if not names:
        raise PipelineError("list_files was given an empty list of patterns.")
    return sorted(names)
