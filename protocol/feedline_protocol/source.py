"""The interface between Feedline and the data that it reads."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from feedline_protocol.collate import Allocate
from feedline_protocol.columns import Columns
from feedline_protocol.hashing import Indices


class Source(ABC):
    """Records that can be read in any order. The object is pickled and sent to each worker."""

    #: True promises that the object never changes, so it is sent once rather than checked each epoch.
    frozen: bool = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Indices) -> Iterable[Any] | Columns:
        """Return the records at `indices`, in that order. The caller may write to them.

        If this raises, only the record that causes the error fails.
        """

    def read_into(self, indices: Indices, allocate: Allocate) -> Iterable[Any] | Columns:
        """Like `read`. Columns that are made with `allocate(shape, dtype)` reach the trainer with no copy."""
        return self.read(indices)

    def describe(self, index: int) -> str:
        """Name a record for an error message, such as by its file."""
        return f"index {index}"

    def spec(self) -> Any:
        """Return the records' spec, or None to have it inferred from a few of them."""
        return None
