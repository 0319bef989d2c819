"""Rows of differing lengths, with no padding."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row i is `values[row_splits[i]:row_splits[i + 1]]`."""

    values: Any
    row_splits: NDArray[Any]

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __getitem__(self, rows: int | slice) -> Any:
        chosen = range(len(self))[rows]
        if isinstance(chosen, int):
            return self.values[self.row_splits[chosen] : self.row_splits[chosen + 1]]
        if chosen.step != 1:
            raise IndexError(f"a Ragged takes slices of consecutive rows, not a step of {chosen.step}")
        splits = self.row_splits[chosen.start : chosen.start + len(chosen) + 1]
        return Ragged(self.values[splits[0] : splits[-1]], splits - splits[0])

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:stop] for start, stop in pairwise(np.asarray(self.row_splits).tolist()))

    def row_lengths(self) -> NDArray[Any]:
        return np.diff(self.row_splits)

    def to_list(self) -> list[Any]:
        return [row if isinstance(row, list) else row.tolist() for row in self]
