"""The interface between Feedline and the data that it reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias

from feedline_protocol.elements.collate import Allocate
from feedline_protocol.elements.columns import Columns
from feedline_protocol.hashing import Indices

MapAll: TypeAlias = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]]], list[Any]]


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


class SplitSource(ABC):
    """Records that can be read only in runs, called splits. Workers read different splits at once."""

    frozen: bool = False
    #: Without an index, `shuffle()` mixes the splits and then this many records.
    shuffle_buffer: int = 10_000

    @abstractmethod
    def split_count(self) -> int: ...

    @abstractmethod
    def read_split(self, split: int) -> Iterable[tuple[Sequence[int] | Indices, list[Any] | Columns]]:
        """Yield the split's records in parts of a few megabytes at most: their numbers, and their values.

        A number is not negative and is unique in the source, such as a byte offset. An exception in a
        list stands for one bad record. Raising one ends the split with a failure.
        """

    def current(self) -> Self:
        """Called as each iteration starts. Return a new source if the files have changed."""
        return self

    def length(self) -> int | None:
        """The number of records, if it is known without reading them."""
        return None

    def can_index(self) -> bool:
        return False

    def indexed(self, map_all: MapAll) -> Source:
        """Return the same records for random access, with a method `numbers(indices)` that gives their numbers.

        `map_all(fn, tuples of arguments)` calls `fn` in the workers, and returns the results in order.
        """
        raise NotImplementedError

    def describe(self, number: int) -> str:
        """Name a record for an error message."""
        return f"record {number}"

    def describe_split(self, split: int) -> str:
        return f"split {split}"

    def spec(self) -> Any:
        """Return the records' spec, or None to have it inferred from a few of them."""
        return None
