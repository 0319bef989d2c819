"""How a batch goes from a worker to the trainer: pickled into a block of shared memory, and announced on a socket.

Pipelines take their elements apart into columns, which keeps only the values. A DataLoader's batch must also keep
its classes, its strides and the memory that its tensors share, so it has a pickler of its own.
"""

import io
import os
import pickle
import socket
import threading
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from time import monotonic
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.storage import TypedStorage

from feedline.session.leases import Leases
from feedline_protocol import codec
from feedline_protocol.control import no_descriptors
from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import LARGE
from feedline_protocol.messages import Delivery, FetchFile, File, Message, Release
from feedline_protocol.shm.writing import Buffer, BufferLayout

_READ_AT_ONCE = 1 << 16
_MOST_DESCRIPTORS = 8
_IDLE_SECONDS = 10.0  # A block that has been free for this long is destroyed.
_NO_ALLOWANCE = 1 << 62  # A loader has no memory budget, so leases are not limited by size.
_COPIED_BELOW = 1 / 16  # A buffer that is a smaller part of its block is copied out.
#: A view is made compact if it spans more than _SMALL_SPAN bytes, and more than this multiple of its own size.
_SPARSEST_VIEW, _SMALL_SPAN = 8, 1 << 24

#: The offset and size of a batch's pickle, and then of each of its buffers.
Spans: TypeAlias = tuple[tuple[int, int], ...]


class Pipe:
    """One end of a worker's socket. The trainer's end never blocks, so the two ends cannot deadlock."""

    def __init__(self, link: socket.socket, blocking: bool) -> None:
        link.setblocking(blocking)
        self._link, self._received = link, bytearray()
        self._descriptors: deque[int] = deque()
        self.unsent: deque[tuple[memoryview, int | None]] = deque()
        _all_pipes.add(self)

    def fileno(self) -> int:
        return self._link.fileno()

    def send(self, message: Message, descriptor: int | None = None) -> bool:
        """Return False if the other end has gone. `descriptor` must stay open until it has been sent."""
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
        """Close the socket, and end the connection even if another process has inherited it."""
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        self._link.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


@dataclass(eq=False)
class Block:
    number: int
    descriptor: int
    freed_at: float = 0.0
    #: For each worker that has mapped this block, the list of destroyed blocks that the worker should unmap.
    writers: dict[int, list[int]] = field(default_factory=dict)


class Blocks:
    """A loader's blocks of shared memory. They outlive its workers, so that no epoch starts with fresh pages.

    This is the `BlockOwner` of its `Leases`, as the daemon is for a pipeline.
    """

    def __init__(self) -> None:
        self.alive, self._numbers, self._lock = True, count(), threading.RLock()
        self._by_number: dict[int, Block] = {}
        self._free: list[Block] = []  # The block that was freed last is at the end.
        self._leases: Leases | None = None  # Small batches travel in their messages, and need none.
        weakref.finalize(self, _close_blocks, self._by_number).atexit = False
        all_blocks.add(self)

    def add(self, descriptor: int) -> Block:
        """Take over a block that a worker has made."""
        block = Block(next(self._numbers), descriptor)
        self._by_number[block.number] = block
        return block

    def take(self, writer: int) -> Block | None:
        """Return a free block for a worker to write: if possible, one that it has mapped already."""
        self.collect()
        with self._lock:
            if not self._free:
                return None
            block = next((each for each in reversed(self._free) if writer in each.writers), self._free[-1])
            self._free.remove(block)
            return block

    def lease(self, block: Block, size: int) -> Buffer:
        """Return a block's bytes. The block is free again once the last array over them is gone."""
        self._leases = self._leases or Leases(weakref.proxy(self))  # Their thread must not keep this alive.
        return self._leases.open(Delivery((), b"", block.number, size, _NO_ALLOWANCE, []))

    def collect(self) -> None:
        if self._leases:
            self._leases.release_ended()

    def trim(self) -> bool:
        """Destroy the blocks that have long been free. Return whether any block is left."""
        with self._lock:
            while self._free and monotonic() - self._free[0].freed_at > _IDLE_SECONDS:
                os.ftruncate(self._free[0].descriptor, 0)
                self._remove(self._free.pop(0))
            return bool(self._by_number)

    def ask_for_file(self, message: FetchFile) -> tuple[File, int]:
        descriptor = os.dup(self._by_number[message.file].descriptor)
        return File(message.file, os.fstat(descriptor).st_size), descriptor

    def notify(self, message: Message) -> None:
        if not isinstance(message, Release):
            return
        with self._lock:
            for block in filter(None, map(self._by_number.get, message.blocks)):
                if message.retire:
                    self._remove(block)
                else:
                    block.freed_at = monotonic()
                    self._free.append(block)

    def leave_to_parent(self) -> None:
        """Let go of every block, in a forked child."""
        self.alive, self._free, self._lock = False, [], threading.RLock()
        _close_blocks(self._by_number)
        if self._leases:
            self._leases.forget_mappings()

    def _remove(self, block: Block) -> None:
        os.close(self._by_number.pop(block.number).descriptor)
        for to_unmap in block.writers.values():
            to_unmap.append(block.number)


def _close_blocks(by_number: dict[int, Block]) -> None:
    while by_number:
        os.close(by_number.popitem()[1].descriptor)


_all_pipes: weakref.WeakSet[Pipe] = weakref.WeakSet()
all_blocks: weakref.WeakSet[Blocks] = weakref.WeakSet()


def _in_child() -> None:
    for pipe in list(_all_pipes):
        pipe.close()
    for blocks in list(all_blocks):
        blocks.leave_to_parent()


os.register_at_fork(after_in_child=_in_child)


def pickle_indices(indices: Any) -> bytes:
    """Pickle a batch's indices. For each index that is a view, `pickle.dumps` would write the whole tensor."""
    if type(indices) is list and indices and isinstance(indices[0], (int, np.integer)):  # This is faster.
        return pickle.dumps(indices)
    _Pickler(file := io.BytesIO(), 5).dump(indices)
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
