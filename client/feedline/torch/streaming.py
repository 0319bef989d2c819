"""Reading an IterableDataset as PyTorch's workers do: each has its own copy, and they give batches in turn."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from feedline.dataset import Dataset
from feedline.torch.collating import collate_into
from feedline.torch.generators import OwnStreams
from feedline.torch.sampling import begin
from feedline.torch.workers import acting_as, private_copy_of, start_worker
from feedline_protocol.functions.generators import global_generators_kept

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
                samples = begin(dataset)
        batches = self._collated(samples)
        while True:
            with shield(), streams, acting_as(info):
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    def _collated(self, samples: Iterator[Any]) -> Iterator[Any]:
        size = self.batch_size
        if size is None:
            yield from map(self.collate_fn, samples)
            return
        collate = partial(collate_into, np.empty) if self.collate_fn is default_collate else self.collate_fn
        # A short group is the last: some datasets start again if they are read past their end.
        while len(group := list(islice(samples, size))) == size:
            yield collate(group)
        if group and not self.drop_last:
            yield collate(group)
