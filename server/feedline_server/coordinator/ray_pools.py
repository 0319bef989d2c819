"""The bridges of Ray pools: how large a pool may be, and what follows when its bridge is lost."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from feedline_engine.process.crashes import CUT_OFF, describe_exit
from feedline_protocol import messages as m
from feedline_server import commands as c
from feedline_server.coordinator.pools import Pool, Pools, Worker
from feedline_server.coordinator.scheduler import Scheduler

log = logging.getLogger("feedline")

_LAST_WORDS = 1 << 12
_START_SECONDS = 50.0  # less than a trainer waits for a reply


class NotSized(Exception):
    """A job cannot be planned until its pool's bridge has counted the cluster's CPUs."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool


@dataclass
class RayDrivers:
    pools: Pools
    scheduler: Scheduler
    emit: Callable[[c.Command], None]
    handle_request: Callable[[c.FromClient], None]
    lose_worker: Callable[[Worker, int], None]
    _held: dict[Pool, list[c.FromClient]] = field(default_factory=dict)

    def hold(self, pool: Pool, request: c.FromClient) -> None:
        self._held.setdefault(pool, []).append(request)

    def handle_event(self, driver: Worker, event: c.Event) -> None:
        match event:
            case c.FromWorker(message=m.Capacity(cpus)):
                driver.ready = True
                self.pools.resize(driver.pool, cpus)
                for request in self._held.pop(driver.pool, ()):
                    self.handle_request(request)
            case c.WorkerStarted():
                driver.pid = event.pid
            case c.WorkerWrote():
                driver.last_words = (driver.last_words + event.text)[-_LAST_WORDS:]
            case c.WorkerLost():
                self._lose(driver, event.status)

    def tick(self) -> None:
        for driver in self.pools.drivers.values():
            driver.first_seen = driver.first_seen or self.scheduler.now
            if not driver.ready and self.scheduler.now - driver.first_seen > _START_SECONDS:
                driver.last_words += f"\nIt did not answer in {_START_SECONDS:.0f} s."
                self.emit(c.Kill(driver.id))

    def _lose(self, driver: Worker, status: int) -> None:
        pool = driver.pool
        assert pool.launch.cluster
        self.pools.remove_driver(driver)
        pool.idle.clear()
        for worker in list(pool.workers.values()):
            worker.ready = True  # it is not to blame if it never started
            self.lose_worker(worker, CUT_OFF)
        jobs = [job for job in self.scheduler.jobs.values() if job.pool is pool and not job.over]
        said = driver.last_words.strip() or f"The bridge {describe_exit(status)}."
        if not driver.ready:
            fault = m.Refused("DaemonError", f"cannot use the Ray at {pool.launch.cluster.address}. {said}")
            for request in self._held.pop(pool, ()):
                self.emit(c.Reply(request.client, request.request, fault))
            for job in jobs:
                self.scheduler.fail(job, fault)
        elif jobs:
            log.warning("Lost the bridge to Ray, and starting another: %r", said)
            self.pools.resize(pool, 0)
