"""The CPU time and memory of whole process trees."""

from collections.abc import Sequence
from contextlib import suppress

import psutil


def _trees(roots: Sequence[int]) -> set[psutil.Process]:
    parents = [psutil.Process(pid) for pid in roots]
    return {process for parent in parents for process in (parent, *parent.children(recursive=True))}


def cpu_seconds(roots: Sequence[int]) -> float:
    """Return the user and system time so far, with that of children that have ended."""
    total = 0.0
    for process in _trees(roots):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def pss_bytes(roots: Sequence[int]) -> int:
    """Return the proportional set size, in which a page that the processes share counts once."""
    total = 0
    for process in _trees(roots):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total
