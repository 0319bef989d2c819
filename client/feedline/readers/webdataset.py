"""Reads WebDataset shards: tar archives in which the files that share a name make one sample.

Any later member could belong to a sample, so all of a shard's headers are scanned before its first sample
is given. The result is kept in the index cache.
"""

import io
import os
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import chain, product
from math import prod
from typing import Any

import numpy as np

from feedline.dataset import Dataset
from feedline.io.files import BLOCK_BYTES, File, PathNames
from feedline.io.listing import find_files, local_path, names_in
from feedline.io.stores import RemoteError, public
from feedline.readers import index_cache, tar
from feedline.readers.index_cache import Index
from feedline.readers.records import SpannedRecords
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices

LARGEST_SAMPLE = 1 << 30
KEY = "__key__"
MOST_SHARDS = 1_000_000  # that one brace pattern may name
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}")
_LOOKUPS_AT_ONCE = 16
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
        self._links: dict[str, str] = {}  # by key
        self._key: str | None = None  # of the sample to which the next member may belong
        self._extensions: set[str] = set()
        self._end = 0

    def add(self, member: tar.Member) -> None:
        self._end = member.position
        if member.kind == tar.END:
            self._key = None
        elif named := key_and_extension(member):
            if member.kind == tar.LINK:
                self._links[named[0]] = member.name
            else:
                self._add_file(member, *named)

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
                self._spans.extend((member.position, 0))
        row = self._rows[key]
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
        for key, name in self._links.items():
            if key in self._rows:
                advice = "Write the shard with `tar --dereference --hard-dereference`."
                self._fail(key, f"has the link {name!r:.200}. {advice}")
        return Index(np.array(self._spans, np.int64).reshape(-1, 2), self._faults)


def _scan(file: File) -> Index:
    builder = _IndexBuilder()
    with file.open() as stream:
        try:
            for member in tar.members(stream.read, partial(skip, file, stream)):
                builder.add(member)
        except tar.BrokenArchive as damage:
            builder.stop_at(str(damage))
        except Exception as error:  # each decompressor has errors of its own
            system_fault = isinstance(error, RemoteError | MemoryError) or getattr(error, "errno", None)
            if system_fault or not file.compressed:
                raise
            builder.stop_at(f"its {file.compression} stream is cut or corrupt ({error})")
    return builder.result()


def shard_index(file: File) -> Index:
    """Return the samples' spans, in which a bad sample has the length 0."""
    if file.remote and not file.version:  # nothing would show that a saved index is stale
        return _scan(file)
    return _cached_index(file, index_cache.stamp(file))


@lru_cache(32)
def _cached_index(file: File, stamp: str) -> Index:
    reader = f"tar {LARGEST_SAMPLE}"
    return index_cache.load(file, reader) or index_cache.save(file, reader, _scan(file))


class TarSamples(SpannedRecords):
    shuffle_buffer = 2_000  # samples are often photographs

    def find_spans(self, file: File, part: int) -> Indices:
        return shard_index(file).spans

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, list[Any]]]:
        found = shard_index(file)
        positions: list[int] = []
        samples: list[Any] = []
        at = 0
        with file.open() as stream:
            try:
                for position, length in found.spans.tolist():
                    if length:
                        skip(file, stream, position - at)
                        samples.append(_sample(stream.read(length)))
                        at = position + length
                    else:
                        samples.append(ValueError(found.faults[position]))
                    positions.append(position)
                    if position + length - positions[0] >= BLOCK_BYTES:
                        yield np.array(positions), samples
                        positions, samples = [], []
            except Exception:
                if samples:
                    yield np.array(positions), samples
                raise
        if samples:
            yield np.array(positions), samples

    def decode_span(self, data: bytes, file: File, position: int) -> dict[str, Any]:
        if not data:
            raise ValueError(
                shard_index(file).faults.get(position, "the shard has been cut since it was indexed.")
            )
        return _sample(data)


def _sample(data: bytes) -> dict[str, Any]:
    stream = io.BytesIO(data)
    sample: dict[str, Any] = {KEY: ""}
    for member in tar.members(stream.read, lambda count: stream.seek(count, io.SEEK_CUR) <= len(data)):
        if member.kind == tar.FILE and (named := key_and_extension(member)):
            sample[KEY] = named[0]
            sample[named[1]] = data[member.start : member.start + member.size]
        if member.end == len(data):
            return sample
    raise ValueError("the shard has changed since it was indexed.")


def read_webdataset(
    path: PathNames,
    *,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Dataset:
    """Read each sample of tar shards, as a dict of `__key__` and each extension's bytes.

    The members of one shard that share a key make a sample. The same key in two shards makes two.

    Args:
        path: A file, glob, folder or URL, or a list of them. It may have `{000..127}` or `{train,val}` in it.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"`, `"zlib"` or `"none"`. The default goes by the suffix.
        storage_options: Arguments for a URL's fsspec file system.
        name: The operator's name in errors and statistics.
    """

    def find(paths: Any) -> list[File]:
        return find_files(paths, "read_webdataset", compression, storage_options, (".tar", ".tgz"))

    patterns = [pattern for item in names_in(path, "read_webdataset") for pattern in _expand_braces(item)]
    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:  # each URL costs a request
        files = list(chain(*pool.map(find, patterns))) if len(patterns) > 1 else find(patterns)
    return Dataset.from_source(TarSamples(files), name=name or "read_webdataset")


def _expand_braces(path: str) -> list[str]:
    if os.path.exists(local_path(path)):
        return [path]
    texts = _BRACES.split(path)
    choices = [_choices(text) if at % 2 else [text] for at, text in enumerate(texts)]
    if not 0 < (count := prod(map(len, choices))) <= MOST_SHARDS:
        raise PipelineError(
            f"read_webdataset: the braces in {public(path)} name {count:,} shards. "
            f"Write a range as {{first..last}}, with at most {MOST_SHARDS:,} in all."
        )
    # A range's first number says how many digits they all have.
    widths = [
        len(text.partition("..")[0]) if isinstance(c, range) else 0
        for text, c in zip(texts, choices, strict=True)
    ]
    return [
        "".join(str(part).zfill(width) for part, width in zip(parts, widths, strict=True))
        for parts in product(*choices)
    ]


def _choices(inside: str) -> Sequence[int | str]:
    if "," in inside:
        return inside.split(",")
    first, last = inside.split("..")
    return range(int(first), int(last) + 1)
