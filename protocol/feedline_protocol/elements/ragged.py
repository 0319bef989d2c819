"""The leaf that `ragged_batch` makes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Ragged:
    """A batch of rows of differing lengths, with no padding, as `ragged_batch` makes.

    It has a `len` and can be iterated. `ragged[i]` is a view of one row, and `ragged[i:j]` is a `Ragged` of
    consecutive rows.

    Args:
        values: An array or tensor of all the rows, joined along the first axis.
        row_splits: The bounds of the rows: row i is `values[row_splits[i]:row_splits[i + 1]]`.

    Examples:
        >>> fl.Ragged(np.arange(5), np.array([0, 2, 5])).to_list()
        [[0, 1], [2, 3, 4]]
    """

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
        """Return the length of each row."""
        return np.diff(self.row_splits)

    def to_list(self) -> list[Any]:
        """Return the rows as nested Python lists."""
        return [row if isinstance(row, list) else row.tolist() for row in self]
