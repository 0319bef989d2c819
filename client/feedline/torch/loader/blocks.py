"""A loader's blocks of shared memory. They outlive its workers, so that no epoch starts with fresh pages."""

import os
import threading
import weakref
from dataclasses import dataclass, field
from itertools import count
from time import monotonic

from feedline.session.leases import Leases
from feedline_protocol.messages import Delivery, FetchFile, File, Message, Release
from feedline_protocol.shm.writing import Buffer

_IDLE_SECONDS = 10.0
_ANY_SIZE = 1 << 62  # A trainer that keeps batches needs their memory either way.


@dataclass(eq=False)
class Block:
    number: int
    descriptor: int
    freed_at: float = 0.0
    #: For each worker that has mapped it, the list of blocks which that worker should forget.
    writers: dict[int, list[int]] = field(default_factory=dict)


class _Files:
    """Stands where the daemon does for a pipeline: `Loans` asks this for blocks, and gives them back."""

    def __init__(self) -> None:
        self.alive = True
        self.by_number: dict[int, Block] = {}
        self.free: list[Block] = []  # The one that was freed last is at the end.
        self.lock = threading.RLock()

    def ask_for_file(self, message: Message) -> tuple[File, int]:
        assert isinstance(message, FetchFile)
        descriptor = os.dup(self.by_number[message.file].descriptor)
        return File(message.file, os.fstat(descriptor).st_size), descriptor

    def notify(self, message: Message) -> None:
        with self.lock:
            if isinstance(message, Release) and (block := self.by_number.get(message.block)):
                if message.retire:
                    self.remove(block)
                else:
                    block.freed_at = monotonic()
                    self.free.append(block)

    def remove(self, block: Block) -> None:
        os.close(self.by_number.pop(block.number).descriptor)
        for forgotten in block.writers.values():
            forgotten.append(block.number)

    def close(self) -> None:
        with self.lock:
            self.alive, self.free = False, []
            for block in list(self.by_number.values()):
                self.remove(block)


class Blocks:
    def __init__(self) -> None:
        self._files, self._numbers = _Files(), count()
        self._leases: Leases | None = None  # Small batches never need one.
        weakref.finalize(self, self._files.close).atexit = False
        every.add(self)

    def __bool__(self) -> bool:
        return self._files.alive

    def add(self, descriptor: int) -> Block:
        """Take over a block that a worker has made."""
        block = Block(next(self._numbers), descriptor)
        self._files.by_number[block.number] = block
        return block

    def take(self, writer: int) -> Block | None:
        """Return a free block for a worker to write: if possible, one that it has mapped already."""
        self.collect()
        with self._files.lock:
            free = self._files.free
            block = next(
                (each for each in reversed(free) if writer in each.writers), free[-1] if free else None
            )
            if block:
                free.remove(block)
            return block

    def free(self, block: Block) -> None:
        self._files.notify(Release(block.number, retire=False))

    def lease(self, block: Block, size: int) -> Buffer:
        """Return a block's bytes. It is free again once the last array over them is gone."""
        self._leases = self._leases or Leases(self._files)
        return self._leases.open(Delivery((), b"", block.number, size, _ANY_SIZE, []))

    def collect(self) -> None:
        if self._leases:
            self._leases.give_back_ended()

    def trim(self) -> bool:
        """Give back the pages of blocks that have long been free. Return whether any block is left."""
        files = self._files
        with files.lock:
            while files.free and monotonic() - files.free[0].freed_at > _IDLE_SECONDS:
                os.ftruncate(files.free[0].descriptor, 0)
                files.remove(files.free.pop(0))
            return bool(files.by_number)

    def _leave_to_parent(self) -> None:
        self._files.lock = threading.RLock()
        self._files.close()
        if self._leases:
            self._leases.forget_mappings()


every: weakref.WeakSet[Blocks] = weakref.WeakSet()


def _in_child() -> None:
    for blocks in every:
        blocks._leave_to_parent()


os.register_at_fork(after_in_child=_in_child)
