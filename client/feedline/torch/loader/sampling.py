"""Reading a sampler exactly when PyTorch would, and bringing a new sampler to a saved position."""

import pickle
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, repeat
from operator import itemgetter
from time import monotonic
from types import GeneratorType
from typing import Any, Self

from torch.utils.data import BatchSampler

from feedline.torch.loader import snapshots
from feedline.torch.loader.serialization import pickle_indices
from feedline.torch.loader.snapshots import GLOBALS, OWN_STATE, TRACKS_POSITION, Generators, Snapshot
from feedline_protocol.generators import global_generators_kept

_READ_AHEAD_SECONDS = 1.0
_ITERATOR = -1  # In an own state, the samplers are numbered from 0, and their iterator has this number.


@dataclass(frozen=True)
class SamplerPosition:
    start: Snapshot
    epochs: list[int | None]  # What `set_epoch` had told each sampler.
    reads: int  # The batches that were read, and one more once the sampler has ended.
    ended: bool = False
    #: These are None if only a replay of the sampler can tell them.
    now: Snapshot | None = None
    pending: list[Any] | None = None  # The indices of the batches that were read and not delivered.


def samplers(loader: Any) -> list[Any]:
    """Return the loader's index sampler, and those that it wraps."""
    chain = [loader._index_sampler]
    while (inner := getattr(chain[-1], "sampler", getattr(chain[-1], "batch_sampler", None))) is not None:
        if any(inner is seen for seen in chain):
            break
        chain.append(inner)
    return chain


def generators_of(loader: Any) -> Generators:
    return Generators({"generator": loader.generator, "sampler": loader._index_sampler}, loader.dataset)


def checksums(snapshot: Snapshot) -> dict[str, int]:
    return {name: zlib.crc32(state) for name, state in snapshot.items()}


def epochs_of(chain: list[Any]) -> list[int | None]:
    """Return what `set_epoch` has told each sampler, or None for one that does not show it."""
    epochs = (getattr(each, "epoch", None) if hasattr(each, "set_epoch") else None for each in chain)
    return [epoch if type(epoch) is int else None for epoch in epochs]


def set_epochs(chain: list[Any], epochs: list[int | None]) -> None:
    for sampler, epoch in zip(chain, epochs, strict=True):
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


class _IteratorKeeper:
    """Keeps the iterator that PyTorch's BatchSampler takes from a sampler, since that may have a state."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.iterator: Any = None
        self.saved: Snapshot = {}

    def __iter__(self) -> Iterator[Any]:
        iterator = iter(self._sampler)
        has_state = snapshots.is_stateful(iterator) and iterator is not self._sampler
        self.iterator = iterator if has_state else None
        snapshots.load_own_state(self.saved, {_ITERATOR: self.iterator})
        self.saved = {}
        return iterator  # type: ignore[no-any-return]


class ResumableSampler:
    """Wraps a loader's index sampler, to save and restore its position. It is its own iterator."""

    def __init__(self, loader: Any) -> None:
        self._index_sampler, self._chain = loader._index_sampler, samplers(loader)
        self.generators = generators_of(loader)
        batches = self._index_sampler
        is_plain = type(batches) is BatchSampler
        self._keeper = _IteratorKeeper(batches.sampler if is_plain else batches)
        self._batches: Any = self._keeper
        if is_plain:
            self._batches = BatchSampler(self._keeper, batches.batch_size, batches.drop_last)
        self.reads, self.is_released = 0, False

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __iter__(self) -> Self:
        self._backlog: deque[Any] = deque()
        self.reads, self._ended, self._first_state, self._tracks_position = 0, False, b"", False
        self._most_reads: int | None = None
        self._was_short = False
        self._note_start()
        self._iterator = iter(self._batches)
        return self

    def __next__(self) -> Any:
        return self._backlog.popleft() if self._backlog else self._read()

    def put_back(self, batch: Any) -> None:
        self._backlog.appendleft(batch)

    def release(self) -> None:
        """Drop the sampler's iterator, since nothing more will be read."""
        self._iterator, self.is_released = iter(()), True

    def position(self, pending: list[Any]) -> SamplerPosition:
        """Return the position. `pending` has the batches that workers were given, and that are not delivered."""
        self.generators.search()
        now = self._snapshot()
        if self._tracks_position or (self.reads > 1 and now[OWN_STATE] != self._first_state):
            now[TRACKS_POSITION] = b"yes"
        ended = self._ended or self._was_short
        return SamplerPosition(self._start, self._epochs, self.reads, ended, now, [*pending, *self._backlog])

    def resume(self, saved: SamplerPosition, delivered: int, is_migrated: bool) -> None:
        """Go on after `delivered` batches. This leaves the global generators alone."""
        now = saved.now or {}
        with global_generators_kept():
            set_epochs(self._chain, saved.epochs)
            if saved.now is not None and (saved.ended or TRACKS_POSITION in now):
                self._jump_to(saved, now)
            else:
                self._replay(saved, delivered, is_migrated)
                self.generators.restore(now)

    def _jump_to(self, saved: SamplerPosition, now: Snapshot) -> None:
        snapshots.load_own_state(now, dict(enumerate(self._chain)))
        self._start, self._epochs = saved.start, saved.epochs
        self.reads, self._ended = saved.reads, saved.ended
        self._tracks_position, self._backlog = True, deque(saved.pending or ())
        self.generators.restore(now)
        if not saved.ended:
            self._keeper.saved, self._iterator = now, iter(self._batches)
            # A sampler that saves only its generator would go on for a whole epoch, so its length ends it.
            with suppress(TypeError):
                self._most_reads = len(self) if len(self) >= saved.reads else None

    def _replay(self, saved: SamplerPosition, delivered: int, is_migrated: bool) -> None:
        snapshots.load_own_state(saved.start, dict(enumerate(self._chain)))
        self.generators.restore(saved.start)
        iter(self)
        self.skip(delivered)
        ahead = self._take(saved.reads - delivered)
        self._backlog += ahead if saved.pending is None else saved.pending
        if is_migrated:
            self._read_while_it_draws()

    def _read_while_it_draws(self) -> None:
        """Read ahead, since under version 1 a sampler drew its whole epoch before the trainer drew anything."""
        deadline, before = monotonic() + _READ_AHEAD_SECONDS, None
        while monotonic() < deadline:
            if (now := itemgetter(*GLOBALS)(self.generators.snapshot())) == before:
                return
            before = now
            self._backlog += self._take(max(1, len(self._backlog)))

    def _take(self, count: int) -> list[Any]:
        """Read batches and copy them, since a batch sampler may refill one list."""
        return [pickle.loads(pickle_indices(batch)) for batch in islice(self._rest(), max(0, count))]

    def skip(self, count: int) -> None:
        deque(islice(self._rest(), count), 0)

    def _rest(self) -> Iterator[Any]:
        """Return the batches from here on. Iterating over `self` would start the sampler again."""
        return map(ResumableSampler._read, repeat(self))

    def _read(self) -> Any:
        if self._ended:
            raise StopIteration
        if not self.reads and isinstance(self._iterator, GeneratorType):
            self._note_start()  # A generator's code starts at its first `next`, not at `iter`.
        self.reads += 1
        try:
            if self._most_reads is not None and self.reads > self._most_reads:
                raise StopIteration
            batch = next(self._iterator)
        except StopIteration:
            self._ended = True
            raise
        # A short batch has used the sampler up, and a sampler may then have set its state back to the start.
        self._was_short = isinstance(self._batches, BatchSampler) and len(batch) < self._batches.batch_size
        if self.reads == 1:
            self._first_state = self._own_state()
        return batch

    def _note_start(self) -> None:
        self._keeper.iterator = None
        self._start, self._epochs = self._snapshot(), epochs_of(self._chain)

    def _snapshot(self) -> Snapshot:
        return self.generators.snapshot() | {OWN_STATE: self._own_state()}

    def _own_state(self) -> bytes:
        return snapshots.own_state(dict(enumerate(self._chain)) | {_ITERATOR: self._keeper.iterator})
