"""Blocks on loan to the trainer. One goes back when the last array over it is gone, and not before."""

import os
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from feedline.session.pins import Lender, Pins
from feedline_protocol.layout.mapping import POPULATED, Mapping
from feedline_protocol.layout.writing import Buffer
from feedline_protocol.transport.messages import Delivery, FetchFile, Release

_MOST_LOANS = 32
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


class _Loan:
    """The base of every array that is read from one block, so it outlives them all."""

    def __init__(self, mapping: BlockMapping) -> None:
        self._mapping = mapping
        self.__array_interface__ = mapping.__array_interface__


class _Terms(NamedTuple):
    block: int
    size: int
    forks: int


class Loans:
    def __init__(self, control: Lender) -> None:
        self._control = control
        self._mappings: OrderedDict[int, BlockMapping] = OrderedDict()
        self._pins = Pins(control, self._fetch)
        self._held: dict[weakref.ref[_Loan], _Terms] = {}
        # A loan's end runs no Python code, since a Ctrl-C that arrived during a finaliser would be lost.
        self._ended: deque[weakref.ref[_Loan]] = deque()
        _lenders[:] = [*(known for known in _lenders if known()), weakref.ref(self)]
        threading.Thread(target=self._sweep, name="feedline-loans", daemon=True).start()

    def open(self, delivery: Delivery) -> Buffer:
        """Return a delivery's bytes: in place, unless the trainer is already keeping many."""
        if delivery.block is None:
            return np.frombuffer(bytearray(delivery.inline), np.uint8)
        mapping = self._map(delivery.block, delivery.size)
        held = [terms.size for terms in list(self._held.values())]
        if len(held) >= _MOST_LOANS or sum(held) + mapping.size > delivery.allowance:
            copy = mapping.array()[: delivery.size].copy()
            self._control.notify(Release(delivery.block, retire=False))
            return copy
        loan = _Loan(mapping)
        self._held[weakref.ref(loan, self._ended.append)] = _Terms(delivery.block, mapping.size, _forks)
        return np.asarray(loan)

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


_lenders: list[weakref.ref[Loans]] = []
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def mapping_at(address: int) -> BlockMapping | None:
    """The mapping of the block on loan that holds an address. It goes by address since a tensor hides its base."""
    for loans in filter(None, (known() for known in _lenders.copy())):
        for loan in filter(None, (held() for held in list(loans._held))):
            if 0 <= address - loan._mapping.address < loan._mapping.size:
                return loan._mapping
    return None
