"""Making batches from one copy of a dataset, in a worker or in the trainer: fetching samples and collating them."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import length_hint
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, TensorDataset, default_collate
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data.graph_settings import apply_random_seed

from feedline.torch.loader import snapshots
from feedline.torch.loader.snapshots import EXHAUSTED, OWN_STATE, TRACKS_POSITION, Generators, Snapshot
from feedline_protocol.elements import tensors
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
        self._collates = config.collate_fn is default_collate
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
        elif self._collates and (rows := _gather_rows(self._dataset, indices, allocate)):
            return rows
        elif getattr(self._dataset, "__getitems__", None):
            samples = self._dataset.__getitems__(indices)
        else:
            samples = self._samples_at(indices)
        status[PLACE] = COLLATING
        return _collate(samples, allocate) if self._collates else config.collate_fn(samples)

    def _samples_at(self, indices: Any) -> list[Any]:
        dataset, status = self._dataset, self.status
        if self._in_worker or type(indices) is not list:
            return [dataset[index] for status[PLACE], index in enumerate(indices)]
        remaining = iter(indices)  # The trainer needs the place only after an error, which is faster.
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
        """Begin so many passes, since a dataset may count its epochs in `__iter__` to shuffle each differently."""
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


# The rest is PyTorch's default collation, with the same results. A worker collates straight into a block.
_MAP = torch_collate.default_collate_fn_map
_allocate: Allocate = np.empty


def replace_default_collation() -> None:
    """Stop `default_collate` from stacking into /dev/shm in this worker, also when a `collate_fn` calls it."""
    replacements = {
        torch.Tensor: (torch_collate.collate_tensor_fn, _stack_tensors),
        np.ndarray: (torch_collate.collate_numpy_array_fn, _stack_arrays),
        int: (torch_collate.collate_int_fn, _ints),
    }
    _MAP.update({kind: ours for kind, (theirs, ours) in replacements.items() if _MAP.get(kind) is theirs})


def _collate(samples: Any, allocate: Allocate | None) -> Any:
    """Run `default_collate`. A worker gives `allocate`, which returns memory that the trainer can read."""
    global _allocate
    if allocate is None:
        is_default = _MAP.get(int) is torch_collate.collate_int_fn
        return torch_collate.collate(samples, collate_fn_map=_MAP | {int: _ints} if is_default else _MAP)
    _allocate = allocate
    try:
        return torch_collate.collate(samples, collate_fn_map=_MAP)
    finally:
        _allocate = np.empty  # A user's `collate_fn` may keep its results, so they must not lie in a block.


def _gather_rows(dataset: Any, indices: Any, allocate: Allocate | None) -> list[Any] | None:
    """Collate a plain TensorDataset with one gather for each tensor. Return None for any other dataset."""
    if type(dataset) is not TensorDataset or type(indices) is not list or set(map(type, indices)) != {int}:
        return None
    is_plain = all(_is_plain(tensor) and tensor.is_contiguous() for tensor in dataset.tensors)
    if not is_plain or not 0 <= min(indices) <= max(indices) < len(dataset):
        return None
    rows = torch.from_numpy(np.array(indices, np.int64))
    return [
        torch.index_select(tensor, 0, rows, out=allocate and _empty(allocate, len(rows), tensor[0]))
        for tensor in dataset.tensors
    ]


def _is_plain(tensor: Any) -> bool:
    return tensors.is_tensor(tensor) and not tensor.requires_grad and not tensor.is_nested


def _empty(allocate: Allocate, count: int, like: Any) -> Any:
    if not like.numel():
        return like.new_empty((count, *like.shape))
    data = allocate((count * like.numel() * like.element_size(),), np.dtype(np.uint8))
    return torch.from_numpy(data).view(like.dtype).view(count, *like.shape)


def _stack_tensors(samples: Any, *, collate_fn_map: Any = None) -> Any:
    first = samples[0]
    if first.is_nested or first.layout is not torch.strided:
        return torch_collate.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)  # This raises.
    if first.is_quantized:
        return torch.stack(samples)
    count = len(samples)
    out = _empty(_allocate, count, first) if _is_plain(first) else first.new_empty((count, *first.shape))
    return torch.stack(samples, 0, out=out)


def _stack_arrays(samples: Any, *, collate_fn_map: Any = None) -> Any:
    first = samples[0]
    forms = {(type(each), getattr(each, "shape", None), getattr(each, "dtype", None)) for each in samples}
    if len(forms) > 1 or first.dtype.kind not in "biufc" or not first.dtype.isnative:
        return torch_collate.collate_numpy_array_fn(samples, collate_fn_map=collate_fn_map)
    batch = _allocate((len(samples), *first.shape), first.dtype)
    for row, array in enumerate(samples):
        batch[row] = array
    return torch.from_numpy(batch)


def _ints(samples: Any, *, collate_fn_map: Any = None) -> Any:
    """Collate integers through numpy, which is faster. The clone makes the tensor resizable, as PyTorch's is."""
    if set(map(type, samples)) != {int} or torch.get_default_device().type != "cpu":
        return torch.tensor(samples)
    try:
        return torch.from_numpy(np.fromiter(samples, np.int64, len(samples))).clone()
    except OverflowError:
        return torch.tensor(samples)
