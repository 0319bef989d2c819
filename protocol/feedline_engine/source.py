"""The two base classes of sources, through which Feedline reads all data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias

from feedline_protocol.elements.collate import Allocate
from feedline_protocol.elements.columns import Columns
from feedline_protocol.hashing import Indices

MapAll: TypeAlias = Callable[[Callable[..., Any], Sequence[tuple[Any, ...]]], list[Any]]


class Source(ABC):
    """The base class of a source whose records can be read in any order.

    Define `__len__` and `read`, and pass an instance to `Dataset.from_source`. It is pickled and sent to each worker.
    """

    frozen: bool = False
    """True promises that the object never changes, so that it need not be pickled again each epoch."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of records."""

    @abstractmethod
    def read(self, indices: Indices) -> Iterable[Any] | Columns:
        """Return records as a list, a generator or `fl.Columns`. The caller may write to them.

        If this raises, the records are read one by one, and only the bad ones fail.

        Args:
            indices: An int64 array of the records to return, in that order.
        """

    def read_into(self, indices: Indices, allocate: Allocate) -> Iterable[Any] | Columns:
        """Like `read`, which it calls by default. Override it to save a copy.

        Args:
            indices: As for `read`.
            allocate: `allocate(shape, dtype)` returns an empty array. In `fl.Columns`, it reaches the trainer uncopied.
        """
        return self.read(indices)

    def describe(self, index: int) -> str:
        """Return the name of the record at `index` for error messages, such as its file."""
        return f"index {index}"

    def spec(self) -> Any:
        """Return the records' spec, or `None` to have it inferred from a few of them."""
        return None


class SplitSource(ABC):
    """The base class of a source whose records can be read only in runs, called splits.

    Define `split_count` and `read_split`, and pass an instance to `Dataset.from_source`. Workers read different
    splits at once, and the records are delivered in the order of the splits.
    """

    frozen: bool = False
    """True promises that the object never changes, so that it need not be pickled again each epoch."""
    shuffle_buffer: int = 10_000
    """Without an index, `shuffle()` mixes the splits, and then permutes blocks of up to twice this many records."""

    @abstractmethod
    def split_count(self) -> int:
        """Return the number of splits."""

    @abstractmethod
    def read_split(self, split: int) -> Iterable[tuple[Sequence[int] | Indices, list[Any] | Columns]]:
        """Yield pairs of the records' numbers and their values (a list or `fl.Columns`), a few megabytes at a time.

        A number is not negative and is unique in the source, such as a byte offset. It seeds the record's random
        draws. An exception in a list stands for one bad record, while raising one ends the split with an error.

        Args:
            split: The split to read, from 0. It must give the same records each time, as it is reread after a crash.
        """

    def current(self) -> Self:
        """Return this source, or a new one if its files have changed. This is called as each epoch starts."""
        return self

    def length(self) -> int | None:
        """Return the number of records, or `None` if it cannot be known without reading them."""
        return None

    def split_sizes(self) -> Sequence[float]:
        """Return each split's size in bytes, or any measure like it, by which `distribute(streams=)` divides them."""
        return [1.0] * self.split_count()

    def can_index(self) -> bool:
        """Return whether `indexed` may be called when the pipeline needs random access."""
        return False

    def indexed(self, map_all: MapAll) -> Source:
        """Return the same records as a `Source`, with a method `numbers(indices)` that gives their numbers.

        Args:
            map_all: `map_all(fn, argument_tuples)` calls `fn` in the workers, and returns the results in order.
        """
        raise NotImplementedError

    def describe(self, number: int) -> str:
        """Return the name of the record with this `number` for error messages."""
        return f"record {number}"

    def describe_split(self, split: int) -> str:
        """Return the name of `split` for error messages."""
        return f"split {split}"

    def spec(self) -> Any:
        """Return the records' spec, or `None` to have it inferred from a few of them."""
        return None
