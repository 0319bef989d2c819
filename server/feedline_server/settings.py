"""How a daemon is set up, with defaults that respect the cgroup's limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_SHARE = 4  # the default budget is this part of the memory


@dataclass(frozen=True)
class Settings:
    address: str
    workers: int | None = None
    memory: int | None = None  # bytes
    linger: float | None = None  # seconds to live on without a client; None is for ever
    metrics_port: int | None = None
    ray: str | None = None  # the address of a Ray that runs the tasks, unless a pipeline says otherwise

    def worker_count(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        limits = [*_limits("cpu.max"), *_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        quotas = [math.ceil(int(quota) / int(period)) for quota, period in limits]
        return self.workers or min([cores, *quotas])

    def memory_budget(self) -> int:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limits = [
            int(words[0]) for name in ("memory.max", "memory.limit_in_bytes") for words in _limits(name)
        ]
        return self.memory or min([physical, *limits]) // _MEMORY_SHARE


def _limits(*names: str) -> Iterator[list[str]]:
    """Yield the words of the files `names` wherever they set a limit, in this process's cgroups and those above."""
    lines: list[str] = []
    with suppress(OSError):
        lines = _MEMBERSHIP.read_text().splitlines()
    for line in lines:
        _, controller, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents):
            with suppress(OSError):
                folder = Path(f"{_CGROUPS / controller}{group}")
                words = [word for name in names for word in (folder / name).read_text().split()]
                if words and words[0] not in ("max", "-1"):
                    yield words
