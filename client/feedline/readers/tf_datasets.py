"""tf.data's three file datasets, with its arguments and rules."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from feedline import checks
from feedline.dataset import Dataset
from feedline.io.compression import chosen_compression
from feedline.io.files import BLOCK_BYTES, File, PathName, PathNames
from feedline.io.listing import patterns_in
from feedline.io.stores import Access
from feedline.readers.finding import remote_access
from feedline.readers.lines import Lines, line_starts
from feedline.readers.records import FileRecords, SpannedRecords
from feedline.readers.tfrecord import TFRecords
from feedline.sources.file_names import named_file
from feedline.sources.memory import Slices
from feedline_engine.plan import AUTOTUNE
from feedline_protocol.elements.collate import objects
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices


class ByteLines(Lines):
    """Lines as tf.data reads them: bytes, with every CR deleted."""

    drops_mark = False
    checks_start = False

    def decode_lines(self, data: bytes, file: File, first: int) -> tuple[Indices, list[Any]]:
        lines = data.replace(b"\r", b"").split(b"\n")
        if not lines[-1]:
            lines.pop()
        return first + line_starts(data)[: len(lines)], lines

    def holds_record(self, data: bytes, starts: Indices) -> slice:
        # CRs alone after the last newline are not a line.
        return slice(None if data[starts[-1] :].strip(b"\r") else -1)

    def decode_span(self, data: bytes, file: File, position: int) -> bytes:
        return data.replace(b"\r", b"").removesuffix(b"\n")

    def spec(self) -> TensorSpec:
        return TensorSpec((), object)


class FixedLengthRecords(SpannedRecords):
    """Records of one length. Bytes that are left over before the footer count as one bad record."""

    def __init__(
        self, files: list[File], length: int, header: int, footer: int, split_bytes: int = BLOCK_BYTES
    ) -> None:
        self.record_bytes, self.header, self.footer = length, header, footer
        self._part_bytes = max(1, split_bytes // length) * length
        super().__init__(files)

    def _body(self, file: File) -> int:
        return file.size - self.header - self.footer

    def part_count(self, file: File) -> int:
        return -(-self._body(file) // self._part_bytes) if file.plain and self._body(file) >= 0 else 1

    def _range(self, file: File, part: int) -> tuple[int, int]:
        start = self.header + part * self._part_bytes
        return start, min(start + self._part_bytes, file.size - self.footer)

    def read_part(self, file: File, part: int) -> Iterator[tuple[Indices, list[Any]]]:
        if not file.plain or self._body(file) < 0:
            yield from self._stream(file)
        else:
            start, stop = self._range(file, part)
            with file.open_raw() as raw:
                raw.seek(start)
                yield self._records(raw.read(stop - start), start)

    def _stream(self, file: File) -> Iterator[tuple[Indices, list[Any]]]:
        held, position, size = bytearray(), self.header, 0
        for block in file.blocks():
            held += block[max(0, self.header - size) :]
            size += len(block)
            # The last bytes so far may be the footer.
            if (ready := (len(held) - self.footer) // self.record_bytes * self.record_bytes) > 0:
                yield self._records(bytes(held[:ready]), position)
                del held[:ready]
                position += ready
        if size < self.header + self.footer:
            yield np.zeros(1, np.int64), [self._too_short(size)]
        elif rest := held[: len(held) - self.footer]:
            yield self._records(bytes(rest), position)

    def _records(self, data: bytes, position: int) -> tuple[Indices, list[Any]]:
        length = self.record_bytes
        records: list[Any] = [data[at : at + length] for at in range(0, len(data), length)]
        if rest := len(data) % length:
            records[-1] = self._partial(rest)
        return np.arange(position, position + len(data), length), records

    def find_spans(self, file: File, part: int) -> Indices:
        if self._body(file) < 0:
            return np.zeros((1, 2), np.int64)
        start, stop = self._range(file, part)
        starts = np.arange(start, stop, self.record_bytes)
        return np.stack([starts, np.diff(starts, append=stop)], axis=1)

    def decode_span(self, data: bytes, file: File, position: int) -> bytes:
        if len(data) < self.record_bytes:
            raise self._partial(len(data)) if data else self._too_short(file.size)
        return data

    def _partial(self, length: int) -> ValueError:
        return ValueError(
            f"the last record has {length:,} of its {self.record_bytes:,} bytes. "
            "Check record_bytes, header_bytes and footer_bytes."
        )

    def _too_short(self, size: int) -> ValueError:
        return ValueError(
            f"the file holds {size:,} bytes, fewer than its header and footer "
            f"({self.header:,} and {self.footer:,}). Check header_bytes and footer_bytes."
        )

    def spec(self) -> TensorSpec:
        return TensorSpec((), object)


def TFRecordDataset(
    filenames: PathNames | Dataset,
    compression_type: str | None = None,
    buffer_size: int | None = None,
    num_parallel_reads: int | None = None,
    name: str | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Read each record of TFRecord files as `bytes`, as tf.data does. Needs the `tfrecord` extra.

    Args:
        filenames: A name, a list or array of names, or a Dataset of them. Braces work, but not globs or folders.
        compression_type: `"GZIP"`, `"ZLIB"`, `"ZSTD"`, `"BZ2"` or `"XZ"`. The suffix is ignored.
        buffer_size: Accepted, and has no effect.
        num_parallel_reads: How many files give a record in turn. This sets only the order.
        name: The operator's name in errors and statistics.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
    """
    access = remote_access(storage_options, cache_dir, cache_size)
    reader = _Reader("TFRecordDataset", TFRecords, compression_type, access, name)
    return reader.dataset(filenames, buffer_size, num_parallel_reads)


def TextLineDataset(
    filenames: PathNames | Dataset,
    compression_type: str | None = None,
    buffer_size: int | None = None,
    num_parallel_reads: int | None = None,
    name: str | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Read each line of files as `bytes`, as tf.data does.

    A line ends at LF, and every CR is deleted. A byte order mark and invalid UTF-8 are kept.

    Args:
        filenames: A name, a list or array of names, or a Dataset of them. Braces work, but not globs or folders.
        compression_type: `"GZIP"`, `"ZLIB"`, `"ZSTD"`, `"BZ2"` or `"XZ"`. The suffix is ignored.
        buffer_size: Accepted, and has no effect.
        num_parallel_reads: How many files give a record in turn. This sets only the order.
        name: The operator's name in errors and statistics.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
    """
    access = remote_access(storage_options, cache_dir, cache_size)
    reader = _Reader("TextLineDataset", ByteLines, compression_type, access, name)
    return reader.dataset(filenames, buffer_size, num_parallel_reads)


def FixedLengthRecordDataset(
    filenames: PathNames | Dataset,
    record_bytes: int,
    header_bytes: int | None = None,
    footer_bytes: int | None = None,
    buffer_size: int | None = None,
    compression_type: str | None = None,
    num_parallel_reads: int | None = None,
    name: str | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: PathName | None = None,
    cache_size: int | str | None = None,
) -> Dataset:
    """Read records of one length as `bytes`, as tf.data does.

    Bytes that are left over are one failure, after the file's whole records.

    Args:
        filenames: A name, a list or array of names, or a Dataset of them. Braces work, but not globs or folders.
        record_bytes: The length of a record.
        header_bytes: The bytes to drop from the start of each file, after decompression.
        footer_bytes: The bytes to drop from its end.
        buffer_size: Accepted, and has no effect.
        compression_type: `"GZIP"`, `"ZLIB"`, `"ZSTD"`, `"BZ2"` or `"XZ"`. The suffix is ignored.
        num_parallel_reads: How many files give a record in turn. This sets only the order.
        name: The operator's name in errors and statistics.
        storage_options: Arguments for a URL's fsspec file system.
        cache_dir: A local folder that keeps what is fetched from URLs, for later epochs and other ranks.
        cache_size: The most that it holds, such as `"50GB"`. The default is half of the disk's free space.
    """
    source = partial(
        FixedLengthRecords,
        length=checks.integer(record_bytes, "record_bytes", 1),
        header=checks.integer(header_bytes or 0, "header_bytes", 0),
        footer=checks.integer(footer_bytes or 0, "footer_bytes", 0),
    )
    access = remote_access(storage_options, cache_dir, cache_size)
    reader = _Reader("FixedLengthRecordDataset", source, compression_type, access, name)
    return reader.dataset(filenames, buffer_size, num_parallel_reads)


@dataclass(frozen=True)
class _Reader:
    """Makes a file dataset. It is also the function that `flat_map` or `interleave` calls with each name."""

    title: str
    source: Callable[[list[File]], FileRecords]
    compression: str | None
    access: Access
    name: str | None
    #: The files that it will be called for, if known, so that a change in them changes the fingerprint.
    files: tuple[File, ...] = ()

    def dataset(
        self, filenames: PathNames | Dataset, buffer_size: int | None, parallel_reads: int | None
    ) -> Dataset:
        compression = self._compression()
        if buffer_size is not None:  # Feedline sizes its own reads, so the value is only checked.
            checks.integer(buffer_size, f"{self.title}'s buffer_size", AUTOTUNE)
        cycle = 1 if parallel_reads is None else checks.integer(parallel_reads, "num_parallel_reads")
        if cycle < 1 and cycle != AUTOTUNE:
            raise PipelineError(f"num_parallel_reads must be at least 1, or AUTOTUNE, not {cycle}.")
        reader, name = self, self.title if self.name is None else self.name
        if not isinstance(filenames, Dataset):
            names = patterns_in(filenames, self.title)
            files = [named_file(each, self.title, compression, self.access) for each in names]
            if not files:
                return Dataset.from_tensor_slices(objects([]), name=name)
            if cycle == 1 or len(files) == 1:
                return Dataset.from_source(self.source(files), name=name)
            reader = replace(self, files=tuple(files))
            paths = Slices(objects([file.address for file in files]))
            paths.of_paths = True
            filenames = Dataset._read(paths, "from_tensor_slices", None)
        if cycle == 1:
            return filenames.flat_map(reader, name=name)
        return filenames.interleave(reader, cycle_length=cycle, block_length=1, name=name)

    def _compression(self) -> str:
        return chosen_compression("", self.compression or "")

    def __call__(self, filenames: Any) -> Dataset:
        return self.dataset(filenames, None, None)

    def __fingerprint__(self) -> Any:
        return self._compression(), self.source(list(self.files)).__fingerprint__()

    def __sampled_fingerprint__(self) -> Any:
        return "Reader", self._compression(), self.source(list(self.files))
