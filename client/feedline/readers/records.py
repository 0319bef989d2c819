"""Base classes for file formats: `FileRecords` reads in order, and `SpannedRecords` adds random access."""

import os
from abc import abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import accumulate, islice
from operator import is_
from typing import Any, ClassVar, Self

import numpy as np

from feedline.fingerprint import file_samples
from feedline.io.files import File, size_and_time
from feedline.readers import index_cache
from feedline.readers.in_workers import map_files
from feedline.stored_names import stored_class_name
from feedline_engine.source import MapAll, Source, SplitSource
from feedline_protocol.elements.columns import Values
from feedline_protocol.hashing import Indices
from feedline_protocol.indices import places

_POSITION_BITS = 42  # A record's number has its position in these low bits, and its file's number above.
_POSITION_MASK = (1 << _POSITION_BITS) - 1
_NO_SPANS = np.empty((0, 2), np.int64)
_GAP = 1 << 12  # bytes between records that are cheaper to read than to skip
_MOST_AT_ONCE = 1 << 23
# These attributes follow from the files and the other settings, so a sampled fingerprint leaves them out.
_DERIVED = ("shuffle_buffer", "drops_mark", "inferred")
# A file with at least this fraction of all parts gets a task for each part. Smaller files are indexed in groups.
_LARGE_FILE_SHARE = 1 / 256
_GROUP_BYTES = 1 << 24  # of the files that one task indexes
_LEAST_FILE_BYTES = 1 << 15  # A smaller file still counts as this much of a group.
_WORTH_SAVING = 1 << 18  # A smaller file is scanned as quickly as its index is loaded.


def record_numbers(files: int | Indices, positions: Indices) -> Indices:
    """Return the numbers of the records at `positions` in the files with these numbers."""
    return (files << _POSITION_BITS) + positions


class FileRecords(SplitSource):
    """Records that are read from files in order. Each part of a file is a split, which one worker reads.

    A subclass writes `read_part`, and `part_count` if a file can be cut. Its public attributes are its
    settings, which count in the fingerprint, so start any other attribute's name with an underscore.
    Set those that `part_count` needs before calling `__init__`, whose files come from `find_files`.
    """

    frozen = True
    #: What a position in a file counts, for messages.
    unit: ClassVar[str] = "byte"

    def __init__(self, files: list[File]) -> None:
        self._use(files)

    def _use(self, files: list[File]) -> None:
        """Take these files, at first and after any has changed. Extend this to read headers or footers."""
        self.files = files
        self._first_splits = [0, *accumulate(map(self.part_count, files))]

    def part_count(self, file: File) -> int:
        return 1

    @abstractmethod
    def read_part(self, file: File, part: int) -> Iterable[tuple[Indices, Values]]:
        """Yield the part's records in runs of a few megabytes at most, as (positions in the file, values).

        An exception among the values stands for one bad record. Raising one ends the part.
        """

    def describe_at(self, file: File, position: int) -> str:
        return f"{file.path}, {self.unit} {position}"

    def settings(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name != "files" and not name.startswith("_")
        }

    def set_if_given(self, **settings: Any) -> None:
        """Set those that are not None, so that a setting which a release adds changes no stored fingerprint."""
        for name, value in settings.items():
            if value is None:
                vars(self).pop(name, None)
            else:
                setattr(self, name, value)

    def current(self) -> Self:
        files = self._current_files()
        if all(map(is_, files, self.files)):
            return self
        changed = copy(self)
        changed._use(files)
        return changed

    def _current_files(self) -> list[File]:
        found = iter(map_files(size_and_time, [file.path for file in self.files if not file.location]))
        return [file if file.location else file.as_found(next(found)) for file in self.files]

    def __fingerprint__(self) -> Any:
        stamps = [(*file.stamp, file.compression) for file in self._current_files()]
        return stored_class_name(self), stamps, self.settings()

    def __sampled_fingerprint__(self) -> Any:
        settings = sorted(item for item in self.settings().items() if item[0] not in _DERIVED)
        given = [setting for setting in settings if setting[1] is not None]
        # A checkpoint counts in splits, so it does not fit files that are cut in another way.
        return stored_class_name(self), file_samples.of_files(self.files), self.split_count(), given

    def split_count(self) -> int:
        return self._first_splits[-1]

    def split_sizes(self) -> list[float]:
        counts = np.diff(self._first_splits)
        part_sizes = [file.size for file in self.files] / np.maximum(counts, 1)
        sizes: list[float] = np.repeat(part_sizes, counts).tolist()
        return sizes

    def read_split(self, split: int) -> Iterator[tuple[Indices, Values]]:
        number = bisect_right(self._first_splits, split) - 1
        for positions, values in self.read_part(self.files[number], split - self._first_splits[number]):
            yield record_numbers(number, np.asarray(positions, np.int64)), values

    def describe(self, number: int) -> str:
        return self.describe_at(self.files[number >> _POSITION_BITS], number & _POSITION_MASK)

    def describe_split(self, split: int) -> str:
        return self.files[bisect_right(self._first_splits, split) - 1].path


class SpannedRecords(FileRecords):
    """Records that are each one span of bytes, so that plain files get `len` and a whole shuffle.

    A subclass writes `find_spans` and `decode_span` as well as `read_part`. Both ways of reading must give
    the same records at the same positions. The index of spans is built and cached when it is first needed.
    """

    @abstractmethod
    def find_spans(self, file: File, part: int) -> Indices:
        """Return a row of (position, length) for each record that `read_part` gives, bad ones too.

        Where `read_part` raises, the last row has `~part` for its length.
        """

    @abstractmethod
    def decode_span(self, data: bytes, file: File, position: int) -> Any:
        """Return the record that these bytes hold, or raise if it is bad."""

    def can_index(self) -> bool:
        return all(file.plain for file in self.files)

    def indexed(self, map_all: MapAll) -> Source:
        counts = np.maximum(np.diff(self._first_splits), 1)
        large = counts >= _LARGE_FILE_SHARE * counts.sum()
        spans = self._index_by_parts(np.flatnonzero(large).tolist(), map_all)
        rest = np.flatnonzero(~large)
        weights = np.cumsum([max(self.files[number].size, _LEAST_FILE_BYTES) for number in rest.tolist()])
        groups = [(rest[chosen],) for _, chosen in places(weights // _GROUP_BYTES)]
        joined = np.concatenate([_NO_SPANS, *spans, *map_all(self._index_whole, groups)])
        if spans and groups:
            joined = joined[np.argsort(joined[:, 0] >> _POSITION_BITS, kind="stable")]
        return _Indexed(self, joined)

    def _index_by_parts(self, numbers: list[int], map_all: MapAll) -> list[Indices]:
        """Index files that are few or large, with a task for each part."""
        files = [self.files[number] for number in numbers]
        spans = {file: index.spans for file in files if (index := index_cache.load(file, self._index_name()))}
        missing = [file for file in dict.fromkeys(files) if file not in spans]
        scanned = iter(
            map_all(self._scan, [(f, part) for f in missing for part in range(self.part_count(f))])
        )
        for file in missing:
            spans[file] = np.concatenate([_NO_SPANS, *islice(scanned, self.part_count(file))])
            index_cache.save(file, self._index_name(), index_cache.Index(spans[file]))
        return [_numbered(number, spans[file]) for number, file in zip(numbers, files, strict=True)]

    def _index_whole(self, numbers: Indices) -> Indices:
        """Index a group of small files in one task."""
        found, name = [], self._index_name()
        for number in numbers.tolist():
            file = self.files[number]
            is_cached = file.size >= _WORTH_SAVING
            index = index_cache.load(file, name) if is_cached else None
            if index is None:
                parts = [self._scan(file, part) for part in range(self.part_count(file))]
                index = index_cache.Index(np.concatenate([_NO_SPANS, *parts]))
                if is_cached:
                    index_cache.save(file, name, index)
            found.append(_numbered(number, index.spans))
        return np.concatenate(found)

    def _index_name(self) -> str:
        return f"{type(self).__name__} {sorted(self.settings().items())}"

    def _scan(self, file: File, part: int) -> Indices:
        try:
            return self.find_spans(file, part).astype(np.int64, copy=False)
        except ValueError:  # Reading the part raises it again, in its place.
            return np.array([[0, ~part]])

    def decode_stored(self, data: bytes, file: File, position: int) -> Any:
        """Like `decode_span`, for bytes straight from the file. Override it if `read_part` converts them first."""
        return self.decode_span(data, file, position)


def _numbered(number: int, spans: Indices) -> Indices:
    return np.stack([record_numbers(number, spans[:, 0]), spans[:, 1]], axis=1)


class _Indexed(Source):
    """The records of a `SpannedRecords`, read in any order by their spans."""

    frozen = True

    def __init__(self, records: SpannedRecords, spans: Indices) -> None:
        self._records, self._spans = records, spans

    def __len__(self) -> int:
        return len(self._spans)

    def __fingerprint__(self) -> Any:
        return self._records.__fingerprint__()

    def __sampled_fingerprint__(self) -> Any:
        return self._records.__sampled_fingerprint__()

    def numbers(self, indices: Indices) -> Indices:
        return np.asarray(self._spans[indices, 0])

    def read(self, indices: Indices) -> list[Any]:
        numbers, lengths = self._spans.take(indices, axis=0).T
        values: list[Any] = [None] * len(indices)
        decode = self._records.decode_stored
        for number, rows in places(numbers >> _POSITION_BITS):
            file, starts = self._records.files[number], numbers[rows] & _POSITION_MASK
            if (least := int(lengths[rows].min())) < 0:
                deque(self._records.read_part(file, ~least), 0)  # This raises the error that ended the part.
                raise OSError(f"{file.path} has changed since it was indexed.")
            spans = zip(rows.tolist(), starts.tolist(), lengths[rows].tolist(), strict=True)
            low, high = int(starts.min()), int((starts + lengths[rows]).max())
            with file.open_raw() as raw:
                descriptor = raw.fileno()
                if high - low <= min(_MOST_AT_ONCE, _GAP * len(rows)):
                    data = os.pread(descriptor, high - low, low)
                    for row, start, length in spans:
                        values[row] = decode(data[start - low : start - low + length], file, start)
                else:
                    for row, start, length in spans:
                        values[row] = decode(os.pread(descriptor, length, start), file, start)
        return values

    def describe(self, index: int) -> str:
        return self._records.describe(int(self._spans[index, 0]))

    def spec(self) -> Any:
        return self._records.spec()
