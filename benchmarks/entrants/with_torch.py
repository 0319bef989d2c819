"""PyTorch's DataLoader, with a persistent worker on each core."""

import itertools

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

import workloads as w


class Mapped(Dataset):
    def __init__(self, items, fn):
        self.items, self.fn = items, fn

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.fn(self.items[index])


class Lines(IterableDataset):
    def __iter__(self):
        me = get_worker_info()
        with open(w.corpus()) as lines:
            mine = (line.rstrip("\n") for line in itertools.islice(lines, me.id, None, me.num_workers))
            yield from map(w.tokenize, filter(w.long_enough, mine))


def loader(dataset, size, workers=w.CORES, **options):
    return DataLoader(dataset, size, num_workers=workers, persistent_workers=workers > 0, **options)


def photos():
    return loader(Mapped(w.photo_paths(), w.photo), 64, shuffle=True)


def _transformed(transform):
    return Mapped(w.photo_paths(), lambda path: transform(Image.open(path).convert("RGB")))


def recipe():
    return loader(_transformed(w.torchvision_recipe()), 64, shuffle=True)


def validation():
    return loader(_transformed(w.torchvision_validation()), 64)


def frames():
    return loader(Mapped(range(10**6), w.frame), 64)


def rows():
    return loader(TensorDataset(*map(torch.from_numpy, w.table())), 256, workers=0, shuffle=True)


def tiny():
    return loader(Mapped(range(10**8), w.tiny), 256, workers=0)


def text():
    w.corpus()
    return loader(Lines(), 64, collate_fn=w.pad)


def fetch():
    return loader(Mapped(range(10**7), w.fetch), 64, workers=32)


def dicts():
    return loader(Mapped(range(10**7), w.labelled), 64)


def strings():
    return loader(Mapped(range(10**8), w.caption), 256, workers=0)


def audio():
    # A tensor goes through shared memory, where an array would be pickled.
    return loader(Mapped(range(10**7), w.clip), 16, collate_fn=lambda clips: torch.from_numpy(w.pad(clips)))


def epochs():
    annotations = [{"id": number, "box": [number, 0, 8, 8]} for number in range(500_000)]
    return DataLoader(
        Mapped(annotations, lambda each: each["id"]), 64, sampler=range(256), num_workers=w.CORES
    )
