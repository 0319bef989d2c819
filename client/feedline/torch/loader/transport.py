"""How a batch of any class goes from a worker to the trainer: in a block, announced over a socket.

A pipeline's elements are taken apart into columns, which keeps only their values. A DataLoader's batch must
keep its classes, its strides and what its tensors share.
"""

import io
import os
import pickle
import socket
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.storage import TypedStorage

from feedline_protocol import codec
from feedline_protocol.control import no_descriptors
from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import LARGE
from feedline_protocol.messages import Message
from feedline_protocol.shm.writing import Buffer, Gathered

_READ_AT_ONCE = 1 << 16
_MOST_DESCRIPTORS = 8


class Pipe:
    """The trainer's end never blocks, so that neither side can wait for the other to read."""

    def __init__(self, link: socket.socket, blocking: bool) -> None:
        link.setblocking(blocking)
        self._link, self._received = link, bytearray()
        self._descriptors: deque[int] = deque()
        self.unsent: deque[tuple[memoryview, int | None]] = deque()
        _open.add(self)

    def fileno(self) -> int:
        return self._link.fileno()

    def send(self, message: Message, descriptor: int | None = None) -> bool:
        """`descriptor` must stay open until it has been sent. Return False if the other end has gone."""
        self.unsent.append((memoryview(codec.frame(message, descriptor is not None)), descriptor))
        return self.flush()

    def flush(self) -> bool:
        try:
            while self.unsent:
                data, descriptor = self.unsent[0]
                if descriptor is None:
                    sent = self._link.send(data, socket.MSG_NOSIGNAL)
                else:
                    sent = socket.send_fds(self._link, [data], [descriptor], socket.MSG_NOSIGNAL)
                if sent < len(data):
                    self.unsent[0] = data[sent:], None
                else:
                    self.unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()
            return False
        return True

    def receive(self) -> list[tuple[Message, int | None]]:
        """Read once, and return the whole messages so far. Raise EOFError if the other end has gone."""
        try:
            data, descriptors, flags, _ = socket.recv_fds(self._link, _READ_AT_ONCE, _MOST_DESCRIPTORS)
        except ConnectionError:
            raise EOFError from None
        if flags & socket.MSG_CTRUNC:
            raise no_descriptors()
        if not data:
            raise EOFError
        self._received += data
        self._descriptors += descriptors
        messages = []
        while framed := codec.take_frame(self._received):
            messages.append((framed[0], self._descriptors.popleft() if framed[1] else None))
        return messages

    def hang_up(self) -> None:
        """Unlike `close`, this ends the connection even if another process has inherited it."""
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        self._link.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


_open: weakref.WeakSet[Pipe] = weakref.WeakSet()


def _in_child() -> None:
    for pipe in list(_open):
        pipe.close()


os.register_at_fork(after_in_child=_in_child)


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
