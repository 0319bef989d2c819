"""Blocks that are pinned for copies to a GPU.

A copy from pinned memory goes on after its call has returned, so only a reader that waits for its copies may use
such memory. CUDA knows it by its address. Each block is therefore pinned through a second mapping, which no
element points into. The daemon destroys no block until it has been told that the block is unpinned.
"""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from feedline_protocol.errors import DaemonError
from feedline_protocol.layout.mapping import Mapping
from feedline_protocol.transport.messages import File, Message, Pinned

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

    def unpin_idle(self, on_loan: Callable[[], Collection[int]]) -> None:
        """A block on loan may have a copy running, so it stays pinned."""
        if not self._pins:
            return
        with self._lock:
            busy, now = on_loan(), time.monotonic()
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
