"""How a worker's process ends, and how much its memory has grown until then."""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
from collections.abc import Callable, Hashable
from resource import RUSAGE_SELF, getrusage
from time import monotonic
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Even in the middle of a task."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def show_stack_at_exit(report: Callable[[int], None] | None = None) -> None:
    """os._exit raises no signal, so faulthandler would not say who called it. `report` gets the status."""
    leave, worker = os._exit, os.getpid()

    def _exit(status: int) -> NoReturn:
        if os.getpid() == worker:  # a forked child ends this way by rights
            faulthandler.dump_traceback(2, all_threads=False)
            if report:
                report(status & 0xFF)
        leave(status)

    os._exit = _exit


_LOOK_SECONDS = 0.05
_TIDY_STEP = 64 << 20  # bytes of growth, after which garbage is cleared before it is believed


class Growth:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._allowed = self._last = self._private_bytes()
        self._tidied = self._allowed
        self._looked, self._faults = 0.0, 0
        self._largest_step = 0  # one jump is something being loaded, however late
        self._known: set[Hashable] = set()

    def after_task(self, kind: Hashable) -> int:
        """The first task of a `kind` may import libraries and load models, and is not held to account."""
        first = kind not in self._known
        if first or (monotonic() - self._looked > _LOOK_SECONDS and self._has_faulted()):
            now = self._private_bytes()
            if first:
                self._known.add(kind)
                self._allowed += max(0, now - self._last)
            elif now > self._tidied + _TIDY_STEP:
                gc.collect()
                getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
                self._tidied = now = self._private_bytes()
            if not first:
                self._largest_step = max(self._largest_step, now - self._last)
            self._last, self._looked = now, monotonic()
        return max(0, self._last - self._allowed - self._largest_step)

    def _has_faulted(self) -> bool:
        """A process grows only by page faults, and counting those costs far less than reading its size."""
        before, self._faults = self._faults, getrusage(RUSAGE_SELF).ru_minflt
        return self._faults != before

    def _private_bytes(self) -> int:
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
