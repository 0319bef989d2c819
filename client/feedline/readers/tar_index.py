"""Finds where each sample of a WebDataset shard lies, and which samples are bad.

Any later member could belong to a sample, so all of a shard's headers are scanned before its first sample
is given. A remote shard is copied to a temporary file for that. The result is kept in the index cache.
"""

import io
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from posixpath import normpath

import numpy as np

from feedline.io.compression import NONE
from feedline.io.files import BLOCK_BYTES, File
from feedline.io.stores import RemoteError
from feedline.readers import data_names, index_cache, tar
from feedline.readers.index_cache import Index
from feedline_engine.process.machine import cache_folder

LARGEST_SAMPLE = 1 << 30
KEY = "__key__"
_MOST_LINKS = 8  # in a chain from a link to its file
_WORTH_A_REQUEST = 1 << 23  # bytes of a remote file that are quicker to skip than to read


def key_and_extension(member: tar.Member) -> tuple[str, str] | None:
    """Split a sample's member at the first dot of its base name, as the webdataset package does."""
    name = member.name
    if "/" in name:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if name.endswith("/") or any(p == "__MACOSX" or (p[0] == "." and p != "..") for p in parts):
            return None
        name = "/".join(parts)
    dot = name.find(".", name.rfind("/") + 1)
    return (name[:dot], name[dot + 1 :].lower()) if dot > 0 and member.kind != tar.OTHER else None


def skip(file: File, stream: io.BufferedIOBase, count: int) -> bool:
    """Skip `count` bytes, and return whether there were that many."""
    if not file.compressed and (not file.remote or count > _WORTH_A_REQUEST):
        return count <= file.size and stream.seek(count, io.SEEK_CUR) <= file.size
    while count and (data := stream.read(min(count, BLOCK_BYTES))):
        count -= len(data)
    return not count


class _IndexBuilder:
    """Groups a shard's members into samples, and notes the samples that are bad."""

    def __init__(self) -> None:
        self._spans = array("q")
        self._faults: dict[int, str] = {}
        self._rows: dict[str, int] = {}  # where each key's position is in the spans
        #: By name, a file's position and size, or a link's target.
        self._contents: dict[str, list[int] | str] = {}
        #: Each link, with its sample's key and its content.
        self._links: list[tuple[str, tar.Member, list[int] | str]] = []
        self._documents: set[int] = set()  # These rows hold only files such as a README.
        self._key: str | None = None  # of the sample to which the next member may belong
        self._extensions: set[str] = set()
        self._end = 0

    def add(self, member: tar.Member) -> None:
        self._end = member.position
        if member.kind == tar.END:
            self._key = None
            return
        content: list[int] | str = [member.start, member.size]
        if member.kind == tar.LINK:
            # A hard link means the last member of that name so far, and a symbolic one may point forwards.
            target = normpath(member.target)
            content = self._contents.get(target, target)
        if member.kind in (tar.FILE, tar.LINK):
            self._contents[normpath(member.name)] = content
        if named := key_and_extension(member):
            self._add_file(member, *named)
            if member.kind == tar.LINK:
                self._links.append((named[0], member, content))

    def _add_file(self, member: tar.Member, key: str, extension: str) -> None:
        if key != self._key:
            self._key, self._extensions = key, {KEY}
            if key in self._rows:
                self._fail(
                    key,
                    f"has members that lie apart: {member.name!r:.200} is at byte {member.position}. "
                    "Write each sample's files in a row, as `tar --sort=name` does.",
                )
            else:
                self._rows[key] = len(self._spans)
                self._documents.add(len(self._spans))
                self._spans.extend((member.position, 0))
        row = self._rows[key]
        if row in self._documents and not data_names.is_document(member.name):
            self._documents.remove(row)
        length = member.end - self._spans[row]
        if length > LARGEST_SAMPLE:
            self._fail(key, f"has {length:,} bytes, over the limit of {LARGEST_SAMPLE:,}.")
        elif member.kind == tar.SPARSE:
            self._fail(key, f"has the sparse file {member.name!r:.200}. Write the shard without --sparse.")
        elif extension in self._extensions:
            self._fail(key, f"has {extension!r:.80} twice. Give each sample a name of its own.")
        elif self._spans[row] not in self._faults:
            self._spans[row + 1] = length
        self._extensions.add(extension)

    def _fail(self, key: str, problem: str) -> None:
        row = self._rows[key]
        self._spans[row + 1] = 0
        self._faults.setdefault(self._spans[row], f"the sample {key!r:.200} {problem}")

    def stop_at(self, damage: str) -> None:
        """Report damage in the place of the last sample, since the damage may hide more of that sample."""
        lost = f"{damage}. The rest of the shard is lost: copy or write it again."
        if self._key is not None and self._rows[self._key] == len(self._spans) - 2:
            position = self._spans[-2]
            if earlier := self._faults.get(position):
                self._faults[position] = f"{earlier} Also, {lost}"
            self._fail(self._key, f"may be incomplete, because {lost}")
        else:
            self._spans.extend((self._end, 0))
            self._faults[self._end] = lost

    def result(self) -> Index:
        links = {}
        for key, member, content in self._links:
            for _ in range(_MOST_LINKS):
                content = self._contents.get(content, content) if isinstance(content, str) else content
            if isinstance(content, str) or content[1] > LARGEST_SAMPLE:
                self._fail(
                    key,
                    f"has the link {member.name!r:.200}, and its file {member.target!r:.200} is not in the shard "
                    "or is too large. Write the shard with `tar --dereference`.",
                )
            else:
                links[member.position] = content
        spans = np.array(self._spans, np.int64).reshape(-1, 2)
        documents = [row // 2 for row in self._documents if self._spans[row] not in self._faults]
        return Index(np.delete(spans, documents, axis=0), self._faults, links)


def _scan(file: File) -> Index:
    builder = _IndexBuilder()
    with file.open() as stream:
        try:
            for member in tar.members(stream.read, partial(skip, file, stream)):
                builder.add(member)
        except tar.BrokenArchive as damage:
            builder.stop_at(str(damage))
        except Exception as error:  # Each decompressor has errors of its own.
            system_fault = isinstance(error, RemoteError | MemoryError) or getattr(error, "errno", None)
            if system_fault or not file.compressed:
                raise
            builder.stop_at(f"its {file.compression} stream is cut or corrupt ({error})")
    return builder.result()


def _saved_index(file: File) -> Index | None:
    if file.remote and not file.version:  # Nothing would show that the index is stale.
        return None
    return index_cache.load(file, f"tar {LARGEST_SAMPLE}")


def _new_index(file: File, copy: File) -> Index:
    return index_cache.save(file, f"tar {LARGEST_SAMPLE}", _scan(copy))


def shard_index(file: File) -> Index:
    """Return the spans of a local shard's samples, in which a bad sample has the length 0."""
    return _cached_index(file, index_cache.stamp(file))


@lru_cache(32)
def _cached_index(file: File, stamp: str) -> Index:
    return _saved_index(file) or _new_index(file, file)


@contextmanager
def _local_copy(blocks: Iterable[bytes], compression: str = NONE) -> Iterator[File]:
    """Write an unnamed file, which ends with its process. It is in the cache folder, since `/tmp` may be memory."""
    folder = None
    with suppress(OSError):
        folder = cache_folder()
    with tempfile.TemporaryFile(dir=folder) as copy:
        copy.writelines(blocks)
        copy.flush()
        yield replace(File.at(f"/proc/self/fd/{copy.fileno()}"), compression=compression)


def open_indexed(stack: ExitStack, file: File) -> tuple[File, Index]:
    """Return the shard or a temporary copy of it, and its index. A remote shard is fetched once either way."""
    if not file.remote:
        index = shard_index(file)
    elif (saved := _saved_index(file)) is not None:
        index = saved
    else:
        copy = stack.enter_context(_local_copy(replace(file, compression=NONE).blocks(), file.compression))
        file, index = copy, _new_index(file, copy)
    if index.links and not file.plain:  # A link's bytes may be anywhere.
        file = stack.enter_context(_local_copy(_up_to(file, index)))
    return file, index


def _up_to(file: File, index: Index) -> Iterator[bytes]:
    """Yield the content that the index refers to. Damage may follow it."""
    left = max(int(index.spans.sum(axis=1).max()), *map(sum, index.links.values()))
    with suppress(EOFError):
        for block in file.blocks():
            yield block
            left -= len(block)
            if left <= 0:
                return
