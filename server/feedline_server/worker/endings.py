"""How a worker's process ends."""

import ctypes
import faulthandler
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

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
