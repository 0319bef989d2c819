"""Making a Feedline worker look, to a dataset, like one of PyTorch's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data._utils import worker

from feedline.torch.collating import stacking_privately
from feedline.torch.generators import GLOBALS
from feedline_protocol.hashing import MASK
from feedline_protocol.transport import parcels


def private_copy_of(dataset: Any) -> Any:
    """A copy that shares the dataset's large arrays."""
    return parcels.unpickle(parcels.pickle_parts(dataset))


def start_worker(number: int, count: int, seed: int, dataset: Any, init: Callable[[int], Any] | None) -> Any:
    """Seed and initialise one of `count` workers. Return its WorkerInfo, which with no workers is None."""
    for generator in GLOBALS:
        generator.seed(seed & MASK)
    if not count:
        return None
    info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)
    if init:
        with acting_as(info):
            init(number)
    return info


@contextmanager
def acting_as(info: Any) -> Iterator[None]:
    before, worker._worker_info = worker._worker_info, info
    try:
        with stacking_privately():
            yield
    finally:
        worker._worker_info = before
