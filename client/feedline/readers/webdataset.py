"""Reads WebDataset shards: tar archives in which the files that share a name make one sample."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any

import numpy as np

from feedline.dataset import Dataset
from feedline.io.files import BLOCK_BYTES, File, PathName, PathNames
from feedline.readers import data_names, tar
from feedline.readers.finding import find_files, remote_access
from feedline.readers.index_cache import Index
from feedline.readers.records import SpannedRecords
from feedline.readers.tar_index import KEY, key_and_extension, open_indexed, shard_index, skip
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices


class TarSamples(SpannedRecords):
    shuffle_buffer = 2_000  # Samples are often photographs, so the buffer is small.
    #: New names of fields, each with the extensions that may stand for it.
    rename: Mapping[str, tuple[str, ...]] | None = None

    def find_spans(self, file: File, part: int) -> Indices:
        return shard_index(file).spans

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, list[Any]]]:
        positions: list[int] = []
        samples: list[Any] = []
        at = held = 0
        with ExitStack() as stack:
            file, index = open_indexed(stack, file)
            stream = stack.enter_context(file.open())
            try:
                for position, length in index.spans.tolist():
                    if length:
                        skip(file, stream, position - at)
                        sample = _sample(stream.read(length), file, position, index)
                        at = position + length
                        held += length
                        if index.links:  # A link's bytes lie outside the sample's span.
                            held += sum(map(len, sample.values()))
                        samples.append(self._renamed_or_error(sample))
                    else:
                        samples.append(ValueError(index.faults[position]))
                    positions.append(position)
                    if held >= BLOCK_BYTES:
                        yield np.array(positions), samples
                        positions, samples, held = [], [], 0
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
        sample = self._renamed_or_error(_sample(data, file, position))
        if isinstance(sample, ValueError):
            raise sample
        return sample

    def _renamed_or_error(self, sample: dict[str, Any]) -> dict[str, Any] | ValueError:
        if not self.rename:
            return sample
        # All the extensions named are dropped, so that samples of either format have the same fields.
        named = set(chain.from_iterable(self.rename.values())) - {KEY}
        renamed = {name: value for name, value in sample.items() if name not in named}
        for name, extensions in self.rename.items():
            if (extension := next((each for each in extensions if each in sample), None)) is None:
                return ValueError(
                    f"the sample {sample[KEY]!r:.200} has no {' or '.join(extensions)} for {name!r}, only "
                    f"{list(sample)[1:]!r:.200}. Add its extension to rename=, or use ignore_errors()."
                )
            renamed[name] = sample[extension]
        return renamed


def _sample(data: bytes, file: File, position: int, index: Index | None = None) -> dict[str, Any]:
    stream = io.BytesIO(data)
    sample: dict[str, Any] = {KEY: ""}
    for member in tar.members(stream.read, lambda count: stream.seek(count, io.SEEK_CUR) <= len(data)):
        if named := key_and_extension(member):
            sample[KEY] = named[0]
            if member.kind == tar.LINK:
                start, size = (index or shard_index(file)).links[position + member.position]
                with file.open_raw() as raw:
                    sample[named[1]] = os.pread(raw.fileno(), size, start)
            else:
                sample[named[1]] = data[member.start : member.start + member.size]
        if member.end == len(data):
            return sample
    raise ValueError("the shard has changed since it was indexed.")


def read_webdataset(
    path: PathNames,
    *,
    rename: Mapping[str, str] | None = None,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
    name: str | None = None,
) -> Dataset:
    """Read each sample of tar shards, as a dict of `__key__` and each extension's bytes.

    The members of one shard that share a key make a sample. The same key in two shards makes two.

    Args:
        path: A file, glob, folder or URL, or a list of them. It may have `{000..127}` or `{train,val}` in it.
        rename: New names for fields, such as `{"image": "jpg;png"}`. Each takes the first extension that a sample has.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"`, `"zlib"` or `"none"`. The default goes by the suffix.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
        name: The operator's name in errors and statistics.
    """
    access = remote_access(storage_options, cache_dir, cache_size)
    source = TarSamples(find_files(path, "read_webdataset", compression, access, data_names.TAR))
    source.set_if_given(rename=_checked_rename(rename))
    return Dataset.from_source(source, name=name or "read_webdataset")


def _checked_rename(given: Any) -> dict[str, tuple[str, ...]] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or not all(
        isinstance(text, str) and text for text in chain(*given.items())
    ):
        raise PipelineError(
            f"read_webdataset's rename must be like {{'image': 'jpg;png'}}, not {given!r:.200}."
        )
    return {
        name: tuple(each.strip().lstrip(".").lower() for each in text.split(";"))
        for name, text in given.items()
    } or None
