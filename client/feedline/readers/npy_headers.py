"""Reads the headers of .npy and .npz files, which say what each array holds and where it lies."""

import io
import math
import struct
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from feedline.io.files import BLOCK_BYTES, File
from feedline.readers import index_cache
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.errors import PipelineError

LONGEST_HEADER = 1 << 16
_HEADER_GUESS = 1 << 12  # bytes of a compressed file that hold its header
_WORTH_REMEMBERING = 1 << 22  # A smaller file's checksums are verified each time.
# A zip member's header has a magic number, and the lengths of the name and the extra field that follow it.
_ZIP_HEADER = struct.Struct("<4s22xHH")


@dataclass(frozen=True, slots=True)
class StoredArray:
    """What an array's header says, and where the array lies."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool
    header_bytes: int
    #: Where its header is in the file, or None if it is compressed in an archive.
    start: int | None = 0
    member: str | None = None
    #: Where its bytes end in an archive.
    end: int | None = None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        return self.header_bytes + math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_spec(self) -> TensorSpec:
        """Rows arrive in this machine's byte order, and text as objects, as `batch` would make them."""
        text = self.dtype.kind in "SU"
        return TensorSpec(self.shape[1:], np.dtype(object) if text else self.dtype.newbyteorder("="))


#: The arrays of a file by their names. The one array of a .npy file has the name None.
Arrays = dict[str | None, StoredArray]


def row_count(layout: Arrays) -> int:
    return next(iter(layout.values())).shape[0]


def as_element(parts: dict[str | None, Any]) -> Any:
    return parts.get(None, parts)


def shared_spec(files: list[File], layouts: list[Arrays]) -> Any:
    """Return the spec of a row, which must be the same in all files."""
    specs = [as_element({name: stored.row_spec for name, stored in layout.items()}) for layout in layouts]
    for file, spec in zip(files, specs, strict=True):
        if spec != specs[0]:
            raise PipelineError(
                f"read_npy needs rows of one kind, but {files[0].path} has {specs[0]} and {file.path} has {spec}. "
                "Read them as separate datasets."
            )
    return specs[0]


def read_layout(file: File, columns: Sequence[str] | None) -> Arrays:
    try:
        with file.open(until=_HEADER_GUESS if file.compressed else 0) as stream:
            start = stream.read(len(npy.MAGIC_PREFIX))
            if start.startswith(b"PK") and not file.compressed:
                layout = _archive(stream, columns)
                if file.plain and all(stored.start is not None for stored in layout.values()):
                    _verify(file, stream, layout)
            elif start != npy.MAGIC_PREFIX:
                raise ValueError(f"it starts with {start!r}, which is not how a .npy or .npz file starts")
            elif columns is not None:
                raise ValueError("columns= chooses arrays of a .npz file, and this is a .npy file")
            else:
                layout = {None: _header(stream, None if file.compressed else file.size, "its array")}
                if not file.compressed:
                    stream.seek(layout[None].stored_bytes)
                    refuse_second_array(stream)
    except Exception as error:  # numpy, zipfile and the decompressors each have errors of their own.
        raise PipelineError(f"read_npy cannot read {file.path}: {str(error).rstrip('.')}.") from None
    if len({stored.shape[:1] for stored in layout.values()}) > 1 or not all(s.shape for s in layout.values()):
        shapes = as_element({name: stored.shape for name, stored in layout.items()})
        advice = "Save it with a first axis." if None in layout else "Choose some with columns=."
        raise PipelineError(
            f"read_npy needs arrays with one number of rows, but {file.path} has the shapes {shapes}. {advice}"
        )
    return layout


def refuse_second_array(stream: Any) -> None:
    """Raise if another array follows. Reading past the end also makes a decompressor verify its checksum."""
    if stream.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
        raise ValueError(
            "it holds a second array after its first. Save each in a file of its own, or use np.savez"
        )


def _verify(file: File, stream: Any, layout: Arrays) -> None:
    """Check the checksums of arrays that will be mapped. For a large file, the index cache remembers the result."""
    check, large = f"checksums of {list(layout)}", file.size > _WORTH_REMEMBERING
    if large and index_cache.load(file, check):
        return
    with zipfile.ZipFile(stream) as archive:
        for stored in layout.values():
            with archive.open(str(stored.member)) as content:
                while content.read(BLOCK_BYTES):
                    pass
    if large:
        index_cache.save(file, check, index_cache.Index(np.empty((0, 2), np.int64)))


def _archive(stream: Any, columns: Sequence[str] | None) -> Arrays:
    layout: Arrays = {}
    with zipfile.ZipFile(stream) as archive:
        members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
        if not members:
            raise ValueError("the archive holds no .npy file")
        for name in members if columns is None else columns:
            if (member := members.get(name)) is None:
                raise ValueError(f"it has no array {name!r}. Set columns= to some of {list(members)}")
            with archive.open(member) as content:
                if content.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                    raise ValueError(f"its member {member.filename} is not a .npy file")
                stored = _header(content, member.file_size, f"its array {name!r}")
            stream.seek(member.header_offset)
            _, name_bytes, extra_bytes = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
            start = member.header_offset + _ZIP_HEADER.size + name_bytes + extra_bytes
            end, mapped = start + member.compress_size, member.compress_type == zipfile.ZIP_STORED
            if mapped and start + member.file_size > stream.seek(0, io.SEEK_END):
                raise ValueError(f"its member {member.filename} reaches past its end. Copy it again")
            layout[name] = replace(stored, start=start if mapped else None, member=member.filename, end=end)
    return layout


def _header(stream: IO[bytes] | io.BufferedIOBase, size: int | None, what: str) -> StoredArray:
    """Read what follows the magic prefix."""
    version = tuple(stream.read(2))
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"{what} has the unknown format version {version}")
    width = 2 if version == (1, 0) else 4
    length = int.from_bytes(stream.read(width), "little")
    if length > LONGEST_HEADER:
        raise ValueError(f"{what} has a header of {length:,} bytes, over the limit of {LONGEST_HEADER:,}")
    # numpy has no public reader for version 3, which is version 2 in UTF-8.
    text = stream.read(length).decode("utf-8" if version == (3, 0) else "latin-1")
    escaped = text.encode("ascii", "backslashreplace")
    shape, fortran, dtype = npy.read_array_header_2_0(
        io.BytesIO(struct.pack("<I", len(escaped)) + escaped), max_header_size=len(escaped)
    )
    if dtype.hasobject:
        raise ValueError(
            f"{what} holds pickled objects, which could run code. "
            "Save numbers or fixed-width text, or leave an archive's array out with columns="
        )
    if dtype.shape or not dtype.itemsize or not all(0 <= n < 1 << 62 for n in shape):
        raise ValueError(f"{what} has the impossible shape {shape} of {dtype}")
    header_bytes, data_bytes = len(npy.MAGIC_PREFIX) + 2 + width + length, math.prod(shape) * dtype.itemsize
    if size is not None and header_bytes + data_bytes > size:
        raise ValueError(
            f"{what} of shape {shape} needs {data_bytes:,} bytes, but has {max(0, size - header_bytes):,}. "
            "Copy the file again"
        )
    return StoredArray(shape, dtype, fortran and len(shape) > 1, header_bytes)
