"""Pickling a batch into a block of shared memory, and loading it from there without a copy.

Pipelines take their elements apart into columns, which keeps only the values. A DataLoader's batch must also keep
its classes, its strides and the memory that its tensors share, so it has a pickler of its own.
"""

import io
import pickle
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.storage import TypedStorage

from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import LARGE
from feedline_protocol.shm.writing import Buffer, BufferLayout

_COPIED_BELOW = 1 / 16  # A buffer that is a smaller part of its block is copied out.
#: A view is made compact if it spans more than _SMALL_SPAN bytes, and more than this multiple of its own size.
_SPARSEST_VIEW, _SMALL_SPAN = 8, 1 << 24

#: The offset and size of a batch's pickle, and then of each of its buffers.
Spans: TypeAlias = tuple[tuple[int, int], ...]


def pickle_indices(indices: Any) -> bytes:
    """Pickle a batch's indices. For each index that is a view, `pickle.dumps` would write the whole tensor."""
    if type(indices) is list and indices and isinstance(indices[0], (int, np.integer)):
        return pickle.dumps(indices)  # Plain numbers need no custom pickler, which is slower.
    file = io.BytesIO()
    _Pickler(file, 5).dump(indices)
    return file.getvalue()


def write_batch(batch: Any, sink: BufferLayout) -> Spans:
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
    """A part of a storage. Tensors that are pickled with the same part share memory again when they are loaded."""

    def __init__(self, storage: Any, address: int, size: int) -> None:
        self._storage = storage
        data = address, False  # The flag says that the memory is writable.
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 3}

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
        # Any other tensor is reduced by torch, and its storages then come here.
        storage = value._untyped_storage if kind is TypedStorage else value
        if type(storage) is torch.UntypedStorage and storage.device.type == "cpu" and storage.nbytes():
            memory = self._memory(storage, 0, storage.nbytes())
            return _typed, (memory, value.dtype if kind is TypedStorage else None)
        return NotImplemented

    def _reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        storage, item, offset = tensor.untyped_storage(), tensor.element_size(), tensor.storage_offset()
        shape, strides = tuple(tensor.shape), tensor.stride()
        if not tensor.numel():  # An empty slice must not take the storage of its base along.
            return _tensor, (None, tensor.dtype, 0, shape, strides, tensor.requires_grad)
        span = item * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
        if span > max(_SMALL_SPAN, _SPARSEST_VIEW * tensor.nbytes):  # It may be one column of a large table.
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
        tensor.is_nested or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    )


def _storage_over(buffer: Buffer | bytearray) -> Any:
    return torch.from_numpy(np.asarray(buffer)).untyped_storage()


def _typed(storage: Any, dtype: Any) -> Any:
    return storage if dtype is None else TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _tensor(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any, requires_grad: bool) -> Any:
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    tensor.set_(tensor.untyped_storage() if storage is None else storage, offset, shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor
