"""Making batches from one copy of a dataset, in a worker or in the trainer."""

from contextlib import suppress
from dataclasses import dataclass
from operator import length_hint
from types import GeneratorType
from typing import Any

from torch.utils.data import default_collate

from feedline.torch.loader import collating
from feedline.torch.loader.generators import Generators, Snapshot
from feedline.torch.loader.progress import (
    EXHAUSTED,
    OWN_STATE,
    TRACKS_POSITION,
    Position,
    is_stateful,
    load_own_state,
    own_state,
)
from feedline_protocol.elements.collate import Allocate

#: In place of a sample's place in its batch.
WHOLE_BATCH, COLLATING = -1, -2
_SHOWN = 8  # indices
_DATASET, _ITERATOR = 0, 1


class Ended(Exception):
    """An IterableDataset has no more batches."""


@dataclass
class Recipe:
    """How a loader makes batches."""

    dataset: Any
    collate_fn: Any
    is_iterable: bool
    is_batched: bool
    batch_size: int | None
    drop_last: bool

    def describe(self, number: int, indices: Any, place: int, batches_before: int) -> str:
        """Name the sample at `place` in batch `number`. That copy of the dataset had made `batches_before`."""
        batch = f"batch {number}"
        if not self.is_iterable:
            listed = isinstance(indices, list | tuple) and self.is_batched
            shown = (
                f"{indices[:_SHOWN]!r:.200}{' and more' * (len(indices) > _SHOWN)}"
                if listed
                else f"{indices!r:.200}"
            )
            batch += f" (indices {shown})"
        if place == COLLATING:
            return f"{batch}, in collate_fn"
        if self.is_iterable:
            return f"{batch}, at sample {batches_before * (self.batch_size or 1) + max(place, 0)} of its iterator"
        with suppress(TypeError, LookupError):
            if place >= 0 or not self.is_batched:
                return f"{batch}, at dataset[{list(indices)[place] if self.is_batched else indices!r:.100}]"
        return batch


class Reader:
    def __init__(self, recipe: Recipe, place: Any = None) -> None:
        """A worker gives `place`: shared memory, whose first number says which sample of a batch is being made."""
        self._recipe, self._dataset = recipe, recipe.dataset
        self._is_watched, self.place = place is not None, place or [WHOLE_BATCH]
        self._collates = recipe.collate_fn is default_collate
        self._generators: Generators | None = None
        self._iterator: Any = None
        self._ended = self._tracks_position = self._is_unstarted = False
        self._first_state: bytes | None = None  # An IterableDataset's own, as its pass began.
        #: For an IterableDataset in the trainer: its snapshot as this pass began.
        self.start: Snapshot = {}

    @property
    def generators(self) -> Generators:
        if not self._generators:
            self._generators = Generators({"dataset": self._dataset, "collate_fn": self._recipe.collate_fn})
        return self._generators

    def begin_pass(self) -> None:
        if self._recipe.is_iterable:
            self._iterator = None
            self._note_start()
            self._iterator, self._ended, self._tracks_position = iter(self._dataset), False, False
            self._is_unstarted = isinstance(self._iterator, GeneratorType)
            self._first_state = self._own_state()

    def resume(self, position: Position, passes_made: int = 0) -> None:
        """Go on from where another copy got to. This one has been read `passes_made` times."""
        ended = position.ended or EXHAUSTED in position.now
        skips_replay = not self._recipe.is_iterable or ended or TRACKS_POSITION in position.now
        if self._recipe.is_iterable and not is_stateful(self._dataset):
            self._count_passes(position.passes + ended - passes_made)
        before = position.now if skips_replay else position.start
        load_own_state(before, {_DATASET: self._dataset})
        if ended:
            self._ended = True
        elif skips_replay:
            self.generators.restore(position.start)  # It may draw its order again, and then skip.
            self.begin_pass()
            load_own_state(position.now, {_ITERATOR: self._iterator})
            self._tracks_position, self._is_unstarted = self._recipe.is_iterable, False
        else:
            self.generators.restore(position.start)
            self.begin_pass()
            for _ in range(position.batches):
                with suppress(Exception):  # The trainer has had this error.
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
        """Nothing more will be read, so a generator may close its files."""
        if not is_stateful(self._iterator):
            self._iterator = None

    def fetch(self, indices: Any, allocate: Allocate | None = None) -> Any:
        recipe, self.place[0] = self._recipe, WHOLE_BATCH
        if recipe.is_iterable:
            samples = self._next_samples()
        elif not recipe.is_batched:
            samples = self._dataset[indices]
        elif self._collates and (rows := collating.gather_rows(self._dataset, indices, allocate)):
            return rows
        elif getattr(self._dataset, "__getitems__", None):
            samples = self._dataset.__getitems__(indices)
        else:
            samples = self._samples_at(indices)
        self.place[0] = COLLATING
        return collating.collate(samples, allocate) if self._collates else recipe.collate_fn(samples)

    def _samples_at(self, indices: Any) -> list[Any]:
        dataset, place = self._dataset, self.place
        if self._is_watched or type(indices) is not list:
            return [dataset[index] for place[0], index in enumerate(indices)]
        remaining = iter(indices)
        try:
            return [dataset[index] for index in remaining]
        except BaseException:
            place[0] = len(indices) - 1 - length_hint(remaining)
            raise

    def _next_samples(self) -> Any:
        if self._ended:
            raise Ended
        if self._is_unstarted:  # A generator does nothing until now.
            self._is_unstarted = False
            self._note_start()
        iterator, place, samples = self._iterator, self.place, []
        size = self._recipe.batch_size or 1
        try:
            for place[0] in range(size):
                samples.append(next(iterator))
        except StopIteration:
            self._ended = True  # Some datasets start again if they are read past their end.
            if not samples or self._recipe.drop_last:
                raise Ended from None
        return samples if self._recipe.is_batched else samples[0]

    def _count_passes(self, passes: int) -> None:
        """A dataset may count its epochs in `__iter__`, to shuffle each differently."""
        for _ in range(passes):
            if isinstance(iterator := iter(self._dataset), GeneratorType):
                next(iterator, None)

    def _note_start(self) -> None:
        if not self._is_watched:
            self.start = self.generators.snapshot() | {OWN_STATE: own_state({_DATASET: self._dataset})}

    def _own_state(self) -> bytes:
        iterator = None if self._iterator is self._dataset else self._iterator
        return own_state({_DATASET: self._dataset, _ITERATOR: iterator})
