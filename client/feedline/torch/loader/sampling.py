"""Reading a sampler just when PyTorch would, and bringing a new one to the same place."""

import pickle
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, repeat
from time import monotonic
from types import GeneratorType
from typing import Any, Self

from torch.utils.data import BatchSampler

from feedline.torch.loader.generators import GLOBALS, Generators, Snapshot
from feedline.torch.loader.progress import (
    OWN_STATE,
    TRACKS_POSITION,
    SamplerPosition,
    is_stateful,
    load_own_state,
    own_state,
)
from feedline_protocol.generators import global_generators_kept

_READ_AHEAD_SECONDS = 1.0


def samplers(loader: Any) -> list[Any]:
    """The loader's index sampler, and those that it wraps."""
    chain = [loader._index_sampler]
    while (inner := getattr(chain[-1], "sampler", getattr(chain[-1], "batch_sampler", None))) is not None:
        if any(inner is seen for seen in chain):
            break
        chain.append(inner)
    return chain


def sampler_epochs(loader: Any) -> list[int | None]:
    return _epochs_of(samplers(loader))


def announce_epoch(loader: Any, *epochs: int | None) -> None:
    """Call `set_epoch` on the samplers that have it, with one number for all or one for each."""
    chain = samplers(loader)
    _set_epochs(chain, list(epochs) * (len(chain) // len(epochs)))


def generators_of(loader: Any) -> Generators:
    return Generators({"generator": loader.generator, "sampler": loader._index_sampler}, loader.dataset)


def checksums(snapshot: Snapshot) -> dict[str, int]:
    return {name: zlib.crc32(state) for name, state in snapshot.items()}


def _epochs_of(chain: list[Any]) -> list[int | None]:
    epochs = (getattr(each, "epoch", None) if hasattr(each, "set_epoch") else None for each in chain)
    return [epoch if type(epoch) is int else None for epoch in epochs]


def _set_epochs(chain: list[Any], epochs: list[int | None]) -> None:
    for sampler, epoch in zip(chain, epochs, strict=True):
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


class _Watched:
    """Keeps the iterator that PyTorch's BatchSampler takes from a sampler, since that may have a state."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.iterator: Any = None
        self.saved: Snapshot = {}

    def __iter__(self) -> Iterator[Any]:
        iterator = iter(self._sampler)
        self.iterator = iterator if is_stateful(iterator) and iterator is not self._sampler else None
        load_own_state(self.saved, {-1: self.iterator})
        self.saved = {}
        return iterator  # type: ignore[no-any-return]


class Sampling:
    """Stands in for a loader's index sampler. It is its own iterator."""

    def __init__(self, loader: Any) -> None:
        self._index_sampler, self._chain = loader._index_sampler, samplers(loader)
        self.generators = generators_of(loader)
        batches = self._index_sampler
        is_plain = type(batches) is BatchSampler
        self._watched = _Watched(batches.sampler if is_plain else batches)
        self._batches = (
            BatchSampler(self._watched, batches.batch_size, batches.drop_last) if is_plain else self._watched
        )
        self.reads = 0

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
        """Nothing more will be read."""
        self._iterator = iter(())

    def position(self, pending: list[Any]) -> SamplerPosition:
        """`pending` has the batches that have been taken from this, and not delivered."""
        self.generators.search()
        now = self._snapshot()
        if self._tracks_position or (self.reads > 1 and now[OWN_STATE] != self._first_state):
            now[TRACKS_POSITION] = b"yes"
        return SamplerPosition(
            self._start,
            self._epochs,
            self.reads,
            self._ended or self._was_short,
            now,
            [*pending, *self._backlog],
        )

    def resume(self, saved: SamplerPosition, delivered: int, is_migrated: bool) -> None:
        """Go on after `delivered` batches. This leaves the global generators alone."""
        now = saved.now or {}
        with global_generators_kept():
            _set_epochs(self._chain, saved.epochs)
            if saved.now is not None and (saved.ended or TRACKS_POSITION in now):
                self._jump_to(saved, now)
            else:
                self._read_again(saved, delivered, is_migrated)
                self.generators.restore(now)

    def _jump_to(self, saved: SamplerPosition, now: Snapshot) -> None:
        load_own_state(now, dict(enumerate(self._chain)))
        self._start, self._epochs, self.reads, self._ended = (
            saved.start,
            saved.epochs,
            saved.reads,
            saved.ended,
        )
        self._tracks_position, self._backlog = True, deque(saved.pending or ())
        self.generators.restore(now)
        if not saved.ended:
            self._watched.saved, self._iterator = now, iter(self._batches)
            with suppress(TypeError):  # Its state may be a generator's alone, which cannot tell when to stop.
                self._most_reads = len(self) if len(self) >= saved.reads else None

    def _read_again(self, saved: SamplerPosition, delivered: int, is_migrated: bool) -> None:
        load_own_state(saved.start, dict(enumerate(self._chain)))
        self.generators.restore(saved.start)
        iter(self)
        deque(islice(self.each(), delivered), 0)
        ahead = self._take(saved.reads - delivered)
        self._backlog += ahead if saved.pending is None else saved.pending
        if is_migrated:
            self._read_on_while_it_draws()

    def _read_on_while_it_draws(self) -> None:
        """A state of version 1 stands for a sampler that drew its whole epoch before the trainer drew anything."""
        deadline, before = monotonic() + _READ_AHEAD_SECONDS, None
        while (
            before != (before := [self.generators.snapshot()[name] for name in GLOBALS])
            and monotonic() < deadline
        ):
            self._backlog += self._take(max(1, len(self._backlog)))

    def _take(self, count: int) -> list[Any]:
        # A batch sampler may refill one list.
        return [pickle.loads(pickle.dumps(batch)) for batch in islice(self.each(), max(0, count))]

    def each(self) -> Iterator[Any]:
        """The batches from here on. Iterating this object itself would start it again."""
        return map(Sampling._read, repeat(self))

    def _read(self) -> Any:
        if self._ended:
            raise StopIteration
        if not self.reads and isinstance(self._iterator, GeneratorType):
            self._note_start()  # A generator does nothing until now.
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
        self._watched.iterator = None
        self._start, self._epochs = self._snapshot(), _epochs_of(self._chain)

    def _snapshot(self) -> Snapshot:
        return self.generators.snapshot() | {OWN_STATE: self._own_state()}

    def _own_state(self) -> bytes:
        return own_state(dict(enumerate(self._chain)) | {-1: self._watched.iterator})
