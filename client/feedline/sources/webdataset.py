"""WebDataset shards: tar files in which the files that share a name make one sample."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from math import prod
from typing import Any

import numpy as np

from feedline.annotations import PathNames
from feedline.dataset import Dataset
from feedline.sources import tar
from feedline.sources.files import BLOCK_BYTES, File, find_files, local_path, names_in
from feedline.sources.records import SpannedRecords
from feedline.sources.stores import public
from feedline.sources.tar_survey import KEY, key_and_extension, skip, survey
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices

MOST_SHARDS = 1_000_000  # that one brace pattern may name
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}")
_LOOKUPS_AT_ONCE = 16


class TarSamples(SpannedRecords):
    shuffle_buffer = 2_000  # samples are often photographs

    def find_spans(self, file: File, part: int) -> Indices:
        return survey(file).spans

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, list[Any]]]:
        found = survey(file)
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
                survey(file).faults.get(position, "the shard has been cut since it was indexed.")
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
    """Each sample of the tar files, as a dict of `__key__` and each extension's bytes.

    A path may have braces, as in `shard-{000..012}.tar` or `{train,val}.tar`.
    """

    def find(paths: Any) -> list[File]:
        return find_files(paths, "read_webdataset", compression, storage_options, (".tar", ".tgz"))

    patterns = [pattern for item in names_in(path, "read_webdataset") for pattern in _expanded(item)]
    if len(patterns) > 1:
        with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:  # each URL costs a request
            files = [file for found in pool.map(find, [[p] for p in patterns]) for file in found]
    else:
        files = find(patterns)
    return Dataset.from_source(TarSamples(files), name=name or "read_webdataset")


def _expanded(path: str) -> list[str]:
    if os.path.exists(local_path(path)):
        return [path]
    pieces = _BRACES.split(path)
    choices = [_choices(piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
    if not 0 < (count := prod(map(len, choices))) <= MOST_SHARDS:
        raise PipelineError(
            f"read_webdataset: the braces in {public(path)} name {count:,} shards. "
            f"Write a range as {{first..last}}, with at most {MOST_SHARDS:,} in all."
        )
    # A range's first number says how many digits they all have.
    widths = [
        len(piece.partition("..")[0]) if isinstance(c, range) else 0
        for piece, c in zip(pieces, choices, strict=True)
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
