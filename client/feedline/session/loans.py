"""Blocks on loan from the daemon. One goes back when the last array over it is gone, and not before."""

import os
from collections import OrderedDict

import numpy as np

from feedline_protocol.control import Control
from feedline_protocol.layout import Buffer
from feedline_protocol.mapping import POPULATED, Mapping
from feedline_protocol.messages import Delivery, FetchFile, Release

_MOST_LOANS = 32
_MOST_MAPPINGS = 1024


class _Loan:
    """The base of every array that is read from one block, so it outlives them all."""

    def __init__(self, loans: "Loans", block: int, mapping: Mapping) -> None:
        self._loans, self._block, self._mapping = loans, block, mapping
        self._forks = loans.forks
        self.__array_interface__ = mapping.__array_interface__

    def __del__(self) -> None:
        # A child that was forked meanwhile may still be reading the block.
        self._loans.give_back(self._block, retire=self._forks != self._loans.forks)


class Loans:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._mappings: OrderedDict[int, Mapping] = OrderedDict()
        self._held: dict[int, int] = {}  # the bytes of each block on loan
        self.forks = 0

    def open(self, delivery: Delivery) -> Buffer:
        """Return a delivery's bytes: in place, unless the trainer is already keeping many."""
        if delivery.block is None:
            return np.frombuffer(bytearray(delivery.inline), np.uint8)
        mapping = self._map(delivery.block, delivery.size)
        held = list(self._held.values())
        self._held[delivery.block] = mapping.size
        buffer = np.asarray(_Loan(self, delivery.block, mapping))
        if len(held) >= _MOST_LOANS or sum(held) + mapping.size > delivery.allowance:
            return buffer[: delivery.size].copy()
        return buffer

    def give_back(self, block: int, retire: bool) -> None:
        self._held.pop(block, None)
        if retire:
            self._mappings.pop(block, None)
        self._control.notify(Release(block, retire))

    def forget_mappings(self) -> None:
        self._mappings.clear()

    def _map(self, block: int, size: int) -> Mapping:
        mapping = self._mappings.pop(block, None)
        if mapping is None or mapping.size < size:
            file, descriptor = self._control.ask_for_file(FetchFile(block))
            try:
                mapping = Mapping(descriptor, file.size, POPULATED)
            finally:
                os.close(descriptor)
        self._mappings[block] = mapping
        if len(self._mappings) > _MOST_MAPPINGS:
            self._mappings.popitem(last=False)
        return mapping
