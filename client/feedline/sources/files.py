"""Finding the files that a reader is given."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

from feedline.annotations import PathNames
from feedline_protocol.errors import PipelineError


@dataclass(frozen=True)
class File:
    path: str
    size: int
    version: int  # changes when the content does

    @classmethod
    def at(cls, path: str) -> "File":
        try:
            status = os.stat(path)
        except OSError as error:
            raise PipelineError(f"cannot read {path}: {error.strerror}.") from None
        return cls(path, status.st_size, status.st_mtime_ns)

    def current(self) -> "File":
        now = File.at(self.path)
        return replace(self, size=now.size, version=now.version)

    def open(self) -> BinaryIO:
        return open(self.path, "rb")


def find_files(paths: PathNames, reader: str) -> list[File]:
    """A list keeps its order. What a glob or a folder gives is sorted, and leaves out hidden files."""
    patterns = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    found = []
    for pattern in patterns:
        if not isinstance(pattern, str | os.PathLike):
            raise PipelineError(f"{reader} takes paths, not {pattern!r:.80}.")
        path = os.path.abspath(os.path.expanduser(pattern))
        matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
        files = sorted({file for match in matches for file in _files_under(match)})
        if not files:
            raise PipelineError(f"{reader} found no file at {path}. Check the path or the pattern.")
        found += files
    return list(map(File.at, found))


def _files_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    for name in os.listdir(path):
        if not name.startswith("."):
            yield from _files_under(os.path.join(path, name))
