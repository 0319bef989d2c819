"""`File`: one version of a local or remote file, and the ways to open it."""

import codecs
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Annotated, BinaryIO, TypeAlias

from feedline.io.compression import NONE, decompressed
from feedline.io.stores import Store
from feedline_protocol.errors import PipelineError

#: Marks the arguments that a pipeline file resolves against its own folder.
PATH_MARK = "path"
PathName: TypeAlias = Annotated[str | os.PathLike[str], PATH_MARK]
PathNames: TypeAlias = Annotated[str | os.PathLike[str] | Sequence[str | os.PathLike[str]], PATH_MARK]


BLOCK_BYTES = 1 << 20
# Spark, Hadoop, macOS, Windows and Synology's disks leave these beside the data.
_NOT_DATA = (
    *("_SUCCESS", "_metadata", "_common_metadata", "_temporary"),
    *("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"),
)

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
        now = File.at(self.path)
        return replace(self, size=now.size, version=now.version)

    def open_raw(self) -> BinaryIO:
        """Open the stored bytes, which are always seekable."""
        if self.location:
            from feedline.io.ranges import RangeReader

            return io.BufferedReader(RangeReader(*self.location, self.size, self.version))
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
        """Open the content, decompressed."""
        with self.open_raw() as raw:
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
    return name.startswith(".") or name in _NOT_DATA


def _as_utf8(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("feedline.mark")
    for block in blocks:
        yield decoder.decode(block).encode(errors="surrogatepass")
    yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


# Bytes that do not decode become a lone surrogate. That is not valid UTF-8, so only their line fails.
codecs.register_error("feedline.mark", lambda error: ("\udcff", getattr(error, "end", 0)))
