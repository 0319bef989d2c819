"""A column of `str` or `bytes` that stays in its buffers until a row is needed as a Python object."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.elements.collate import objects
from feedline_protocol.hashing import Indices

#: These are also kinds of column in a block. "terminated" is UTF-8 with a NUL after each row, and nowhere else.
#: "decimal" is the same, for rows that are each a `Decimal`.
Encoding: TypeAlias = Literal["terminated", "decimal", "str", "bytes"]
ENCODINGS = ("terminated", "decimal", "str", "bytes")

_FEW_ROWS = 8
_LONG_TEXT = 100  # From this many bytes a row, slicing is faster than splitting at the NULs.
_LONG_ROW = 1 << 11  # From this many bytes a row, one more copy costs more than a call per row.
_TRIMMED = range(1 << 17, (1 << 24) - (1 << 13))  # At these sizes, glibc can be made to keep freed pages.


@dataclass(slots=True, eq=False)
class Strings:
    """Stands for an object array of the shape of `starts`. It is only ever a leaf of `Columns`.

    `starts` and `stops` count through all the buffers, and skip one after each, so that no run spans two.
    """

    encoding: Encoding
    buffers: Sequence[memoryview]
    starts: Indices
    stops: Indices

    @classmethod
    def over(cls, encoding: Encoding, data: Any, bounds: Indices) -> "Strings":
        """Wrap rows that are adjacent in `data`, which must not change while they are in use."""
        return cls(encoding, (memoryview(data),), bounds[:-1], bounds[1:])

    @classmethod
    def of(cls, texts: list[str]) -> "Strings | None":
        """Encode all the texts in one call. Return None if any holds a NUL."""
        joined = "\0".join([*texts, ""])
        data = np.frombuffer(joined.encode(errors="surrogatepass"), np.uint8)
        if len(data) - np.count_nonzero(data) != len(texts):
            return None
        if joined.isascii():
            ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1)
        else:
            ends = np.flatnonzero(data == 0) + 1
        return cls.over("terminated", data, np.append(0, ends))

    @classmethod
    def joined(cls, parts: list["Strings"]) -> "Strings":
        sizes = (sum(map(len, part.buffers)) + len(part.buffers) for part in parts[:-1])
        starts, stops = np.concatenate([p.starts for p in parts]), np.concatenate([p.stops for p in parts])
        counts = [part.starts.size for part in parts]
        shifts = np.repeat([0, *accumulate(sizes)], counts).reshape(starts.shape)
        buffers = [buffer for part in parts for buffer in part.buffers]
        return cls(parts[0].encoding, buffers, starts + shifts, stops + shifts)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.starts.shape

    @property
    def nbytes(self) -> int:
        return int((self.stops - self.starts).sum())

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Indices | slice) -> "Strings":
        return Strings(self.encoding, self.buffers, self.starts[rows], self.stops[rows])

    def reshape(self, shape: tuple[int, ...]) -> "Strings":
        return Strings(self.encoding, self.buffers, self.starts.reshape(shape), self.stops.reshape(shape))

    def bounds(self) -> Indices:
        """Return where each row starts, and where the last ends, once `runs` are joined."""
        bounds = np.zeros(self.starts.size + 1, np.int64)
        (self.stops - self.starts).cumsum(out=bounds[1:])
        return bounds

    def runs(self) -> list[memoryview]:
        """Return the rows' bytes in order, with one view for each run of adjacent rows."""
        starts, stops = self.starts.ravel(), self.stops.ravel()
        if not len(starts):
            return []
        breaks = np.ones(len(starts) + 1, bool)
        np.not_equal(starts[1:], stops[:-1], out=breaks[1:-1])
        return self._views(starts[breaks[:-1]], stops[breaks[1:]])

    def array(self) -> NDArray[np.object_]:
        return objects(self.items()).reshape(self.shape)

    def items(self) -> list[Any]:
        """Return each `str`, `bytes` or `Decimal`, in C order."""
        if self.encoding == "decimal":
            return list(map(Decimal, replace(self, encoding="terminated").items()))
        count, nbytes = self.starts.size, self.nbytes
        _keep_freed_pages(nbytes)
        if count < _FEW_ROWS or nbytes >= _LONG_ROW * count:
            return self._one_by_one()
        runs = self.runs()
        data = runs[0] if len(runs) == 1 else b"".join(runs)
        whole = bytes(data) if self.encoding == "bytes" else str(data, "utf-8", "surrogatepass")
        if self.encoding != "terminated":
            if len(whole) < nbytes:  # The text is not ASCII, and the bounds count bytes.
                return self._one_by_one()
            return [whole[start:stop] for start, stop in pairwise(self.bounds().tolist())]
        if len(whole) == nbytes > _LONG_TEXT * count:
            bounds = self.bounds()
            spans = zip(bounds[:-1].tolist(), (bounds[1:] - 1).tolist(), strict=True)
            return [whole[start:stop] for start, stop in spans]
        assert isinstance(whole, str)
        texts = whole.split("\0")
        texts.pop()
        return texts

    def _one_by_one(self) -> list[Any]:
        views = self._views(self.starts.ravel(), self.stops.ravel() - (self.encoding == "terminated"))
        if self.encoding == "bytes":
            return list(map(memoryview.tobytes, views))
        return [str(view, "utf-8", "surrogatepass") for view in views]

    def _views(self, starts: Indices, stops: Indices) -> list[memoryview]:
        buffers = self.buffers
        if len(buffers) == 1:
            (only,) = buffers
            return [only[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        firsts = np.cumsum([0, *(len(buffer) + 1 for buffer in buffers)])
        which = firsts.searchsorted(starts, "right") - 1
        spans = which.tolist(), (starts - firsts[which]).tolist(), (stops - firsts[which]).tolist()
        return [buffers[number][start:stop] for number, start, stop in zip(*spans, strict=True)]


def _keep_freed_pages(nbytes: int) -> None:
    """Make glibc keep the pages of freed rows, since faulting them in again costs more than the copy.

    glibc returns free pages once they exceed twice the largest allocation yet freed, so this frees a large one.
    """
    if nbytes in _TRIMMED:
        np.empty(2 * nbytes, np.uint8)


def as_objects(leaf: Any) -> Any:
    """Return a leaf of `Columns` as a function or a trainer must see it, with text as an object array."""
    return leaf.array() if type(leaf) is Strings else leaf
