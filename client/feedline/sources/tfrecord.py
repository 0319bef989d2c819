"""TFRecord files. A plain local one is cut into byte ranges, so that one large file feeds all workers."""

from collections.abc import Iterator, Mapping
from typing import Any

from feedline import checks
from feedline.annotations import PathNames
from feedline.dataset import Dataset
from feedline.sources import tfrecord_frames as frames
from feedline.sources.content import open_content
from feedline.sources.files import BLOCK_BYTES, File, find_files
from feedline.sources.records import SpannedRecords
from feedline_protocol.hashing import Indices
from feedline_protocol.specs import TensorSpec

_SPLIT_BYTES = 1 << 22
_SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec")


class TFRecords(SpannedRecords):
    """A record belongs to the part in which it starts.

    A part's first record is found by following the lengths from the last place known. Searching for
    a valid header would be quicker, but would be misled by records that hold TFRecord files.
    """

    def __init__(self, files: list[File], split_bytes: int = _SPLIT_BYTES) -> None:
        frames.crc32c()  # a missing extra is reported here, not by a worker
        self._split_bytes = split_bytes
        self._firsts: dict[tuple[File, int], int] = {}  # by part, as far as this process has seen
        super().__init__(files)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_firsts": {}}

    def part_count(self, file: File) -> int:
        return 1 if file.compressed or file.remote else -(-file.size // self._split_bytes)

    def _stop(self, file: File, part: int) -> int:
        return min(file.size, (part + 1) * self._split_bytes)

    def _first(self, file: File, part: int) -> int:
        known = next((each for each in range(part, 0, -1) if (file, each) in self._firsts), 0)
        position = self._firsts.get((file, known), 0)
        if known < part:
            with file.open_raw() as raw:
                for each in range(known, part):
                    _, position = frames.walk(raw.fileno(), position, self._stop(file, each), file.size)
                    self._firsts[file, each + 1] = position
        return position

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, list[Any]]]:
        whole = file.compressed or file.remote
        size = checks.LARGEST if file.compressed else file.size
        position, stop = (0, size) if whole else (self._first(file, part), self._stop(file, part))
        with open_content(file, position) as stream:
            for positions, records, end in frames.read_runs(
                stream.read, position, stop, size, min(BLOCK_BYTES, self._split_bytes)
            ):
                if not whole and end >= stop:
                    self._firsts[file, part + 1] = end
                yield positions, records

    def find_spans(self, file: File, part: int) -> Indices:
        with file.open_raw() as raw:
            starts, end = frames.walk(
                raw.fileno(), self._first(file, part), self._stop(file, part), file.size
            )
            self._firsts[file, part + 1] = end
            return frames.spans(raw.fileno(), starts, end)

    def decode_span(self, data: bytes, file: File, position: int) -> bytes:
        return frames.decode(data)

    def spec(self) -> TensorSpec:
        return TensorSpec((), object)


def read_tfrecord(
    path: PathNames,
    *,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Dataset:
    """Each record of the files, as `bytes`, with its checksums verified."""
    files = find_files(path, "read_tfrecord", compression, storage_options, _SUFFIXES)
    return Dataset.from_source(TFRecords(files), name=name or "read_tfrecord")
