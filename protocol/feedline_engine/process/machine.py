"""Reads the limits of this process's job, and finds the folder for Feedline's own files."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# Slurm puts each step of a job, and each task of a step, in a cgroup of its own below the job's.
_SLURM_TASK = re.compile(r"(/step_[^/\n]+)/.*")


def job_cgroups() -> str:
    """Return this process's cgroups, alike for all tasks that Slurm starts together. A step's end kills them all."""
    return _SLURM_TASK.sub(r"\1", _membership())


def _membership() -> str:
    try:
        return _MEMBERSHIP.read_text()
    except OSError:
        return ""


def use_all_cores() -> None:
    """Undo a launcher's binding of this process. The kernel still keeps it within its cgroup's cores."""
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):
            os.sched_setaffinity(0, range(os.cpu_count() or 1))


def cpu_quota() -> int | None:
    """Return how many cores' worth of time this process may use, or None if there is no limit."""
    found = [*_limits("cpu.max"), *_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    quotas = [math.ceil(int(quota) / int(period)) for quota, period in found]
    allocated = os.environ.get("SLURM_CPUS_ON_NODE", "")  # Not every cluster enforces this with a cgroup.
    if allocated.isdecimal():
        quotas.append(int(allocated))
    return min(quotas, default=None)


def memory_limit() -> int | None:
    found = (int(words[0]) for name in ("memory.max", "memory.limit_in_bytes") for words in _limits(name))
    return min(found, default=None)


def _limits(*names: str) -> Iterator[list[str]]:
    """Yield the words of the files `names` wherever they set a limit, in this process's cgroups and those above."""
    for line in _membership().splitlines():
        _, controller, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents):
            with suppress(OSError):
                folder = Path(f"{_CGROUPS / controller}{group}")
                words = [word for name in names for word in (folder / name).read_text().split()]
                if words and words[0] not in ("max", "-1"):
                    yield words


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "feedline")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder


def index_folder() -> Path:
    return cache_folder() / "offsets"


def free_cache_bytes() -> int:
    """Return the free space of the disk that holds `cache_folder`, or 0 if that folder cannot be made."""
    try:
        return shutil.disk_usage(cache_folder()).free
    except OSError:
        return 0
