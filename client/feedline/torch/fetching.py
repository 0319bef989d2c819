"""Making the batches of a map-style dataset, in the workers."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import length_hint
from typing import Any, NamedTuple

from torch.utils.data import TensorDataset, default_collate

from feedline.torch.collating import collate_into
from feedline.torch.generators import GLOBALS, Generator
from feedline.torch.workers import acting_as, private_copy_of, start_worker
from feedline_protocol import tensors
from feedline_protocol.collate import Allocate
from feedline_protocol.hashing import mix
from feedline_protocol.runtime import global_generators_kept


class Order(NamedTuple):
    """One batch to make."""

    number: int
    indices: Any  # a list, or without batching the one index
    base_seed: int
    salt: int  # of the epoch


@dataclass
class Fetcher:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    num_workers: int
    worker_init_fn: Callable[[int], Any] | None
    in_trainer: bool
    #: Set once it has been sent in this epoch, so that it is not pickled again to look for changes.
    unchanged: bool = False
    _infos: dict[int, Any] = field(default_factory=dict)
    _base_seed: int | None = None
    #: The generators that the dataset has been seen to use, once a batch has been made.
    _used: list[Generator] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"unchanged": False, "_infos": {}, "_base_seed": None, "_used": None}

    def __call__(self, order: Order, allocate: Allocate) -> Any:
        with global_generators_kept() if self.in_trainer else nullcontext():
            info = self._info(order)
            with acting_as(info):
                return self._with_seeds(info.dataset if info else self.dataset, order, allocate)

    def _info(self, order: Order) -> Any:
        if order.base_seed != self._base_seed:
            self._base_seed, self._infos = order.base_seed, {}
        number = order.number % max(1, self.num_workers)
        if number not in self._infos:
            # Several processes may stand for one of PyTorch's workers, so each takes a seed of its own.
            dataset = (
                private_copy_of(self.dataset) if self.worker_init_fn and self.num_workers else self.dataset
            )
            seed = order.base_seed + (order.number if self.worker_init_fn else number)
            self._infos[number] = start_worker(number, self.num_workers, seed, dataset, self.worker_init_fn)
        return self._infos[number]

    def _with_seeds(self, dataset: Any, order: Order, allocate: Allocate) -> Any:
        """Seeding costs more than many an element, so only generators that are in use get it.

        A batch that turns out to have used another is made again. So the result is as if all were always seeded.
        """
        if self._used is None:
            watch = _FirstUse()
            batch = self._make(dataset, order, allocate, watch.seed)
            self._used = watch.found()
            return batch
        while True:
            used = self._used
            unused = [generator for generator in GLOBALS if generator not in used]
            for generator in unused:
                generator.arm()
            try:
                batch = self._make(dataset, order, allocate, _seeder(used) if used else None)
            except Exception:
                if not self._note_use(unused):
                    raise
            else:
                if not self._note_use(unused):
                    return batch

    def _note_use(self, unused: list[Generator]) -> bool:
        moved = [generator for generator in unused if generator.has_moved()]
        self._used = [*(self._used or ()), *moved]
        return bool(moved)

    def _make(self, dataset: Any, order: Order, allocate: Allocate, seed: Callable[[int], Any] | None) -> Any:
        salt, indices, default = (
            mix(order.salt, order.number),
            order.indices,
            self.collate_fn is default_collate,
        )
        if default and _has_plain_rows(dataset, indices):
            return [_gather(tensor, indices, allocate) for tensor in dataset.tensors]
        if not self.batched or getattr(dataset, "__getitems__", None):
            if seed:
                seed(_seed_for(salt, 0, indices[0] if self.batched else indices))
            samples = dataset.__getitems__(indices) if self.batched else dataset[indices]
        else:
            remaining = iter(indices)
            try:
                if seed is None:
                    samples = [dataset[index] for index in remaining]
                else:
                    samples = [
                        seed(_seed_for(salt, n, index)) or dataset[index] for n, index in enumerate(remaining)
                    ]
            except Exception as error:
                error.add_note(f"It was raised by dataset[{indices[-1 - length_hint(remaining)]!r:.100}].")
                raise
        if seed:
            seed(salt)
        return collate_into(allocate, samples) if default else self.collate_fn(samples)


def _seed_for(salt: int, slot: int, index: Any) -> int:
    """The index counts too, so that ranks with one seed draw differently."""
    return mix(mix(salt, slot), index if type(index) is int else 0)


def _seeder(generators: list[Generator]) -> Callable[[int], None]:
    def seed(value: int) -> None:
        for generator in generators:
            generator.seed(value)

    return seed


class _FirstUse:
    """Seeds all generators, and notes which have moved since the last time."""

    def __init__(self) -> None:
        self._seeded: list[Any] = []
        self._moved: set[int] = set()

    def seed(self, value: int) -> None:
        self.found()
        _seeder(list(GLOBALS))(value)
        self._seeded = [generator.state() for generator in GLOBALS]

    def found(self) -> list[Generator]:
        self._moved.update(n for n, state in enumerate(self._seeded) if GLOBALS[n].state() != state)
        return [GLOBALS[n] for n in sorted(self._moved)]


def _has_plain_rows(dataset: Any, indices: Any) -> bool:
    if type(dataset) is not TensorDataset or not all(map(tensors.is_tensor, dataset.tensors)):
        return False
    return (
        isinstance(indices, list)
        and set(map(type, indices)) == {int}
        and 0 <= min(indices) <= max(indices) < len(dataset)
    )


def _gather(tensor: Any, indices: list[int], allocate: Allocate) -> Any:
    array, name = tensors.to_array(tensor)
    rows = allocate((len(indices), *array.shape[1:]), array.dtype)
    return tensors.from_array(array.take(indices, 0, rows, "clip"), name)
