"""Datasets, samplers and comparisons for the DataLoader's tests."""

import itertools
import os
import random
import sqlite3
from collections import OrderedDict, namedtuple

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

Pair = namedtuple("Pair", "left right")
QUIET = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


def exact(value):
    """A value that is equal only for batches of the same classes, strides and bits."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.stride(), value.tolist()
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.flags.writeable, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, exact(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(exact, value))
    return type(value), value


def read(batches, count=None):
    return list(map(exact, itertools.islice(batches, count)))


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def leftovers():
    """This process's forked children, and its blocks of shared memory."""
    me = psutil.Process()
    forked = [child for child in me.children() if child.cmdline() in (me.cmdline(), [])]
    files = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
    return forked, [name for name in files if "feedline-block" in name or "feedline-status" in name]


def augment(index):
    return index, torch.rand(1), random.gauss(), np.random.randn()


class Made(data.Dataset):
    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(int(index))


class MadeTogether(Made):
    def __getitems__(self, indices):
        return [self.make(int(index) + len(indices)) for index in indices]


class Sharded(data.IterableDataset):
    """Its workers have different lengths, and it shuffles by the epochs that it counts."""

    epoch = 0

    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def numbers(self):
        info = data.get_worker_info()
        own = range(info.id, self.length - 3 * info.id, info.num_workers) if info else range(self.length)
        return np.random.default_rng(self.epoch).permutation(own).tolist()

    def __iter__(self):
        self.epoch += 1
        yield from map(self.make, self.numbers())


class Resumable(Sharded):
    done = 0

    def __iter__(self):
        for number in self.numbers()[self.done :]:
            self.done += 1
            yield self.make(number)
        self.epoch, self.done = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        vars(self).update(state)


class Rewinding(data.IterableDataset):
    """Its own iterator, which starts again at `iter` and once it has ended."""

    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __iter__(self):
        self.given = 0
        return self

    def __next__(self):
        self.given = (self.given + 1) % (self.length + 1)
        if not self.given:
            raise StopIteration
        return self.make(self.given)


class Noise:
    """Holds generators, one of which it makes on first use."""

    def __init__(self):
        self.rng, self.parts, self.late = np.random.default_rng(0), [random.Random(1)], None

    def __call__(self, index):
        self.late = self.late or torch.Generator().manual_seed(index)
        return self.rng.random(), self.parts[0].random(), torch.rand(1, generator=self.late)


class Piling:
    """Writes to what it holds, and has a handle that cannot be pickled."""

    def __init__(self):
        self.table, self.calls, self.database = torch.zeros(40, 3), 0, sqlite3.connect(":memory:")

    def __call__(self, index):
        self.calls += 1
        (calls,) = self.database.execute("select ?", (self.calls,)).fetchone()
        return self.table[index].sub_(1).clone(), calls


def who(index):
    info = data.get_worker_info()
    return (index, info.id, info.num_workers, info.seed) if info else index


class Lazily(data.Sampler):
    """Draws each index when it is asked for it."""

    def __init__(self, length):
        self.length, self.rng = length, np.random.default_rng(0)

    def __iter__(self):
        return ((random.randrange(self.length) + int(self.rng.integers(9))) % self.length for _ in range(9))


class Counting(data.Sampler):
    """Saves its position."""

    done = 0

    def __init__(self, length):
        self.length, self.given = length, 0

    def __iter__(self):
        while self.done < self.length:
            self.done, self.given = self.done + 1, self.given + 1
            yield self.length - self.done
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


#: Each makes a new function from an index to a sample.
SAMPLES = [
    lambda: augment,
    Noise,
    Piling,
    lambda: who,
    lambda: lambda n: (np.full((90, 90), n, np.float32), n / 2, str(n), n % 2 == 0),
    lambda: (
        lambda n: {
            "x": torch.full((3, 9, 9), n, dtype=torch.bfloat16).permute(2, 0, 1),
            "y": [np.int32(n), b"b"],
        }
    ),
    lambda: lambda n: OrderedDict(pair=Pair(torch.tensor(n), np.arange(3) + n)),
]
SAMPLERS = [
    lambda n: {},
    lambda n: {"shuffle": True},
    lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), 9)},
    lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    lambda n: {"sampler": [np.int64(n - 1), 0, 0]},
    lambda n: {"sampler": Lazily(n)},
    lambda n: {"sampler": Counting(n)},
]


def set_epoch(loader, epoch):
    getattr(loader.sampler, "set_epoch", int)(epoch)
