"""Workers, in one pool for each environment that trainers run in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from feedline_protocol.messages import Adopt, Environment, Stamps
from feedline_server.commands import Command, Kill, Launch, Send, Spawn, worker_routing_id
from feedline_server.coordinator.launching import launch_for, worker_variables

if TYPE_CHECKING:
    from feedline_server.coordinator.scheduler import Assignment

_MOST_FAILED_STARTS = 5  # for each worker of a pool, in a row


@dataclass(eq=False)
class Worker:
    id: int
    pool: Pool
    pid: int | None = None
    ready: bool = False
    assignment: Assignment | None = None
    jobs: set[int] = field(default_factory=set)  # that it has loaded
    parcels: set[int] = field(default_factory=set)
    last_words: str = ""
    first_seen: float | None = None
    hung_at_start: bool = False

    @property
    def routing_id(self) -> bytes:
        return worker_routing_id(self.id)


@dataclass(eq=False)
class Pool:
    launch: Launch
    environment: Environment | None = None  # None until a trainer adopts these warm workers
    workers: dict[int, Worker] = field(default_factory=dict)
    idle: dict[int, Worker] = field(default_factory=dict)
    claimed: Stamps = field(default_factory=dict)  # what its trainers have imported
    loaded: Stamps = field(default_factory=dict)  # what its workers have imported
    stale: bool = False  # a file in `loaded` has changed, so no new trainer may join
    users: int = 0  # jobs, and clients that may start one
    failed_starts: int = 0

    def suits(self, environment: Environment, sources: Stamps) -> bool:
        agreed = all(self.claimed.get(path, stamp) == stamp for path, stamp in sources.items())
        return agreed and self.environment == environment


class Pools:
    def __init__(self, size: int, new_id: Callable[[], int], emit: Callable[[Command], None]) -> None:
        self.size, self._new_id, self._emit = size, new_id, emit
        self.pools: list[Pool] = []
        self.workers: dict[int, Worker] = {}

    def warm_up(self, launch: Launch) -> None:
        self.pools.append(Pool(launch))
        self._fill(self.pools[-1])

    def pool_for(self, asked: Environment, own: list[Pool]) -> Pool:
        """Return a pool for a client that has used the pools in `own`."""
        variables = worker_variables(asked.variables, asked.overrides)
        environment = replace(asked, variables=variables, overrides={}, sources={})
        offered = [*own, *(pool for pool in self.pools if not pool.stale)]
        pool = next((pool for pool in offered if pool.suits(environment, asked.sources)), None)
        if pool is None:
            pool = self._new_pool(environment)
        pool.claimed |= asked.sources
        pool.failed_starts = 0
        self._fill(pool)
        return pool

    def release(self, pool: Pool) -> None:
        pool.users -= 1
        if not pool.users and len(self.pools) > 1:
            self._dissolve(pool)

    def ready(self, worker: Worker) -> None:
        worker.ready, worker.pool.failed_starts = True, 0
        worker.pool.idle[worker.id] = worker
        self._adopt(worker)

    def remove(self, worker: Worker, status: int) -> bool:
        """Forget a dead worker, and start another. Return False if its pool cannot start workers."""
        pool = worker.pool
        del self.workers[worker.id], pool.workers[worker.id]
        pool.idle.pop(worker.id, None)
        if not worker.ready:
            pool.failed_starts += 1
            if status >= 0 or worker.hung_at_start or pool.failed_starts > _MOST_FAILED_STARTS * self.size:
                return False
        if pool in self.pools:
            self._spawn(pool)
        return True

    def mark_stale(self, paths: set[str]) -> None:
        for pool in self.pools:
            pool.stale |= not paths.isdisjoint(pool.loaded)

    def _new_pool(self, environment: Environment) -> Pool:
        launch = launch_for(environment.python, environment.variables, environment.version)
        pool = next((p for p in self.pools if p.environment is None and p.launch == launch), None) or Pool(
            launch
        )
        for other in list(self.pools):
            if other is not pool and not other.users:
                self._dissolve(other)
        if pool not in self.pools:
            self.pools.append(pool)
        pool.environment = environment
        for worker in pool.idle.values():
            self._adopt(worker)
        return pool

    def _adopt(self, worker: Worker) -> None:
        if worker.pool.environment:
            self._emit(Send(worker.routing_id, Adopt(worker.pool.environment)))

    def _fill(self, pool: Pool) -> None:
        while len(pool.workers) < self.size:
            self._spawn(pool)

    def _spawn(self, pool: Pool) -> None:
        worker = Worker(self._new_id(), pool)
        self.workers[worker.id] = pool.workers[worker.id] = worker
        self._emit(Spawn(worker.id, pool.launch))

    def _dissolve(self, pool: Pool) -> None:
        self.pools.remove(pool)
        for worker in pool.workers.values():
            self._emit(Kill(worker.id))
