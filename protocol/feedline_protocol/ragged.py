"""Rows of differing lengths, with no padding."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row i is `values[row_splits[i]:row_splits[i + 1]]`."""

    values: Any
    row_splits: NDArray[Any]

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __getitem__(self, row: int) -> Any:
        row = range(len(self))[row]
        return self.values[self.row_splits[row] : self.row_splits[row + 1]]

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:stop] for start, stop in pairwise(self.row_splits.tolist()))

    def to_list(self) -> list[Any]:
        return [row.tolist() for row in self]
