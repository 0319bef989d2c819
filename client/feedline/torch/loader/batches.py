"""A batch of any class as it lies in a block: a pickle, and the bytes of its arrays and tensors.

A pipeline's elements are taken apart into columns, which keeps only their values. A DataLoader's batch must
keep its classes, its strides and what its tensors share.
"""

import io
import pickle
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.storage import TypedStorage

from feedline_protocol import tensors
from feedline_protocol.collate import LARGE
from feedline_protocol.layout.writing import Buffer, Gathered

#: The offset and size of the pickle, and then of each buffer.
Spans: TypeAlias = tuple[tuple[int, int], ...]
_COPIED_BELOW = 1 / 16  # of its block
_SPARSEST_VIEW = 8  # A view with fewer elements than this part of the bytes that it spans is made compact.
_SMALL_SPAN = 1 << 24  # bytes


def write_batch(batch: Any, sink: Gathered) -> Spans:
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(batch)
    parts = [np.frombuffer(part, np.uint8) for part in (file.getbuffer(), *(each.raw() for each in buffers))]
    return tuple((sink.put(part), len(part)) for part in parts)


def read_batch(spans: Spans, block: Buffer) -> Any:
    pickled, *parts = (block[offset : offset + size] for offset, size in spans)
    # A trainer that keeps only the labels must not keep the images' block from being reused.
    small = len(block) * _COPIED_BELOW if len(block) > LARGE else 0
    return pickle.loads(pickled.data, buffers=[part.copy() if len(part) < small else part for part in parts])


class _Memory:
    """A part of a storage. Tensors that share one of these share their memory again when they are loaded."""

    def __init__(self, storage: Any, address: int, size: int) -> None:
        self._storage = storage
        self.__array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _storage_over, (pickle.PickleBuffer(np.asarray(self).data),)


class _Pickler(pickle.Pickler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._memories: dict[tuple[int, int], _Memory] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and not value.flags.writeable:  # PyTorch's queue gives a writable copy.
            return value.copy("K").__reduce_ex__(5)
        if kind is torch.Tensor and _is_simple(value):
            return self._reduce_tensor(value)
        # Any other tensor describes itself, down to its storages.
        storage = value._untyped_storage if kind is TypedStorage else value
        if type(storage) is torch.UntypedStorage and storage.device.type == "cpu" and storage.nbytes():
            memory = self._memory(storage, 0, storage.nbytes())
            return _typed, (memory, value.dtype if kind is TypedStorage else None)
        return NotImplemented

    def _reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        storage, item, offset = tensor.untyped_storage(), tensor.element_size(), tensor.storage_offset()
        shape, strides = tuple(tensor.shape), tensor.stride()
        span = item * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
        if span > max(_SMALL_SPAN, _SPARSEST_VIEW * tensor.nbytes):  # Such as a column of a whole table.
            return self._reduce_tensor(tensor.detach().contiguous().requires_grad_(tensor.requires_grad))
        if 2 * span >= storage.nbytes():
            memory = self._memory(storage, 0, storage.nbytes())
        else:
            memory, offset = self._memory(storage, offset * item, span), 0
        return _tensor, (memory, tensor.dtype, offset, shape, strides, tensor.requires_grad)

    def _memory(self, storage: Any, start: int, size: int) -> _Memory:
        key = storage.data_ptr() + start, size
        return self._memories.setdefault(key, _Memory(storage, *key))


def _is_simple(tensor: Any) -> bool:
    return tensors.is_tensor(tensor) and not (
        tensor.is_nested or tensor.is_conj() or tensor.is_neg() or vars(tensor) or not tensor.numel()
    )


def _storage_over(buffer: Buffer) -> Any:
    return torch.from_numpy(buffer).untyped_storage()


def _typed(storage: Any, dtype: Any) -> Any:
    return storage if dtype is None else TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _tensor(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any, requires_grad: bool) -> Any:
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor
