"""Workers, in a pool for each trainer. The ranks of one run share theirs.

A worker keeps what its functions have imported and memoised, so it never serves a later run. Fresh ones are started
ahead instead.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from feedline_protocol.errors import PipelineError
from feedline_protocol.messages import Adopt, Cluster, Environment, Forget, Stamps
from feedline_server import commands as c
from feedline_server.commands import Launch
from feedline_server.coordinator.launching import launch_for, worker_variables
from feedline_server.memory.heap import ObjectStore

_MOST_FAILED_STARTS = 5  # A pool gives up after so many in a row for each of its workers.


@dataclass(eq=False)
class Worker:
    """A worker's process or Ray actor. A pool's Ray driver is recorded as one too, but gets no tasks."""

    id: int
    pool: "Pool"
    pid: int | None = None
    ready: bool = False
    jobs: set[int] = field(default_factory=set)  # It has loaded these jobs and payloads.
    payloads: set[int] = field(default_factory=set)
    stderr_tail: str = ""  # This may explain its death.
    first_seen: float | None = None
    being_killed: bool = False  # It then gets no more tasks, even if it finishes the present one.

    @cached_property
    def routing_id(self) -> bytes:
        return c.worker_routing_id(self.id)


@dataclass(eq=False)
class Pool:
    launch: Launch
    environment: Environment | None = None  # This is None until a trainer adopts these warm workers.
    workers: dict[int, Worker] = field(default_factory=dict)
    idle: dict[int, Worker] = field(default_factory=dict)
    sources: Stamps = field(default_factory=dict)  # The files that its trainers have imported.
    values: dict[str, int] = field(default_factory=dict)  # The checksums of their modules' variables.
    ranks: dict[int, int] = field(default_factory=dict)  # The rank of each client.
    closed: bool = False  # One of its trainers has ended, so a new one is of another run.
    wanted: int = 0  # It should have so many workers.
    spares: int = 0  # It may have so many more, which stand in for those that hang.
    users: int = 0  # This counts its jobs, and the clients that may start one.
    failed_starts: int = 0
    # The rest is for a pool of Ray actors.
    store: ObjectStore | None = None
    driver: Worker | None = None
    cpus: int = 0  # It may have so many actors. This is 0 until the Ray driver has counted the CPUs.
    held_opens: list[c.FromClient] = field(default_factory=list)  # These requests wait for that count.

    def suits(self, client: int, environment: Environment, asked: Environment) -> bool:
        """Whether the client may use this pool. `environment` is `asked`, less what may differ within a pool."""
        if self.environment != environment or not _agree(self.sources, asked.sources):
            return False
        if client in self.ranks:
            return len(self.ranks) == 1 or _agree(self.values, asked.values)
        is_another_rank = asked.world_size != 1 and asked.rank not in self.ranks.values()
        return is_another_rank and not self.closed and _agree(self.values, asked.values)


def _agree(one: Mapping[str, object], other: Mapping[str, object]) -> bool:
    return all(one.get(name, value) == value for name, value in other.items())


class Pools:
    def __init__(self, size: int, new_id: Callable[[], int], emit: Callable[[c.Command], None]) -> None:
        self.size, self._new_id, self._emit = size, new_id, emit
        self.pools: list[Pool] = []
        self.workers: dict[int, Worker] = {}
        self.drivers: dict[int, Worker] = {}
        self._cluster: Cluster | None = None
        self._most_actors: int | None = None

    def use_ray(self, address: str | None, most_actors: int | None) -> None:
        """With an `address`, that Ray is the executor of every pipeline that names none."""
        self._cluster, self._most_actors = Cluster(address) if address else None, most_actors

    def warm_up(self, launch: Launch) -> None:
        """Have fresh workers ready for the next trainer."""
        if self._cluster:
            return
        warm = next((pool for pool in self.pools if pool.environment is None), None)
        if warm is None:
            warm = Pool(launch)
            self.pools.append(warm)
        self.want(warm, self._first_size())

    def _first_size(self) -> int:
        """Many trainers at once start with a share of the cores each, since only so many tasks can run."""
        return -(-self.size // sum(not pool.store for pool in self.pools))

    def size_of(self, pool: Pool) -> int:
        return min(pool.cpus if pool.store else self.size, pool.wanted) + pool.spares

    def pool_for(self, client: int, asked: Environment, own: list[Pool]) -> Pool:
        """Return a pool for a client that has used the pools in `own`."""
        variables = worker_variables(asked.variables, asked.overrides)
        environment = replace(asked, variables=variables, overrides={}, sources={}, values={}, rank=0)
        environment.executor, environment.cluster = None, self._cluster_for(asked)
        if environment.cluster:  # Actors get few of the other variables.
            environment.overrides = asked.overrides
        pool = next((pool for pool in (*own, *self.pools) if pool.suits(client, environment, asked)), None)
        if pool is None:
            pool = self._new_pool(environment)
        pool.sources |= asked.sources
        pool.values |= asked.values
        pool.ranks[client], pool.failed_starts = asked.rank, 0
        self._fill(pool)
        return pool

    def close_to_newcomers(self, client: int) -> None:
        for pool in self.pools:
            pool.closed |= client in pool.ranks

    def release(self, pool: Pool) -> None:
        pool.users -= 1
        if not pool.users:
            self._dissolve(pool)
            if not pool.store:
                self.warm_up(pool.launch)

    def grow(self, waiting: Iterable[Pool], free_cores: int) -> None:
        """Double the pools whose jobs find no worker idle, until enough are starting to fill the free cores."""
        for pool in waiting:
            is_small = not pool.store and pool.wanted < self.size
            if is_small and not pool.idle and all(worker.ready for worker in pool.workers.values()):
                if sum(not (each.ready or each.pool.store) for each in self.workers.values()) >= free_cores:
                    return
                self.want(pool, 2 * pool.wanted)

    def want(self, pool: Pool, workers: int) -> None:
        pool.wanted = max(pool.wanted, workers)
        self._fill(pool)

    def add_spares(self, pool: Pool, count: int) -> None:
        if count > 0 and not pool.store:
            wanted = len(pool.workers) + count
            pool.spares = max(pool.spares, wanted - self.size)
            self.want(pool, wanted)

    def resize(self, pool: Pool, cpus: int) -> None:
        pool.cpus = min(cpus, self._most_actors or cpus)
        if pool in self.pools:
            self._fill(pool)

    def remove_driver(self, driver: Worker) -> None:
        del self.drivers[driver.id]
        driver.pool.driver, driver.pool.cpus = None, 0
        driver.pool.idle.clear()

    def drop_segments(self) -> None:
        """Tell each Ray driver which of its segments nothing refers to any more."""
        for driver in self.drivers.values():
            if driver.pool.store and (segments := driver.pool.store.collect()):
                self._emit(c.Send(driver.routing_id, Forget(segments=segments)))

    def mark_ready(self, worker: Worker) -> None:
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
            # Only a signal from outside is worth another try. The coordinator kills a worker that starts too slowly.
            most = _MOST_FAILED_STARTS * max(self.size, pool.cpus)
            if status >= 0 or worker.being_killed or pool.failed_starts > most:
                return False
        if pool in self.pools and len(pool.workers) < self.size_of(pool):
            self._spawn(pool)
        return True

    def _cluster_for(self, asked: Environment) -> Cluster | None:
        if asked.executor != "ray":
            return None if asked.executor else self._cluster
        if cluster := asked.cluster or self._cluster:
            return cluster
        raise PipelineError(
            'Options(executor="ray") needs a Ray that is running, and Feedline starts none. Call ray.init() '
            "first, set RAY_ADDRESS, or start the daemon with `feedline serve --ray ADDRESS`."
        )

    def _new_pool(self, environment: Environment) -> Pool:
        launch = launch_for(environment.python, environment.variables, environment.version)
        if environment.cluster:  # Ray's own settings are among the variables, so the driver gets them all.
            variables = environment.variables | dict(launch.variables)
            launch = Launch(launch.python, tuple(variables.items()), environment.cluster)
            self.pools.append(Pool(launch, environment, store=ObjectStore()))
            return self.pools[-1]
        warm = (pool for pool in self.pools if pool.environment is None and pool.launch == launch)
        pool = next(warm, None) or Pool(launch)
        for other in list(self.pools):
            if other is not pool and not other.users:
                self._dissolve(other)
        if pool not in self.pools:
            self.pools.append(pool)
        pool.environment = environment
        pool.wanted = max(pool.wanted, self._first_size())
        for worker in pool.idle.values():
            self._adopt(worker)
        return pool

    def _adopt(self, worker: Worker) -> None:
        if worker.pool.environment:
            self._emit(c.Send(worker.routing_id, Adopt(worker.pool.environment)))

    def _fill(self, pool: Pool) -> None:
        if pool.store and not pool.driver:
            pool.driver = Worker(self._new_id(), pool)
            self.drivers[pool.driver.id] = pool.driver
            self._emit(c.Spawn(pool.driver.id, pool.launch))
        while len(pool.workers) < self.size_of(pool):
            self._spawn(pool)

    def _spawn(self, pool: Pool) -> None:
        worker = Worker(self._new_id(), pool)
        self.workers[worker.id] = pool.workers[worker.id] = worker
        if pool.driver:
            self._emit(c.SpawnActor(worker.id, pool.driver.id))
        else:
            self._emit(c.Spawn(worker.id, pool.launch))

    def _dissolve(self, pool: Pool) -> None:
        self.pools.remove(pool)
        for worker in [pool.driver] if pool.driver else pool.workers.values():  # Ray ends a driver's actors.
            self._emit(c.Kill(worker.id))
