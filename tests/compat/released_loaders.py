"""The DataLoaders of the stored states."""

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


LOADERS = {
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
