"""Making the batches of a map-style dataset, in the workers."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from operator import length_hint
from typing import Any, NamedTuple

from torch.utils.data import TensorDataset, default_collate

from feedline.torch.collating import collate_into
from feedline.torch.seeding import LazySeeds, Seed
from feedline.torch.workers import acting_as, private_copy_of, start_worker
from feedline_protocol import tensors
from feedline_protocol.collate import Allocate
from feedline_protocol.functions.generators import global_generators_kept
from feedline_protocol.hashing import mix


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
    _seeds: LazySeeds = field(default_factory=LazySeeds)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"unchanged": False, "_infos": {}, "_base_seed": None, "_seeds": LazySeeds()}

    def __call__(self, order: Order, allocate: Allocate) -> Any:
        with global_generators_kept() if self.in_trainer else nullcontext():
            info = self._info(order)
            with acting_as(info):
                dataset = info.dataset if info else self.dataset
                return self._seeds.run(partial(self._make, dataset, order, allocate))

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

    def _make(self, dataset: Any, order: Order, allocate: Allocate, seed: Seed | None) -> Any:
        salt, indices = mix(order.salt, order.number), order.indices
        default = self.collate_fn is default_collate
        if default and self.batched and _has_plain_rows(dataset, indices):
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
