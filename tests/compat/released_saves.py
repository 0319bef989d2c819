"""The datasets of the stored saves. As a script, it prints the elements of the saves that it is given."""

import sys
from fractions import Fraction

import numpy as np

import feedline as fl
from feedline import Dataset


def as_tensors(n):
    import torch

    return {"float": torch.arange(3.0) + n, "brain": torch.tensor([1.5, n], dtype=torch.bfloat16)}


def holding_tensor(n):
    """A pickled element names the function that rebuilds its tensor."""
    import torch

    return fl.Ragged(torch.arange(3) + n, np.array([0, 1, 3]))


def of_local_class(n):
    """A class that cannot be imported is stored with its code."""

    class Doubled:
        def __init__(self, n):
            self.n = n

        def value(self):
            return 2 * self.n

    return Doubled(int(n))


def with_class_names():
    dataset = Dataset.from_tensor_slices((np.eye(3, dtype=np.float32), [0, 1, 0]))
    dataset.class_names = ["cat", "dog"]
    return dataset


DATASETS = {
    "arrays": with_class_names,
    "ragged": lambda: Dataset.range(1, 5).map(np.arange).ragged_batch(2),
    "tensors": lambda: Dataset.range(2).map(int).map(as_tensors),
    "ragged-tensors": lambda: Dataset.range(2).map(int).map(holding_tensor),
    "pickled": lambda: Dataset.range(1, 4).map(lambda n: {"part": Fraction(1, int(n)), "set": {int(n)}}),
    "local-class": lambda: Dataset.range(2).map(of_local_class),
}
#: Their classes are stored with the path of the file's folder, so these are saved and loaded in a copy of `project/`.
PIPELINE_FILES = {"yaml-objects": "/proc/self/cwd/boxes.yaml", "yaml-tuples": "/proc/self/cwd/pairs.yaml"}

if __name__ == "__main__":
    fl.enable_debug_mode(sys.argv[1] == "debug")
    for folder in sys.argv[2:]:
        elements = list(Dataset.load(folder))
        print(elements, type(elements[0]).__module__.rpartition(".")[2])
