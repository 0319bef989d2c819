"""PyTorch's default collation, with large batches made where the trainer will read them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from feedline_protocol import tensors
from feedline_protocol.collate import LARGE, Allocate


def collate_into(allocate: Allocate, samples: Any) -> Any:
    own = {
        torch.Tensor: partial(_stack_tensors, allocate),
        np.ndarray: partial(_stack_arrays, allocate),
        int: _ints,
    }
    return collate(samples, collate_fn_map=default_collate_fn_map | own)


@contextmanager
def stacking_privately() -> Iterator[None]:
    """In what it takes for a worker, `default_collate` would stack into fresh pages of /dev/shm."""
    original = default_collate_fn_map[torch.Tensor]
    default_collate_fn_map[torch.Tensor] = partial(_stack_tensors, np.empty)
    try:
        yield
    finally:
        default_collate_fn_map[torch.Tensor] = original


def _stack_tensors(allocate: Allocate, samples: Any, *, collate_fn_map: Any = None) -> Any:
    plain = _is_large(samples[0]) and all(
        tensors.is_tensor(each) and not each.requires_grad for each in samples
    )
    if not plain or len({(sample.shape, sample.dtype) for sample in samples}) > 1:
        return torch.stack(samples)
    arrays, names = zip(*map(tensors.to_array, samples), strict=True)
    return tensors.from_array(_stacked(allocate, arrays), names[0])


def _is_large(tensor: Any) -> bool:
    return tensors.is_tensor(tensor) and bool(tensor.nbytes >= LARGE // 16)


def _stack_arrays(allocate: Allocate, samples: Any, *, collate_fn_map: Any = None) -> Any:
    forms = {
        (type(sample), getattr(sample, "shape", None), getattr(sample, "dtype", None)) for sample in samples
    }
    if len(forms) > 1 or samples[0].dtype.kind not in "biufc" or not samples[0].dtype.isnative:
        return default_collate_fn_map[np.ndarray](samples, collate_fn_map=collate_fn_map)
    return torch.from_numpy(_stacked(allocate, samples))


def _stacked(allocate: Allocate, arrays: Any) -> Any:
    batch = allocate((len(arrays), *arrays[0].shape), arrays[0].dtype)
    for row, array in enumerate(arrays):
        batch[row] = array
    return batch


def _ints(samples: Any, *, collate_fn_map: Any = None) -> Any:
    if set(map(type, samples)) == {int}:
        return torch.from_numpy(np.fromiter(samples, np.int64, len(samples)))
    return torch.tensor(samples)
