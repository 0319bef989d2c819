"""Files of tokens: flat arrays, and Megatron's pairs of `.bin` and `.idx`."""

import os
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike, NDArray

from feedline import checks
from feedline.dataset import Dataset
from feedline.fingerprint import file_samples
from feedline.io.files import File, PathNames
from feedline.io.listing import patterns_in
from feedline.readers import data_names
from feedline.readers.finding import find_files
from feedline_engine.source import Source
from feedline_protocol.elements.collate import Allocate
from feedline_protocol.elements.columns import Columns
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices
from feedline_protocol.indices import places

_MEGATRON = b"MMIDIDX\0\0"
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype's code, sequences, bounds of documents
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_NPY = b"\x93NUMPY"
# The shards of llm.c and modded-nanogpt start with 256 int32: one of these, a version and the count.
_SHARD_HEADER, _SHARD_DTYPES = 1024, {20240520: "<u2", 20240801: "<u4"}
_MOST_MAPPED_FILES = 512  # Each holds a file descriptor, and so does its index.


@dataclass(frozen=True)
class _Layout:
    dtype: np.dtype[Any]
    start: int  # of the first token, in bytes
    tokens: int
    sequences: int = 0
    documents: int | None = None


def _index_path(file: File) -> str:
    return os.path.splitext(file.path)[0] + ".idx"


def _layout_of(file: File, given: np.dtype[Any] | None) -> _Layout:
    if not file.plain:
        raise ValueError(
            "it is compressed or remote, and tokens are mapped in place. Give a plain local copy"
        )
    layout = _stated_layout(file)
    if layout is None:
        if given is None:
            raise ValueError("nothing in it says what its tokens are. Give dtype=, such as np.uint16")
        layout = _Layout(given, 0, file.size // given.itemsize)
    elif given is not None and given != layout.dtype:
        raise ValueError(f"it holds {layout.dtype}, not {given}. Leave dtype= out")
    if (size := layout.start + layout.tokens * layout.dtype.itemsize) != file.size:
        raise ValueError(
            f"it has {file.size:,} bytes, and {layout.tokens:,} tokens of {layout.dtype} take {size:,}. "
            "Check the dtype, and that the file is whole"
        )
    return layout


def _stated_layout(file: File) -> _Layout | None:
    if os.path.exists(_index_path(file)):
        return _megatron_layout(_index_path(file))
    with open(file.path, "rb") as raw:
        start = raw.read(12)
    if start.startswith(_NPY):
        array = np.load(file.path, mmap_mode="r")
        if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
            raise ValueError(f"it holds {array.dtype} of shape {array.shape}, and not whole numbers in order")
        return _Layout(array.dtype, array.offset, array.size)
    if len(start) == 12 and (dtype := _SHARD_DTYPES.get(int.from_bytes(start[:4], "little"))):
        return _Layout(np.dtype(dtype), _SHARD_HEADER, int.from_bytes(start[8:], "little"))
    return None


def _megatron_layout(path: str) -> _Layout:
    with open(path, "rb") as raw:
        header = raw.read(_INDEX_HEADER.size).ljust(_INDEX_HEADER.size, b"\0")
    magic, version, code, sequences, bounds = _INDEX_HEADER.unpack(header)
    if magic != _MEGATRON or version != 1 or code not in _MEGATRON_DTYPES:
        raise ValueError(
            f"{path} beside it is not Megatron's index of tokens, version 1. Move that file away"
        )
    if os.path.getsize(path) < _INDEX_HEADER.size + 12 * sequences + 8 * bounds:
        raise ValueError(f"{path} is cut short. Copy it again")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    lengths, offsets, _ = _index_arrays(path, sequences, bounds)
    tokens = int(offsets[-1]) // dtype.itemsize + int(lengths[-1]) if sequences else 0
    return _Layout(dtype, 0, tokens, sequences, max(0, bounds - 1))


def _index_arrays(path: str, sequences: int, bounds: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return each sequence's length and offset in bytes, and the first sequence of each document."""
    mapped, at = np.memmap(path, mode="r"), _INDEX_HEADER.size
    return (
        np.ndarray(sequences, "<i4", mapped, at),
        np.ndarray(sequences, "<i8", mapped, at + 4 * sequences),
        np.ndarray(bounds, "<i8", mapped, at + 12 * sequences),
    )


class Tokens(Source):
    """Rows of `length + overlap` tokens or, with no length, whole documents. No row spans two files."""

    frozen = True

    def __init__(self, files: list[File], layouts: list[_Layout], length: int | None, overlap: int) -> None:
        self._files, self._layouts, self._length, self._overlap = files, layouts, length, overlap
        self._dtype = np.result_type(*{layout.dtype.newbyteorder("=") for layout in layouts})
        counts = [
            max(0, each.tokens - overlap) // length if length else each.documents or 0 for each in layouts
        ]
        self._firsts = np.cumsum([0, *counts])
        self._maps: dict[int, tuple[NDArray[Any], ...]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __fingerprint__(self) -> Any:
        return [file.current().stamp for file in self._files], self._settings()

    def __sampled_fingerprint__(self) -> Any:
        return "Tokens", file_samples.of_files(self._files), self._settings()

    def _settings(self) -> Any:
        return self._dtype.str, self._length, self._overlap, len(self)

    def read(self, indices: Indices) -> Columns | list[Any]:
        return self.read_into(indices, np.empty)

    def read_into(self, indices: Indices, allocate: Allocate) -> Columns | list[Any]:
        by_file = places(self._firsts.searchsorted(indices, "right") - 1)
        if self._length is None:
            return self._documents(indices, by_file)
        out = allocate((len(indices), self._length + self._overlap), self._dtype)
        for number, rows in by_file:
            tokens, wanted = self._mapped(number)[0], indices[rows] - self._firsts[number]
            shape = self._firsts[number + 1] - self._firsts[number], out.shape[1]
            if not self._overlap and len(by_file) == 1 and tokens.dtype == out.dtype:
                tokens[: shape[0] * shape[1]].reshape(shape).take(wanted, 0, out, "clip")
            else:  # `take` would first copy the whole of a view whose rows overlap.
                strides = self._length * tokens.itemsize, tokens.itemsize
                out[rows] = as_strided(tokens, shape, strides)[wanted]
        return Columns(len(indices), out)

    def _documents(self, indices: Indices, by_file: list[tuple[int, Indices]]) -> list[Any]:
        documents: list[Any] = [None] * len(indices)
        for number, rows in by_file:
            tokens, lengths, offsets, bounds = self._mapped(number)
            wanted = indices[rows] - self._firsts[number]
            for row, document in zip(rows.tolist(), wanted.tolist(), strict=True):
                first, last = bounds[document : document + 2].tolist()
                start = int(offsets[first]) // tokens.itemsize if last > first else 0
                stop = start + int(lengths[first:last].sum())
                documents[row] = tokens[start:stop].astype(self._dtype)
        return documents

    def _mapped(self, number: int) -> tuple[NDArray[Any], ...]:
        file, layout = self._files[number], self._layouts[number]
        # This is checked at each read, because touching a map of a file that has shrunk ends the process.
        if file.current() != file:
            raise OSError(f"{file.path} has changed since read_tokens was called. Call it again.")
        if number not in self._maps:
            if len(self._maps) >= _MOST_MAPPED_FILES:
                self._maps.popitem()
            data = np.memmap(file.path, mode="r") if file.size else b""  # An empty file cannot be mapped.
            tokens = np.ndarray(layout.tokens, layout.dtype, data, layout.start)
            bounds = (layout.documents or 0) + 1
            index = () if self._length else _index_arrays(_index_path(file), layout.sequences, bounds)
            self._maps[number] = tokens, *index
        return self._maps[number]

    def describe(self, index: int) -> str:
        number = int(self._firsts.searchsorted(index, "right")) - 1
        own = index - int(self._firsts[number])
        place = f"token {own * self._length}" if self._length else f"document {own}"
        return f"{self._files[number].path}, {place}"

    def spec(self) -> TensorSpec:
        return TensorSpec((self._length and self._length + self._overlap,), self._dtype)


def read_tokens(
    path: PathNames,
    length: int | None = None,
    dtype: DTypeLike | None = None,
    overlap: int = 0,
    *,
    name: str | None = None,
) -> Dataset:
    """Read rows of tokens from files that are mapped in place. They can be shuffled whole, at any size.

    A file is a flat array of tokens, a `.npy`, a shard with llm.c's header, or Megatron's `.bin` beside its `.idx`.

    Args:
        path: A local file, glob or folder, or a list of them. Megatron's prefix, with no suffix, is taken too.
        length: A row starts every so many tokens, and what is left at a file's end is dropped. Without it, each
            element is one of Megatron's documents.
        dtype: The tokens' dtype. Only a flat file needs it.
        overlap: How many tokens of the next row each also has. With 1, a row holds inputs and their targets.
        name: The operator's name in errors and statistics.

    Examples:
        >>> np.arange(9, dtype=np.uint16).tofile("train.bin")
        >>> print(*fl.read_tokens("train.bin", 4, np.uint16, overlap=1))
        [0 1 2 3 4] [4 5 6 7 8]
    """
    length = checks.optional_integer(length, "read_tokens' length", 1)
    overlap = checks.integer(overlap, "read_tokens' overlap", 0, checks.LARGEST if length else 0)
    given = None if dtype is None else checks.dtype(dtype, "read_tokens' dtype")
    if given is not None and given.kind not in "iu":
        raise PipelineError(f"read_tokens' dtype must be one of whole numbers, not {given}.")
    paths = [_data_path(each) for each in patterns_in(path, "read_tokens")]
    files = find_files(paths, "read_tokens", format=data_names.TOKENS)
    files = [file for file in files if not file.path.endswith(".idx")]
    layouts = []
    for file in files:
        try:
            layouts.append(_layout_of(file, given))
            if length is None and layouts[-1].documents is None:
                raise ValueError("it has no .idx beside it to say where its documents are. Give length=")
        except (ValueError, OSError) as error:
            raise PipelineError(f"read_tokens cannot read {file.path}: {str(error).rstrip('.')}.") from None
    if not files:
        raise PipelineError(f"read_tokens found only indexes at {path!r:.200}. Give their .bin files.")
    return Dataset.from_source(Tokens(files, layouts, length, overlap), name=name or "read_tokens")


def _data_path(path: str) -> str:
    """Return the path of the tokens, also when given Megatron's prefix or the path of its index."""
    prefix = path.removesuffix(".idx")
    return f"{prefix}.bin" if not os.path.exists(prefix) and os.path.exists(f"{prefix}.idx") else path
