"""What a loader's trainer and workers share: a socket for messages, and blocks of shared memory for batches."""

import os
import socket
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from time import monotonic

from feedline.session.leases import Leases
from feedline_protocol import codec
from feedline_protocol.control import no_descriptors
from feedline_protocol.locks import Lock
from feedline_protocol.messages import Delivery, FetchFile, File, Message, Release
from feedline_protocol.shm.writing import Buffer

_READ_AT_ONCE = 1 << 16
_MOST_DESCRIPTORS = 8
_IDLE_SECONDS = 10.0  # A block that has been free for this long is destroyed.
_NO_ALLOWANCE = 1 << 62  # A loader has no memory budget, so leases are not limited by size.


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
        self.alive, self._numbers, self._lock = True, count(), Lock(reentrant=True)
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
        # The proxy stops the leases' thread from keeping this object alive.
        self._leases = self._leases or Leases(weakref.proxy(self))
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
        self.alive, self._free, self._lock = False, [], Lock(reentrant=True)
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
