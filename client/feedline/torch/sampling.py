"""Running a sampler in the trainer, and sending its indices to the workers a stretch at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from time import perf_counter
from types import GeneratorType
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, SequentialSampler

from feedline.torch.fetching import Order
from feedline_protocol.hashing import Indices
from feedline_protocol.source import Source

# A sampler may be endless or slow, so a stretch ends at either limit.
_MOST_INDICES, _MOST_SECONDS = 1 << 21, 0.1
_LEAST_BATCHES = 64
_INDICES_AT_ONCE = 1 << 12
_SHOWN = 8


@dataclass
class Stretch(Source):
    """Consecutive batches of an epoch. With a `size`, `indices` is flat; else it has an entry for each batch."""

    first: int
    indices: Sequence[Any] | Indices
    size: int | None
    base_seed: int
    salt: int

    frozen = True

    def __len__(self) -> int:
        return -(-len(self.indices) // (self.size or 1))

    def read(self, indices: Indices) -> list[Order]:
        return [Order(self.first + n, self._batch(n), self.base_seed, self.salt) for n in indices.tolist()]

    def describe(self, index: int) -> str:
        batch = self._batch(index)
        shown = (
            f"{batch[:_SHOWN]!r:.200}{' and more' * (len(batch) > _SHOWN)}"
            if type(batch) is list
            else f"{batch!r:.200}"
        )
        return f"batch {self.first + index} (indices {shown})"

    def _batch(self, number: int) -> Any:
        if self.size is None:
            return self.indices[number]
        part = self.indices[number * self.size : (number + 1) * self.size]
        return part.tolist() if isinstance(part, np.ndarray) else list(part)


def begin(iterable: Iterable[Any]) -> Iterator[Any]:
    """Like `iter`, for use with `islice`, which calls `iter` again: many a user's `__iter__` rewinds itself."""
    iterator = iter(iterable)
    return iterator if isinstance(iterator, GeneratorType) else map(next, repeat(iterator))


def stretches(sampler: Any, start: int, base_seed: int, salt: int) -> Iterator[Stretch]:
    """Yield the batches of an index sampler from number `start` on."""
    size = sampler.batch_size if type(sampler) is BatchSampler else None
    flat, unit = sampler.sampler if size else sampler, size or 1
    drops = bool(size and sampler.drop_last)
    if type(flat) is SequentialSampler:
        yield Stretch(
            start, range(start * unit, len(flat) - (len(flat) % unit if drops else 0)), size, base_seed, salt
        )
        return
    remaining, ended = begin(flat), False
    deque(islice(remaining, start * unit), 0)
    while not ended:
        indices, ended = _pull(remaining, size)
        if ended and drops:
            del indices[len(indices) - len(indices) % unit :]
        whole_numbers = size and set(map(type, indices)) == {int} and max(map(abs, indices)) < 1 << 63
        stretch = Stretch(
            start, np.array(indices, np.int64) if whole_numbers else indices, size, base_seed, salt
        )
        start += len(stretch)
        yield stretch


def _pull(remaining: Iterator[Any], size: int | None) -> tuple[list[Any], bool]:
    """Return the next indices, or batches of them, and whether they are the last."""
    pulled: list[Any] = []
    deadline, count, batches = perf_counter() + _MOST_SECONDS, 0, 1
    while len(pulled) < _LEAST_BATCHES * (size or 1) or (count < _MOST_INDICES and perf_counter() < deadline):
        if size:
            more = list(islice(remaining, batches * size))
        else:  # a batch sampler may refill one list
            more = [entry.copy() if type(entry) is list else entry for entry in islice(remaining, 1)]
        pulled += more
        if len(more) < (batches * size if size else 1):
            return pulled, True
        count += len(more) if size else len(more[0]) if type(more[0]) is list else 1
        batches = min(2 * batches, max(1, _INDICES_AT_ONCE // (size or 1)))
    return pulled, False
