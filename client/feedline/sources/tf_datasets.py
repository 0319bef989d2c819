"""tf.data's three file datasets, with its arguments and rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from feedline import checks
from feedline.annotations import PathNames
from feedline.dataset import Dataset
from feedline.sources.byte_lines import ByteLines
from feedline.sources.compression import chosen_compression
from feedline.sources.files import File, names_in
from feedline.sources.fixed_length import FixedLengthRecords
from feedline.sources.memory import Slices
from feedline.sources.names import named_file
from feedline.sources.records import FileRecords
from feedline.sources.tfrecord import TFRecords
from feedline_protocol.collate import objects
from feedline_protocol.errors import PipelineError
from feedline_protocol.plan import AUTOTUNE


def TFRecordDataset(
    filenames: PathNames | Dataset,
    compression_type: str | None = None,
    buffer_size: int | None = None,
    num_parallel_reads: int | None = None,
    name: str | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Each record of the named TFRecord files, as `bytes`."""
    reader = _Reader("TFRecordDataset", TFRecords, compression_type, storage_options, name)
    return reader.dataset(filenames, buffer_size, num_parallel_reads)


def TextLineDataset(
    filenames: PathNames | Dataset,
    compression_type: str | None = None,
    buffer_size: int | None = None,
    num_parallel_reads: int | None = None,
    name: str | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Each line of the named files, as `bytes` without its newline or any CR."""
    reader = _Reader("TextLineDataset", ByteLines, compression_type, storage_options, name)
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
) -> Dataset:
    """Each `record_bytes` bytes of the named files, between each file's header and footer."""
    source = partial(
        FixedLengthRecords,
        length=checks.integer(record_bytes, "record_bytes", 1),
        header=checks.integer(header_bytes or 0, "header_bytes", 0),
        footer=checks.integer(footer_bytes or 0, "footer_bytes", 0),
    )
    reader = _Reader("FixedLengthRecordDataset", source, compression_type, storage_options, name)
    return reader.dataset(filenames, buffer_size, num_parallel_reads)


@dataclass(frozen=True)
class _Reader:
    title: str
    source: Callable[[list[File]], FileRecords]
    compression: str | None
    storage_options: Mapping[str, Any] | None
    name: str | None
    #: The files that it will be called for, if known, so that a change in them changes the fingerprint.
    files: tuple[File, ...] = ()

    def dataset(self, filenames: Any, buffer_size: int | None, parallel_reads: int | None) -> Dataset:
        self._compression()
        if buffer_size is not None:  # reads are sized by Feedline, so it is only checked
            checks.integer(buffer_size, f"{self.title}'s buffer_size", AUTOTUNE)
        cycle = 1 if parallel_reads is None else checks.integer(parallel_reads, "num_parallel_reads")
        if cycle < 1 and cycle != AUTOTUNE:
            raise PipelineError(f"num_parallel_reads must be at least 1, or AUTOTUNE, not {cycle}.")
        reader, name = self, self.title if self.name is None else self.name
        if not isinstance(filenames, Dataset):
            files = self._find(filenames)
            if not files:
                return Dataset.from_tensor_slices(objects([]), name=name)
            if cycle == 1 or len(files) == 1:
                return Dataset.from_source(self.source(files), name=name)
            reader = replace(self, files=tuple(files))
            paths = Slices(objects([file.address for file in files]))
            paths.of_paths = True
            filenames = Dataset._read(paths, "from_tensor_slices", None)
        names: Dataset = filenames
        if cycle == 1:
            return names.flat_map(reader, name=name)
        return names.interleave(reader, cycle_length=cycle, block_length=1, name=name)

    def _compression(self) -> str:
        return chosen_compression("", self.compression or "")

    def _find(self, filenames: Any) -> list[File]:
        return [
            named_file(name, self.title, self._compression(), self.storage_options)
            for name in names_in(filenames, self.title)
        ]

    def __call__(self, filenames: Any) -> Dataset:
        return self.dataset(filenames, None, None)

    def __fingerprint__(self) -> Any:
        return self._compression(), self.source(list(self.files)).__fingerprint__()

    def __likeness__(self) -> Any:
        return "Reader", self._compression(), self.source(list(self.files))
