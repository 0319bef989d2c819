"""How a daemon is set up, with defaults that respect the cgroup's limits."""

import os
from dataclasses import dataclass

from feedline_engine.process.machine import cpu_quota, memory_limit

_MEMORY_SHARE = 4  # the default budget is the memory divided by this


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
        return self.workers or min(cores, cpu_quota() or cores)

    def memory_budget(self) -> int:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return self.memory or min(physical, memory_limit() or physical) // _MEMORY_SHARE
