"""`File`: one version of a local or remote file, and the ways to open it."""

import codecs
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import Annotated, Any, BinaryIO, TypeAlias

from feedline.io.compression import NONE, decompressed
from feedline.io.ranges import BUFFER_BYTES, RangeReader
from feedline.io.stores import Store, Version
from feedline_protocol.errors import PipelineError

#: Marks the arguments that a pipeline file resolves against its own folder.
PATH_MARK = "path"
PathName: TypeAlias = Annotated[str | os.PathLike[str], PATH_MARK]
PathNames: TypeAlias = Annotated[str | os.PathLike[str] | Sequence[str | os.PathLike[str]], PATH_MARK]

BLOCK_BYTES = 1 << 20
# Spark, Hadoop, macOS, Windows and Synology's disks leave these beside the data.
_NOT_DATA = (
    *("_SUCCESS", "_metadata", "_common_metadata", "_temporary"),
    *("_delta_log", "_change_data", "_spark_metadata", "_symlink_format_manifest"),
    *("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"),
)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LONGEST_POINTER = 1024

Stamp: TypeAlias = tuple[int | str, ...]


@dataclass(frozen=True, slots=True)
class File:
    """A file as it was listed. Opening it fails if it has changed since."""

    path: str  # absolute, or a URL
    size: int
    version: int | str  # changes when the content does
    compression: str = NONE
    #: A remote file's store and its path there. Unlike `path`, they may hold credentials.
    location: tuple[Store, str] | None = field(default=None, repr=False, compare=False)
    #: A digest of the query that `path` leaves out, where no ETag tells such files apart.
    query: str = ""
    #: If set, `blocks` converts the content from this encoding to UTF-8.
    encoding: str | None = None
    #: A remote file's first bytes, where they have been fetched already.
    head: bytes = field(default=b"", repr=False, compare=False)

    @classmethod
    def at(cls, path: str) -> "File":
        return cls.of(path, size_and_time(path))

    @classmethod
    def of(cls, path: str, found: tuple[int, int] | str, compression: str = NONE) -> "File":
        """Make a local file from what `size_and_time` returned."""
        if isinstance(found, str):
            raise PipelineError(f"cannot read {path}: {found}.")
        return cls(path, *found, compression)

    def __getstate__(self) -> tuple[Any, ...]:
        return _fields_of(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        File.__init__(self, *state)

    @property
    def remote(self) -> bool:
        return is_url(self.path)

    @property
    def stamp(self) -> Stamp:
        """A value that differs for another file, and for a changed one."""
        return self.path, self.size, self.version, self.query

    @property
    def address(self) -> str:
        """The path or URL that finds the file again. Unlike `path`, it may hold credentials."""
        return self.location[0].url(self.location[1]) if self.location else self.path

    @property
    def compressed(self) -> bool:
        return self.compression != NONE

    @property
    def seekable(self) -> bool:
        """Whether the content is the stored bytes, so that reading can start anywhere."""
        return not self.compressed and self.encoding is None

    @property
    def plain(self) -> bool:
        """Whether the file is seekable and local, so that reading single records is cheap."""
        return self.seekable and not self.remote

    def current(self) -> "File":
        """Return the file as it is now. A remote one stays as it was listed."""
        if self.remote:
            return self
        return self.as_found(size_and_time(self.path))

    def as_found(self, found: tuple[int, int] | str) -> "File":
        """Return a local file as `size_and_time` has just found it."""
        if found == (self.size, self.version):
            return self
        now = File.of(self.path, found)
        return replace(self, size=now.size, version=now.version)

    def with_head(self, count: int) -> "File":
        """Fetch a remote file's first bytes, so that reading them again, here or in a worker, fetches nothing."""
        if not self.remote or len(self.head) >= min(count, self.size):
            return self
        with self.open_raw(until=count) as raw:
            head = raw.read(count)
            assert self.location
            downloads = self.location[0].downloads
            if downloads.whole_files and not downloads.enabled:
                head += raw.read()  # The server has sent the rest anyway.
            return replace(self, head=head)

    def open_raw(self, until: int | None = None) -> BinaryIO:
        """Open the stored bytes, which are always seekable.

        A remote file is fetched ahead, but not past `until`. With 0, only what is read is fetched.
        """
        file = self._open_remote(until) if self.location else self._open_local()
        try:
            if self.size < _LONGEST_POINTER:
                refuse_lfs_pointer(file.read(self.size))
                file.seek(0)
        except BaseException:
            file.close()
            raise
        return file

    def _open_remote(self, until: int | None) -> BinaryIO:
        assert self.location
        end = self.size if until is None else min(until, self.size)
        raw = RangeReader(*self.location, Version(self.size, self.version), self.stamp, self.head, end)
        return io.BufferedReader(raw, BUFFER_BYTES if end else 1)

    def _open_local(self) -> BinaryIO:
        file = open(self.path, "rb")  # noqa: SIM115
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.version):
            file.close()
            raise OSError(
                f"{self.path} has changed since this epoch began. The next epoch reads it as it is now."
            )
        return file

    @contextmanager
    def open(self, until: int | None = None) -> Iterator[io.BufferedIOBase]:
        """Open the content, decompressed. `until` is as for `open_raw`."""
        with self.open_raw(until) as raw:
            assert isinstance(raw, io.BufferedIOBase)
            yield decompressed(raw, self.compression) if self.compressed and self.size else raw

    def blocks(self) -> Iterator[bytes]:
        """Yield the content in blocks of about a megabyte. The bytes before any damage come before its error."""
        return _as_utf8(self._blocks(), self.encoding) if self.encoding else self._blocks()

    def _blocks(self) -> Iterator[bytes]:
        with self.open() as stream:
            parts, size = [], 0
            try:
                while part := stream.read1(BLOCK_BYTES - size):
                    parts.append(part)
                    size += len(part)
                    if size == BLOCK_BYTES:
                        block, parts, size = b"".join(parts), [], 0
                        yield block
            except Exception:
                if parts:
                    yield b"".join(parts)
                raise
            if parts:
                yield b"".join(parts)


# The dataclass's own methods for pickling take three times as long, which shows with 100,000 files.
_fields_of = attrgetter(*(each.name for each in fields(File)))


def size_and_time(path: str) -> tuple[int, int] | str:
    """Return a local file's size and modification time, or the reason why it has none."""
    try:
        status = os.stat(path)
    except OSError as error:
        return str(error.strerror)
    return status.st_size, status.st_mtime_ns


def refuse_lfs_pointer(data: bytes) -> bytes:
    """Return a file's bytes, or raise if they are a Git LFS pointer."""
    if len(data) < _LONGEST_POINTER and data.startswith(_LFS_POINTER):
        raise ValueError("the file is a Git LFS pointer, and not its content. Run `git lfs pull`.")
    return data


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith(("/", "file://"))


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_started_", "_committed_")) or name in _NOT_DATA


def _as_utf8(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("feedline.mark")
    for block in blocks:
        yield decoder.decode(block).encode(errors="surrogatepass")
    yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


# Bytes that do not decode become a lone surrogate. That is not valid UTF-8, so only their line fails.
codecs.register_error("feedline.mark", lambda error: ("\udcff", getattr(error, "end", 0)))
