"""PyTorch's default collation, with the same results. A worker collates straight into a block of shared memory."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset
from torch.utils.data._utils import collate as torch_collate

from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import Allocate

_COLLATE_FNS = torch_collate.default_collate_fn_map
_allocate: Allocate = np.empty


def replace_default_collation() -> None:
    """Stop `default_collate` from stacking into /dev/shm in this worker, also when a `collate_fn` calls it."""
    replacements = {
        torch.Tensor: (torch_collate.collate_tensor_fn, _stack_tensors),
        np.ndarray: (torch_collate.collate_numpy_array_fn, _stack_arrays),
        int: (torch_collate.collate_int_fn, _ints),
    }
    for kind, (theirs, ours) in replacements.items():
        if _COLLATE_FNS.get(kind) is theirs:  # A function that the user has registered stays.
            _COLLATE_FNS[kind] = ours


def collate(samples: Any, allocate: Allocate | None) -> Any:
    """Run `default_collate`. A worker gives `allocate`, which returns memory that the trainer can read."""
    global _allocate
    if allocate is None:
        is_default = _COLLATE_FNS.get(int) is torch_collate.collate_int_fn
        functions = _COLLATE_FNS | {int: _ints} if is_default else _COLLATE_FNS
        return torch_collate.collate(samples, collate_fn_map=functions)
    _allocate = allocate
    try:
        return torch_collate.collate(samples, collate_fn_map=_COLLATE_FNS)
    finally:
        _allocate = np.empty  # A user's `collate_fn` may keep its results, so they must not lie in a block.


def gather_rows(dataset: Any, indices: Any, allocate: Allocate | None) -> list[Any] | None:
    """Collate a plain TensorDataset with one gather for each tensor. Return None for any other dataset."""
    if type(dataset) is not TensorDataset or type(indices) is not list or set(map(type, indices)) != {int}:
        return None
    is_plain = all(_is_plain(tensor) and tensor.is_contiguous() for tensor in dataset.tensors)
    if not is_plain or not 0 <= min(indices) <= max(indices) < len(dataset):
        return None
    rows = torch.from_numpy(np.array(indices, np.int64))
    return [
        torch.index_select(tensor, 0, rows, out=allocate and _empty(allocate, len(rows), tensor[0]))
        for tensor in dataset.tensors
    ]


def _is_plain(tensor: Any) -> bool:
    return tensors.is_tensor(tensor) and not tensor.requires_grad and not tensor.is_nested


def _empty(allocate: Allocate, count: int, like: Any) -> Any:
    if not like.numel():
        return like.new_empty((count, *like.shape))
    data = allocate((count * like.numel() * like.element_size(),), np.dtype(np.uint8))
    return torch.from_numpy(data).view(like.dtype).view(count, *like.shape)


def _stack_tensors(samples: Any, *, collate_fn_map: Any = None) -> Any:
    first = samples[0]
    if first.is_nested or first.layout is not torch.strided:
        return torch_collate.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)  # This raises.
    if first.is_quantized:
        return torch.stack(samples)
    count = len(samples)
    out = _empty(_allocate, count, first) if _is_plain(first) else first.new_empty((count, *first.shape))
    return torch.stack(samples, 0, out=out)


def _stack_arrays(samples: Any, *, collate_fn_map: Any = None) -> Any:
    first = samples[0]
    forms = {(type(each), getattr(each, "shape", None), getattr(each, "dtype", None)) for each in samples}
    if len(forms) > 1 or first.dtype.kind not in "biufc" or not first.dtype.isnative:
        return torch_collate.collate_numpy_array_fn(samples, collate_fn_map=collate_fn_map)
    batch = _allocate((len(samples), *first.shape), first.dtype)
    for row, array in enumerate(samples):
        batch[row] = array
    return torch.from_numpy(batch)


def _ints(samples: Any, *, collate_fn_map: Any = None) -> Any:
    """Collate integers through numpy, which is faster. The clone makes the tensor resizable, as PyTorch's is."""
    if set(map(type, samples)) != {int} or torch.get_default_device().type != "cpu":
        return torch.tensor(samples)
    try:
        return torch.from_numpy(np.fromiter(samples, np.int64, len(samples))).clone()
    except OverflowError:
        return torch.tensor(samples)
