"""Blocks that are leased to the trainer, and pinned for a GPU. One goes back when the last array over it is gone.

A copy from pinned memory goes on after its call has returned, so only a reader that waits for its copies may use
such memory. CUDA knows it by its address. Each block is therefore pinned through a second mapping, which no
element points into. The daemon destroys no block until it has been told that the block is unpinned.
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
from feedline_protocol.messages import Delivery, FetchFile, File, Message, Pinned, Release
from feedline_protocol.shm.mapping import POPULATED, Mapping
from feedline_protocol.shm.writing import Buffer

IDLE_SECONDS = 8.0  # less than the daemon keeps a free block


class Lender(Protocol):
    """The owner of the blocks: a daemon, through its control socket, or a DataLoader."""

    @property
    def alive(self) -> bool: ...

    def ask_for_file(self, message: Message) -> tuple[File, int]: ...

    def notify(self, message: Message) -> None: ...


@dataclass
class _Pin:
    mapping: Mapping
    used_at: float


class Pins:
    def __init__(self, control: Lender, map_block: Callable[[int], Mapping]) -> None:
        self._control, self._map_block = control, map_block
        self._pins: dict[int, _Pin] = {}
        self._lock = threading.Lock()

    def mapping(self, block: int, size: int, pin: Callable[[Mapping], bool]) -> Mapping | None:
        """Return the pinned mapping of a block on loan, or None if `pin` fails. `pin` sets `before_unmap`."""
        with self._lock:
            known = self._pins.get(block)
            if known is None or known.mapping.size < size:
                self._unpin(block)  # it may have grown
                try:
                    mapping = self._map_block(block)
                except DaemonError:  # what has been delivered can still be copied, unpinned
                    return None
                if not pin(mapping):
                    return None
                known = self._pins[block] = _Pin(mapping, 0.0)
                self._control.notify(Pinned(block, True))
            known.used_at = time.monotonic()
            return known.mapping

    def unpin(self, block: int) -> None:
        with self._lock:
            self._unpin(block)

    def unpin_idle(self, on_lease: Callable[[], Collection[int]]) -> None:
        """A block on loan may have a copy running, so it stays pinned."""
        if not self._pins:
            return
        with self._lock:
            busy, now = on_lease(), time.monotonic()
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
            self._control.notify(Pinned(block, False))


_MOST_LEASES = 32
_MOST_MAPPINGS = 1024
_SWEEP_SECONDS = 0.1


class BlockMapping(Mapping):
    """The mapping that elements point into. It is never pinned."""

    def __init__(self, descriptor: int, size: int, block: int, pins: "weakref.ref[Pins]") -> None:
        super().__init__(descriptor, size, POPULATED)
        self._block, self._pins = block, pins

    def pinned(self, pin: Callable[[Mapping], bool]) -> Mapping | None:
        """Return the same bytes at a pinned address, which may be read for as long as the block is on loan."""
        pins = self._pins()
        return pins.mapping(self._block, self.size, pin) if pins else None


class _Lease:
    """The base of every array that is read from one block, so it outlives them all."""

    def __init__(self, mapping: BlockMapping) -> None:
        self._mapping = mapping
        self.__array_interface__ = mapping.__array_interface__


class _Terms(NamedTuple):
    block: int
    size: int
    forks: int


class Leases:
    def __init__(self, control: Lender) -> None:
        self._control = control
        self._mappings: OrderedDict[int, BlockMapping] = OrderedDict()
        self._pins = Pins(control, self._fetch)
        self._held: dict[weakref.ref[_Lease], _Terms] = {}
        # A loan's end runs no Python code, since a Ctrl-C that arrived during a finaliser would be lost.
        self._ended: deque[weakref.ref[_Lease]] = deque()
        _lenders[:] = [*(known for known in _lenders if known()), weakref.ref(self)]
        threading.Thread(target=self._sweep, name="feedline-loans", daemon=True).start()

    def open(self, delivery: Delivery) -> Buffer:
        """Return a delivery's bytes: in place, unless the trainer is already keeping many."""
        if delivery.block is None:
            return np.frombuffer(bytearray(delivery.inline), np.uint8)
        mapping = self._map(delivery.block, delivery.size)
        held = [terms.size for terms in list(self._held.values())]
        if len(held) >= _MOST_LEASES or sum(held) + mapping.size > delivery.allowance:
            copy = mapping.array()[: delivery.size].copy()
            self._control.notify(Release(delivery.block, retire=False))
            return copy
        lease = _Lease(mapping)
        self._held[weakref.ref(lease, self._ended.append)] = _Terms(delivery.block, mapping.size, _forks)
        return np.asarray(lease)

    def give_back_ended(self) -> None:
        with suppress(IndexError):
            while True:
                terms = self._held.pop(self._ended.popleft())
                retire = terms.forks != _forks  # a child that was forked meanwhile may still read it
                if retire:
                    self._mappings.pop(terms.block, None)
                    self._pins.unpin(terms.block)
                self._control.notify(Release(terms.block, retire))

    def _sweep(self) -> None:
        """Give blocks back while the trainer is not reading, too."""
        with suppress(ValueError):  # the socket was closed just now
            while self._control.alive:
                time.sleep(_SWEEP_SECONDS)
                self.give_back_ended()
                self._pins.unpin_idle(lambda: {terms.block for terms in list(self._held.values())})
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
        file, descriptor = self._control.ask_for_file(FetchFile(block))
        try:
            return BlockMapping(descriptor, file.size, block, weakref.ref(self._pins))
        finally:
            os.close(descriptor)


_lenders: list[weakref.ref[Leases]] = []
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def mapping_at(address: int) -> BlockMapping | None:
    """The mapping of the block on loan that holds an address. It goes by address since a tensor hides its base."""
    for leases in filter(None, (known() for known in _lenders.copy())):
        for lease in filter(None, (held() for held in list(leases._held))):
            if 0 <= address - lease._mapping.address < lease._mapping.size:
                return lease._mapping
    return None
