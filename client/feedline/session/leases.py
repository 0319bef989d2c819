"""Leases on blocks of shared memory, and pinning those blocks for a GPU. A lease ends with the last array over it.

A copy from pinned memory goes on after its call has returned, so only code that waits for its copies may use
such memory. CUDA recognises pinned memory by its address. Each block is therefore pinned through a second mapping,
which no element points into. The daemon destroys no block until it has been told that the block is unpinned.
"""

import os
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from feedline_protocol.errors import DaemonError
from feedline_protocol.locks import Lock
from feedline_protocol.messages import Delivery, FetchFile, File, Message, Pinned, Release
from feedline_protocol.shm.mapping import POPULATED, Mapping
from feedline_protocol.shm.writing import Buffer

IDLE_SECONDS = 8.0  # An unused block is unpinned after this time, before the daemon would destroy it.
_MOST_LEASES = 32
_MOST_MAPPINGS = 1024
_SWEEP_SECONDS = 0.1


class BlockOwner(Protocol):
    """Grants leases: either a daemon, through its control socket, or a DataLoader."""

    @property
    def alive(self) -> bool: ...

    def ask_for_file(self, message: FetchFile) -> tuple[File, int]: ...

    def notify(self, message: Message) -> None: ...


@dataclass
class _Pin:
    mapping: Mapping
    used_at: float


class Pins:
    """The pinned second mappings of blocks."""

    def __init__(self, owner: BlockOwner, map_block: Callable[[int], Mapping]) -> None:
        self._owner, self._map_block = owner, map_block
        self._pins: dict[int, _Pin] = {}
        self._lock = Lock()

    def mapping(self, block: int, size: int, pin: Callable[[Mapping], bool]) -> Mapping | None:
        """Return the pinned mapping of a leased block, or None if `pin` fails. `pin` must set `before_unmap`."""
        with self._lock:
            known = self._pins.get(block)
            if known is None or known.mapping.size < size:
                self._unpin(block)  # The block may have grown since it was pinned.
                try:
                    mapping = self._map_block(block)
                except DaemonError:  # A delivered batch can still be copied, unpinned.
                    return None
                if not pin(mapping):
                    return None
                known = self._pins[block] = _Pin(mapping, 0.0)
                self._owner.notify(Pinned(block, True))
            known.used_at = time.monotonic()
            return known.mapping

    def unpin(self, block: int) -> None:
        with self._lock:
            self._unpin(block)

    def unpin_idle(self, leased_blocks: Callable[[], Collection[int]]) -> None:
        """Unpin the blocks that have long been unused. A leased block may have a copy running, so it stays."""
        if not self._pins:
            return
        with self._lock:
            self._unpin_idle(leased_blocks())

    def _unpin_idle(self, busy: Collection[int]) -> None:
        now = time.monotonic()
        for block, pin in list(self._pins.items()):
            if block not in busy and now - pin.used_at > IDLE_SECONDS:
                self._unpin(block)

    def forget(self) -> None:
        """Leave each mapping to unpin itself when its last copy has ended. A forked child calls this too."""
        self._pins = {}

    def _unpin(self, block: int) -> None:
        if pin := self._pins.pop(block, None):
            undo, pin.mapping.before_unmap = pin.mapping.before_unmap, None
            if undo:
                undo()
            self._owner.notify(Pinned(block, False))


class BlockMapping(Mapping):
    """The mapping that elements point into. It is never pinned."""

    def __init__(self, descriptor: int, size: int, block: int, pins: "weakref.ref[Pins]") -> None:
        super().__init__(descriptor, size, POPULATED)
        self._block, self._pins = block, pins

    def pinned(self, pin: Callable[[Mapping], bool]) -> Mapping | None:
        """Return the same bytes at a pinned address, which may be read for as long as the block is leased."""
        pins = self._pins()
        return pins.mapping(self._block, self.size, pin) if pins else None


class _Lease:
    """The base of every array that is read from one block, so it outlives them all."""

    def __init__(self, mapping: BlockMapping) -> None:
        self._mapping = mapping
        self.__array_interface__ = mapping.__array_interface__


class _Leased(NamedTuple):
    block: int
    size: int
    forks: int  # How often this process had forked when the lease began.


class Leases:
    """Maps delivered blocks, and releases each to its owner once the trainer has no array over it."""

    def __init__(self, owner: BlockOwner) -> None:
        self._owner = owner
        self._mappings: OrderedDict[int, BlockMapping] = OrderedDict()
        self._pins = Pins(owner, self._fetch)
        self._held: dict[weakref.ref[_Lease], _Leased] = {}
        # The end of a lease runs no Python code, since a Ctrl-C that arrived during a finaliser would be lost.
        self._ended: deque[weakref.ref[_Lease]] = deque()
        _all_leases[:] = [*(known for known in _all_leases if known()), weakref.ref(self)]
        threading.Thread(target=self._sweep, name="feedline-leases", daemon=True).start()

    def open(self, delivery: Delivery) -> Buffer:
        """Return a delivery's bytes: in place, unless the trainer is already keeping many."""
        if delivery.block is None:
            return np.frombuffer(bytearray(delivery.inline), np.uint8)
        mapping = self._map(delivery.block, delivery.size)
        held = [leased.size for leased in list(self._held.values())]
        if len(held) >= _MOST_LEASES or sum(held) + mapping.size > delivery.allowance:
            copy = mapping.array()[: delivery.size].copy()
            self._owner.notify(Release((delivery.block,)))
            return copy
        lease = _Lease(mapping)
        self._held[weakref.ref(lease, self._ended.append)] = _Leased(delivery.block, mapping.size, _forks)
        return np.asarray(lease)

    def release_ended(self) -> None:
        if not self._ended:
            return
        blocks = []
        try:
            while True:
                leased = self._held.pop(self._ended.popleft())
                if leased.forks == _forks:
                    blocks.append(leased.block)
                else:  # A child that was forked meanwhile may still read the block.
                    self._mappings.pop(leased.block, None)
                    self._pins.unpin(leased.block)
                    self._owner.notify(Release((leased.block,), retire=True))
        except IndexError:
            pass
        finally:
            if blocks:
                self._owner.notify(Release(tuple(blocks)))

    def _sweep(self) -> None:
        """Release blocks in a thread too, since the trainer may have stopped reading."""
        with suppress(ValueError, ReferenceError):  # The socket was just closed, or the loader has gone.
            while self._owner.alive:
                time.sleep(_SWEEP_SECONDS)
                self.release_ended()
                self._pins.unpin_idle(lambda: {leased.block for leased in list(self._held.values())})
        self._pins.forget()

    def forget_mappings(self) -> None:
        self._mappings.clear()
        self._pins.forget()

    def _map(self, block: int, size: int) -> BlockMapping:
        mapping = self._mappings.pop(block, None)
        if mapping is None or mapping.size < size:
            mapping = self._fetch(block)
        self._mappings[block] = mapping
        if len(self._mappings) > _MOST_MAPPINGS:
            self._mappings.popitem(last=False)
        return mapping

    def _fetch(self, block: int) -> BlockMapping:
        file, descriptor = self._owner.ask_for_file(FetchFile(block))
        try:
            return BlockMapping(descriptor, file.size, block, weakref.ref(self._pins))
        finally:
            os.close(descriptor)


_all_leases: list[weakref.ref[Leases]] = []
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def mapping_at(address: int) -> BlockMapping | None:
    """Find the leased block that holds an address. A tensor hides its base, so only its address can tell."""
    for leases in filter(None, (known() for known in _all_leases.copy())):
        for lease in filter(None, (held() for held in list(leases._held))):
            if 0 <= address - lease._mapping.address < lease._mapping.size:
                return lease._mapping
    return None
