"""Sets of positions in a sequence: a few early ones, and then a regular run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

import numpy as np

from feedline_protocol.hashing import Indices

Element = TypeVar("Element")

NONE: Indices = np.empty(0, np.int64)


@dataclass(frozen=True, slots=True, eq=False)
class IndexSet:
    """The positions in `held`, and then `start`, `start + step`, ... below `stop`.

    `held` is sorted and lies below `start`. In a checkpoint, these are the elements that wait in a later buffer.
    """

    held: Indices
    start: int
    step: int = 1
    stop: int | None = None

    @classmethod
    def onward(cls, start: int, step: int = 1, stop: int | None = None) -> IndexSet:
        return cls(NONE, start, step, stop)

    @classmethod
    def only(cls, held: Indices) -> IndexSet:
        end = int(held[-1]) + 1 if len(held) else 0
        return cls(held, end, 1, end)

    @classmethod
    def spanning(cls, first: int, start: int) -> IndexSet:
        """Return all positions from `first` on, with those below `start` as `held`."""
        return cls(np.arange(first, start), start)

    @property
    def first(self) -> int:
        return int(self.held[0]) if len(self.held) else self.start

    @property
    def is_everything(self) -> bool:
        return len(self.held) == self.start and self.step == 1 and self.stop is None

    @property
    def count(self) -> int | None:
        return None if self.stop is None else len(self.held) + len(range(self.start, self.stop, self.step))

    def before(self, end: int) -> IndexSet:
        """Return the positions below `end`."""
        held = self.held[: self.held.searchsorted(end)]
        stop = end if self.stop is None else min(self.stop, end)
        return IndexSet(held, min(self.start, end), self.step, stop)

    def after(self, origin: int) -> IndexSet:
        """Return the positions from `origin` on, counted from there."""
        held = self.held[self.held.searchsorted(origin) :] - origin
        stop = None if self.stop is None else max(0, self.stop - origin)
        return IndexSet(held, max(0, self.start - origin), self.step, stop)

    def unstopped(self) -> IndexSet:
        return replace(self, stop=None)

    def nth(self, number: int) -> int:
        past = number - len(self.held)
        return int(self.held[number]) if past < 0 else self.start + past * self.step

    def at(self, numbers: Indices) -> Indices:
        """Return `nth` of each number."""
        if not len(self.held) and self.step == 1:
            return numbers + self.start
        positions: Indices = self.start + (numbers - len(self.held)) * self.step
        early = numbers < len(self.held)
        positions[early] = self.held[numbers[early]]
        return positions

    def run(self, first: int, last: int) -> range | Indices:
        if first >= (held := len(self.held)) and self.step == 1:
            return range(self.start + first - held, self.start + last - held)
        return self.at(np.arange(first, last))

    def count_before(self, position: int) -> int:
        end = position if self.stop is None else min(position, self.stop)
        return int(self.held.searchsorted(position)) + len(range(self.start, end, self.step))

    def rows_in(self, first: int, length: int) -> Indices | slice:
        """Return which of the `length` elements from position `first` are in the set."""
        low, high = self.count_before(first), self.count_before(first + length)
        rows = self.run(low, high)
        if high == low:
            return NONE
        return slice(rows.start - first, rows.stop - first) if isinstance(rows, range) else rows - first

    def pick(self, elements: Iterable[Element]) -> Iterator[Element]:
        elements, seen = iter(elements), 0
        for position in self.held.tolist():
            yield from islice(elements, position - seen, position - seen + 1)
            seen = position + 1
        if self.stop is None or self.stop > self.start:
            yield from islice(elements, self.start - seen, self.stop and self.stop - seen, self.step)


EVERYTHING = IndexSet.onward(0)
