"""The DataLoaders of the stored states."""

import random

import numpy as np
import torch
from torch.utils import data

import feedline as fl


class Numbers(data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return index


class Rotating(data.Sampler):
    """Each epoch starts at another sample."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 14

    def __iter__(self):
        return ((5 * n + 3 * self.epoch) % 14 for n in range(14))


class Sharded(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(range(worker.id, 19, worker.num_workers))


class Drawn(data.Sampler):
    """Draws each index from a global generator when it is asked for it."""

    def __iter__(self):
        return (random.randrange(14) for _ in range(14))


class Mixed(data.IterableDataset):
    """Its order comes from all three global generators."""

    def __iter__(self):
        numbers = np.random.permutation(14)[torch.randperm(14).numpy()].tolist()
        return iter(random.sample(numbers, 14))


LOADERS = {
    "drawing-sampler": lambda: fl.torch.DataLoader(Numbers(), 2, sampler=Drawn()),
    "drawing-iterable": lambda: fl.torch.DataLoader(Mixed(), 3),
    "drawing-iterable-workers": lambda: fl.torch.DataLoader(
        Mixed(), 3, num_workers=2, persistent_workers=True
    ),
    "shuffled": lambda: fl.torch.DataLoader(Numbers(), 3, shuffle=True),
    "own-generator": lambda: fl.torch.DataLoader(
        Numbers(), 3, shuffle=True, generator=torch.Generator().manual_seed(7), drop_last=True
    ),
    "own-sampler": lambda: fl.torch.DataLoader(Numbers(), 3, sampler=Rotating()),
    "distributed": lambda: fl.torch.DataLoader(
        Numbers(), 2, sampler=data.DistributedSampler(Numbers(), num_replicas=2, rank=1, seed=7)
    ),
    "iterable": lambda: fl.torch.DataLoader(Sharded(), 2, num_workers=3),
}
