"""Making batches from one copy of a dataset, in a worker or in the trainer, and resuming from its position."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import length_hint
from types import GeneratorType
from typing import Any

import torch
from torch.utils.data import IterDataPipe, default_collate
from torch.utils.data.graph_settings import apply_random_seed

from feedline.torch.loader import snapshots
from feedline.torch.loader.collation import collate, gather_rows
from feedline.torch.loader.snapshots import EXHAUSTED, OWN_STATE, TRACKS_POSITION, Generators, Snapshot
from feedline_protocol.elements.collate import Allocate

#: The numbers in a fetcher's status: which sample of its batch it is making, and how many batches it has begun.
PLACE, FETCHES = range(2)
#: The values of PLACE when no single sample is being made.
WHOLE_BATCH, COLLATING = -1, -2
_INDICES_SHOWN = 8
_DATASET, _ITERATOR = 0, 1


class DatasetEnded(Exception):
    """An IterableDataset has no more batches."""


@dataclass(frozen=True)
class Position:
    """The state of one copy of the dataset. A resume and a worker's replacement both start from it."""

    now: Snapshot = field(default_factory=dict)
    #: The next four are for an IterableDataset, which may have to be replayed from the start of its pass.
    start: Snapshot = field(default_factory=dict)
    batches: int = 0
    passes: int = 0
    ended: bool = False
    #: Global generators that replace PyTorch's seeding. Only a state of version 1 sets them.
    seeded: Snapshot = field(default_factory=dict)

    def after_batch(self, changes: Snapshot, ended: bool) -> "Position":
        now = self.now | changes if changes else self.now
        return Position(now, self.start, self.batches + (not ended), self.passes, ended, self.seeded)

    def next_pass(self) -> "Position":
        now = {name: state for name, state in self.now.items() if name not in snapshots.PASS_FLAGS}
        return replace(self, now=now, start=now, batches=0, passes=self.passes + 1, ended=False)


@dataclass
class FetchConfig:
    """The arguments of a loader that say how a batch is made."""

    dataset: Any
    collate_fn: Any
    is_iterable: bool
    is_batched: bool
    batch_size: int | None
    drop_last: bool

    def seed_datapipe(self, shared_seed: int | None) -> None:
        if isinstance(self.dataset, IterDataPipe) and shared_seed is not None:
            apply_random_seed(self.dataset, torch.Generator().manual_seed(shared_seed))

    def describe(self, number: int, indices: Any, place: int, batches_before: int) -> str:
        """Name the sample at `place` in batch `number`. Its copy of the dataset had made `batches_before`."""
        batch = f"batch {number}"
        if not self.is_iterable:
            is_long = isinstance(indices, list | tuple) and self.is_batched and len(indices) > _INDICES_SHOWN
            shown = f"{indices[:_INDICES_SHOWN]!r:.200} and more" if is_long else f"{indices!r:.200}"
            batch += f" (indices {shown})"
        if place == COLLATING:
            return f"{batch}, in collate_fn"
        if self.is_iterable:
            return f"{batch}, at sample {batches_before * (self.batch_size or 1) + max(place, 0)} of its iterator"
        with suppress(TypeError, LookupError):
            if place >= 0 or not self.is_batched:
                return f"{batch}, at dataset[{list(indices)[place] if self.is_batched else indices!r:.100}]"
        return batch


class Fetcher:
    """Does the work of PyTorch's fetchers, and can also take a snapshot of its dataset and resume from one."""

    def __init__(self, config: FetchConfig, status: Any = None) -> None:
        """A worker gives a `status` in shared memory, so that the trainer can read it after a crash."""
        self._config, self._dataset = config, config.dataset
        self._in_worker, self.status = status is not None, status or [WHOLE_BATCH, 0]
        self._is_default_collate = config.collate_fn is default_collate
        self._iterator: Any = None
        self._ended = self._tracks_position = self._is_unstarted = False
        self._first_state: bytes | None = None  # An IterableDataset's own state as its pass began.
        self._start: Snapshot = {}  # The whole snapshot at that time. The trainer keeps a worker's.

    @cached_property
    def generators(self) -> Generators:
        return Generators({"dataset": self._dataset, "collate_fn": self._config.collate_fn})

    def position(self, batches: int, passes: int, ended: bool) -> Position:
        self.generators.search()
        return Position(self.snapshot(), self._start, batches, passes, ended)

    def begin_pass(self) -> None:
        if self._config.is_iterable:
            self._iterator = None
            self._note_start()
            self._iterator, self._ended, self._tracks_position = iter(self._dataset), False, False
            self._is_unstarted = isinstance(self._iterator, GeneratorType)
            self._first_state = self._own_state()

    def resume(self, position: Position, passes_made: int = 0) -> None:
        """Go on from another copy's position. This copy has already been read `passes_made` times."""
        ended = position.ended or EXHAUSTED in position.now
        skips_replay = not self._config.is_iterable or ended or TRACKS_POSITION in position.now
        if self._config.is_iterable and not snapshots.is_stateful(self._dataset):
            self._count_passes(position.passes + ended - passes_made)
        before = position.now if skips_replay else position.start
        snapshots.load_own_state(before, {_DATASET: self._dataset})
        if ended:
            self._ended = True
        elif skips_replay:
            self.generators.restore(position.start)  # The dataset may draw its order again before it skips.
            self.begin_pass()
            snapshots.load_own_state(position.now, {_ITERATOR: self._iterator})
            self._tracks_position, self._is_unstarted = self._config.is_iterable, False
        else:
            self.generators.restore(position.start)
            self.begin_pass()
            for _ in range(position.batches):
                with suppress(Exception):  # The trainer has already received this error.
                    self.fetch(None)
        self.generators.restore(position.now)

    def snapshot(self) -> Snapshot:
        found = self.generators.snapshot()
        if state := self._own_state():
            found[OWN_STATE] = state
            self._tracks_position |= self._first_state is not None and state != self._first_state
        flags = {TRACKS_POSITION: self._tracks_position, EXHAUSTED: self._ended}
        return found | {name: b"yes" for name, is_so in flags.items() if is_so}

    def release(self) -> None:
        """Drop the dataset's iterator, so that it closes its files, unless a snapshot still needs it."""
        if not snapshots.is_stateful(self._iterator):
            self._iterator = None

    def fetch(self, indices: Any, allocate: Allocate | None = None) -> Any:
        config, status = self._config, self.status
        status[PLACE] = WHOLE_BATCH
        status[FETCHES] += 1
        if config.is_iterable:
            samples = self._next_samples()
        elif not config.is_batched:
            samples = self._dataset[indices]
        elif self._is_default_collate and (rows := gather_rows(self._dataset, indices, allocate)):
            return rows
        elif getattr(self._dataset, "__getitems__", None):
            samples = self._dataset.__getitems__(indices)
        else:
            samples = self._samples_at(indices)
        status[PLACE] = COLLATING
        return collate(samples, allocate) if self._is_default_collate else config.collate_fn(samples)

    def _samples_at(self, indices: Any) -> list[Any]:
        dataset, status = self._dataset, self.status
        if self._in_worker or type(indices) is not list:
            # The loop writes each place straight to the status, where it outlives a crash.
            return [dataset[index] for status[PLACE], index in enumerate(indices)]
        # The trainer needs the place only after an error, and working it out then is faster.
        remaining = iter(indices)
        try:
            return [dataset[index] for index in remaining]
        except BaseException:
            status[PLACE] = len(indices) - 1 - length_hint(remaining)
            raise

    def _next_samples(self) -> Any:
        if self._ended:
            raise DatasetEnded
        if self._is_unstarted:  # A generator's code starts at its first `next`, not at `iter`.
            self._is_unstarted = False
            self._note_start()
        iterator, status, samples = self._iterator, self.status, []
        size = self._config.batch_size or 1
        try:
            for status[PLACE] in range(size):
                samples.append(next(iterator))
        except StopIteration:
            self._ended = True  # Some datasets start again if they are read past their end.
            if not samples or self._config.drop_last:
                raise DatasetEnded from None
        return samples if self._config.is_batched else samples[0]

    def _count_passes(self, passes: int) -> None:
        """Start and drop `passes` passes, since a dataset may count its epochs in `__iter__` to vary their order."""
        for _ in range(passes):
            if isinstance(iterator := iter(self._dataset), GeneratorType):
                next(iterator, None)

    def _note_start(self) -> None:
        if not self._in_worker:
            own = snapshots.own_state({_DATASET: self._dataset})
            self._start = self.generators.snapshot() | {OWN_STATE: own}

    def _own_state(self) -> bytes:
        iterator = None if self._iterator is self._dataset else self._iterator
        return snapshots.own_state({_DATASET: self._dataset, _ITERATOR: iterator})
