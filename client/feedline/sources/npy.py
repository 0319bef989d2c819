"""Rows of .npy and .npz files, gathered from memory maps."""

import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.annotations import PathNames
from feedline.dataset import Dataset
from feedline.sources import samples
from feedline.sources.files import File, find_files
from feedline.sources.npy_layout import Layout, Stored, as_element, read_layout, row_count, shared_spec
from feedline.sources.npy_streams import NpyStreams
from feedline_protocol.collate import Allocate
from feedline_protocol.columns import Columns
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices
from feedline_protocol.refs import places
from feedline_protocol.source import Source

_MOST_MAPS = 128  # each holds a file descriptor


class NpyRows(Source):
    frozen = True

    def __init__(self, files: list[File], layouts: list[Layout]) -> None:
        self._files, self._layouts = files, layouts
        self._spec = shared_spec(files, layouts)
        self._firsts = np.cumsum([0, *map(row_count, layouts)])
        self._maps: dict[int, mmap.mmap] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __fingerprint__(self) -> Any:
        stamps = [file.stamp for file in map(File.current, self._files)]
        return stamps, list(self._layouts[0])

    def __likeness__(self) -> Any:
        return "NpyRows", samples.of_files(self._files), list(self._layouts[0])

    def read(self, indices: Indices) -> Columns:
        return self.read_into(indices, np.empty)

    def read_into(self, indices: Indices, allocate: Allocate) -> Columns:
        arrays = {}
        for name, stored in self._layouts[0].items():
            shape, dtype = (len(indices), *stored.shape[1:]), np.dtype(stored.row_spec.dtype)
            arrays[name] = allocate(shape, dtype) if dtype.kind in "biufc" else np.empty(shape, dtype)
        for number, rows in places(self._file_numbers(indices)) if len(indices) else ():
            mapped, wanted = self._mapped(number), indices[rows] - self._firsts[number]
            for name, stored in self._layouts[number].items():
                _gather(mapped, stored, wanted, arrays[name], rows)
        return Columns(len(indices), as_element(arrays))

    def _file_numbers(self, indices: Any) -> Any:
        return np.searchsorted(self._firsts, indices, "right") - 1

    def _mapped(self, number: int) -> mmap.mmap:
        file = self._files[number]
        # Checked at each read, because touching a map of a file that has shrunk ends the process.
        if file.current() != file:
            raise OSError(f"{file.path} has changed since read_npy was called. Call it again.")
        if (mapped := self._maps.get(number)) is None:
            with file.open_raw() as raw:
                mapped = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ)
            if len(self._maps) >= _MOST_MAPS:
                self._maps.popitem()
            self._maps[number] = mapped
        return mapped

    def describe(self, index: int) -> str:
        number = self._file_numbers(index)
        return f"{self._files[number].path}, row {index - self._firsts[number]}"

    def spec(self) -> Any:
        return self._spec


def _gather(mapped: mmap.mmap, stored: Stored, wanted: Indices, out: NDArray[Any], rows: Indices) -> None:
    assert stored.start is not None
    offset = stored.start + stored.header_bytes
    if not stored.row_bytes:
        return
    if len(rows) == len(out) and not stored.fortran and stored.dtype == out.dtype:
        # As bytes, because `take` would copy the whole of an array that an archive leaves unaligned.
        table = np.ndarray((stored.shape[0], stored.row_bytes), np.uint8, mapped, offset)
        table.take(wanted, 0, out.reshape(len(out), -1).view(np.uint8), "clip")
    else:
        order: Any = "F" if stored.fortran else "C"
        out[rows] = np.ndarray(stored.shape, stored.dtype, mapped, offset, order=order)[wanted]


def read_npy(
    path: PathNames,
    columns: Sequence[str] | None = None,
    *,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Dataset:
    """The rows of .npy files, or of .npz files a dict with a row of each array, or of those in `columns`."""
    if columns is not None and not (columns := [columns] if isinstance(columns, str) else list(columns)):
        raise PipelineError("read_npy's columns is empty. Name some arrays, or leave it out for all.")
    files = find_files(path, "read_npy", compression, storage_options, (".npy", ".npz"))
    layouts = [read_layout(file, columns) for file in files]
    packed = any(stored.start is None for layout in layouts for stored in layout.values())
    streamed = packed or any(file.compressed or file.remote for file in files)
    source = NpyStreams(files, columns, layouts) if streamed else NpyRows(files, layouts)
    return Dataset.from_source(source, name=name or "read_npy")
