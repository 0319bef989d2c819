"""Reading an IterableDataset as PyTorch's workers do: each has its own copy, and they give batches in turn."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from feedline.dataset import Dataset
from feedline.torch.collating import collate_into
from feedline.torch.generators import OwnStreams
from feedline.torch.workers import acting_as, private_copy_of, start_worker
from feedline_protocol.runtime import global_generators_kept

_END = object()


@dataclass
class Streamer:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batch_size: int | None
    drop_last: bool
    num_workers: int
    worker_init_fn: Callable[[int], Any] | None
    in_trainer: bool

    def __call__(self, number: int, seed: int) -> Dataset:
        return Dataset.from_generator(self._batches, args=(int(number), int(seed)), name="DataLoader")

    def _batches(self, number: int, seed: int) -> Iterator[Any]:
        """Other work runs in this process between batches, so each takes up the generators where it left them."""
        shield = global_generators_kept if self.in_trainer else nullcontext
        dataset, streams = private_copy_of(self.dataset), OwnStreams()
        with shield(), streams:
            info = start_worker(number, self.num_workers, seed, dataset, self.worker_init_fn)
            with acting_as(info):
                samples = iter(dataset)
        while True:
            with shield(), streams, acting_as(info):
                batch = self._next_batch(samples)
            if batch is _END:
                return
            yield batch

    def _next_batch(self, samples: Iterator[Any]) -> Any:
        group = list(islice(samples, self.batch_size or 1))
        if not group or (self.drop_last and len(group) != self.batch_size):
            return _END
        if self.batch_size is None:
            return self.collate_fn(group[0])
        return collate_into(np.empty, group) if self.collate_fn is default_collate else self.collate_fn(group)
