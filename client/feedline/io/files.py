"""Finding and opening the files that a reader is given."""

import glob
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, BinaryIO, TypeAlias
from urllib.parse import unquote

import numpy as np

from feedline.io.compression import NONE, chosen_compression, decompressed
from feedline.io.stores import Store, public
from feedline_protocol.errors import PipelineError

PATH_MARK = "path"

PathName: TypeAlias = Annotated[str | os.PathLike[str], PATH_MARK]
PathNames: TypeAlias = Annotated[str | os.PathLike[str] | Sequence[str | os.PathLike[str]], PATH_MARK]


BLOCK_BYTES = 1 << 20
# Not data: what Spark, Hadoop, a Mac's archives, Windows and Synology's disks leave beside it.
_LITTER = (
    *("_SUCCESS", "_metadata", "_common_metadata", "_temporary"),
    *("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"),
)
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")

Stamp: TypeAlias = tuple[int | str, ...]


@dataclass(frozen=True, slots=True)
class File:
    path: str  # absolute, or a URL
    size: int
    version: int | str  # changes when the content does
    compression: str = NONE
    #: A remote file's store and its path there. Unlike `path`, they may hold credentials.
    location: tuple[Store, str] | None = field(default=None, repr=False, compare=False)
    #: A digest of the query that `path` leaves out, where no ETag tells such files apart.
    query: str = ""

    @classmethod
    def at(cls, path: str) -> "File":
        try:
            status = os.stat(path)
        except OSError as error:
            raise PipelineError(f"cannot read {path}: {error.strerror}.") from None
        return cls(path, status.st_size, status.st_mtime_ns)

    @property
    def remote(self) -> bool:
        return is_url(self.path)

    @property
    def stamp(self) -> Stamp:
        """Differs for another file, and for a changed one."""
        return self.path, self.size, self.version, self.query

    @property
    def address(self) -> str:
        """What finds the file again. Unlike `path`, it may hold credentials."""
        return self.location[0].url(self.location[1]) if self.location else self.path

    @property
    def compressed(self) -> bool:
        return self.compression != NONE

    def current(self) -> "File":
        """The file as it is now. A remote one stays as it was listed."""
        if self.remote:
            return self
        now = File.at(self.path)
        return replace(self, size=now.size, version=now.version)

    def open_raw(self) -> BinaryIO:
        """The stored bytes, seekable."""
        if self.remote:
            from feedline.io.remote import open_remote

            return open_remote(self)
        file = open(self.path, "rb")  # noqa: SIM115
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.version):
            file.close()
            raise OSError(
                f"{self.path} has changed since this epoch began. The next epoch reads it as it is now."
            )
        return file

    @contextmanager
    def open(self) -> Iterator[io.BufferedIOBase]:
        """The content: seekable, unless it is compressed."""
        with self.open_raw() as raw:
            assert isinstance(raw, io.BufferedIOBase)
            yield decompressed(raw, self.compression) if self.compressed and self.size else raw

    def blocks(self) -> Iterator[bytes]:
        """The content in blocks of about a megabyte. What comes before damage is yielded before it raises."""
        with self.open() as stream:
            parts, size = [], 0
            try:
                while part := stream.read1(BLOCK_BYTES - size):
                    parts.append(part)
                    if (size := size + len(part)) == BLOCK_BYTES:
                        block, parts, size = b"".join(parts), [], 0
                        yield block
            except Exception:
                if parts:
                    yield b"".join(parts)
                raise
            if parts:
                yield b"".join(parts)


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith(("/", "file://"))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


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
    """A `file://` URL may be escaped, as `Path.as_uri` writes it, or not, as fsspec takes it."""
    if not name.startswith("file://"):
        return os.path.expanduser(name)
    path = os.path.expanduser(re.sub(r"^file://(localhost(?=/))?", "", name))
    return path if os.path.exists(path) or glob.glob(path) else unquote(path)


def local_matches(pattern: str, recursive: bool = True) -> list[str]:
    """The path itself if it exists, else what it matches, without hidden files or what hidden folders hold."""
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
    """A list keeps its order. What a glob or a folder gives is sorted, and leaves out hidden files.

    If some of a folder's files have one of `suffixes`, perhaps before a compression's, only those count.
    """
    found: list[File] = []
    for text in names_in(paths, reader):
        if is_url(text):
            from feedline.io.remote import find_remote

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


def _find_local(path: str) -> list[File]:
    found = {file for match in local_matches(path) for file in _files_under(match, ())}
    return list(map(File.at, sorted(found)))


def _files_under(path: str, above: tuple[str, ...]) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in above:  # a link may lead back up
        try:
            names = os.listdir(path)
        except OSError as error:
            raise PipelineError(f"cannot list {path}: {error.strerror}.") from None
        for name in names:
            if not is_hidden(name):
                yield from _files_under(os.path.join(path, name), (*above, real))


_BUFFER_BYTES = 1 << 15


@contextmanager
def open_content(file: File, position: int = 0) -> Iterator[io.BufferedReader]:
    """A read fails only if its own bytes are damaged. Only a plain file can be opened at a position."""
    with file.open() as stream:
        if position:
            stream.seek(position)
        if isinstance(stream, io.BufferedReader) and not (file.compressed or file.remote):
            yield io.BufferedReader(stream.raw, _BUFFER_BYTES)
        else:
            yield io.BufferedReader(_Piecewise(stream), _BUFFER_BYTES)


class _Piecewise(io.RawIOBase):
    """A decompressor's own `read` is slow to call, and drops what it had when it meets damage."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto1(buffer)
