"""Answering trainers' requests, and freeing what a trainer had when it goes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from feedline_protocol.errors import PipelineError, ProtocolError
from feedline_protocol.transport import messages as m
from feedline_protocol.transport.field_types import check_fields
from feedline_protocol.transport.parcels import file_size
from feedline_protocol.transport.plan_codec import check_plan, parcels_of
from feedline_server.commands import Command, Exit
from feedline_server.coordinator.admission import admit
from feedline_server.coordinator.bridges import NotSized
from feedline_server.coordinator.job import Services
from feedline_server.coordinator.parcels import Parcels
from feedline_server.coordinator.pools import Pool, Pools
from feedline_server.coordinator.rank_progress import RankProgress
from feedline_server.coordinator.running_on import RunningOn
from feedline_server.coordinator.scheduler import Scheduler
from feedline_server.coordinator.shared_job import SharedJob
from feedline_server.coordinator.sharing import Sharing
from feedline_server.coordinator.timeline import Timeline
from feedline_server.coordinator.trainer_job import TrainerJob
from feedline_server.memory.blocks import Block, State
from feedline_server.memory.budget import Memory

_POOLS_KEPT = 2  # for each client: training and validation may differ in `worker_env`


@dataclass(eq=False)
class Client:
    id: int
    pid: int
    parcels: Counter[int] = field(default_factory=Counter)
    jobs: dict[int, TrainerJob] = field(default_factory=dict)
    pools: list[Pool] = field(default_factory=list)  # the latest first


@dataclass
class Clients:
    pools: Pools
    memory: Memory
    parcels: Parcels
    scheduler: Scheduler
    sharing: Sharing
    running_on: RunningOn
    new_id: Callable[[], int]
    emit: Callable[[Command], None]
    about: dict[str, Any]  # the daemon's pid, address and version
    by_id: dict[int, Client] = field(default_factory=dict)
    published: dict[str, m.Publish] = field(default_factory=dict)
    rank_progress: RankProgress = field(default_factory=RankProgress)

    def handle(self, number: int, message: m.Message, file: int | None) -> m.Message | None:
        """Return the reply, if the message needs one. A ProtocolError ends the connection."""
        check_fields(type(message), vars(message).items())
        client = self.by_id.get(number)
        if client is None:
            if not isinstance(message, m.Hello):
                raise ProtocolError(f"the first message must be Hello, not {type(message).__name__}")
            self.by_id[number] = Client(number, message.pid)
            return m.Welcome(self.about["pid"], self.pools.size)
        match message:
            case m.Release(block, retire):
                self._release(self._lent_block(client, block), retire)
            case m.Pinned(block, pinned):
                self.memory.note_pinned(client.id, block, pinned)
            case m.Close(job, taken):
                self._close(client, self._own_job(client, job), taken)
            case m.Drop(parcel):
                self._check_held(client, {parcel})
                client.parcels -= Counter([parcel])
                if parcel not in client.parcels:
                    self.running_on.forget(lambda job: job.client == number and parcel in job.parcels)
                    self.sharing.release(number, parcel)
                self.parcels.release([parcel])
            case m.Join():
                self._check_held(client, {message.parcel})
                return self.sharing.join(number, message)
            case m.Progress():
                return self.rank_progress.post(number, message, self.scheduler.now)
            case m.Upload():
                return self._upload(client, message, file)
            case m.Open():
                return self._open(client, message)
            case m.FetchFile(wanted) if wanted in client.parcels:
                return m.File(wanted, file_size(self.parcels.by_id[wanted]))
            case m.FetchFile(wanted):
                return m.File(wanted, self._lent_block(client, wanted).size)
            case m.Publish():
                return self._publish(client, message)
            case m.Lookup(name):
                return self._look_up(client, name)
            case m.Inspect(job):
                return m.Report(self.status() if job is None else self._own_job(client, job).facts())
            case m.Trace():
                return m.Report(self.scheduler.timelines.setdefault(number, Timeline()).collect())
            case m.Stop():
                self.emit(Exit())
                return m.Accepted()
            case _:
                raise ProtocolError(f"a client may not send {type(message).__name__} here")
        return None

    def remove(self, number: int) -> None:
        client = self.by_id.pop(number, None)
        if client:
            self.scheduler.timelines.pop(number, None)
            for job in client.jobs.values():
                self.scheduler.totals.elements_delivered += job.delivered
                self.scheduler.remove(job)
            self.running_on.forget(lambda job: job.client == number)
            self.sharing.release(number)
            self.pools.close_to_newcomers(number)
            self.rank_progress.release(number, self.scheduler.now)
            for pool in client.pools:
                self.pools.release(pool)
            self.parcels.release(client.parcels.elements())
            self.memory.blocks.drop_owner(number)
            self.scheduler.memory_freed()

    def _upload(self, client: Client, message: m.Upload, file: int | None) -> m.Uploaded:
        if bool(message.parcel.spans) != (file is not None):
            raise ProtocolError("a parcel must come with a file if, and only if, it has spans")
        number = self.new_id() if file is None else file
        kept = self.parcels.add(number, message.parcel, message.digest)
        self._hold(client, {kept})
        return m.Uploaded(kept, kept != number)

    def _open(self, client: Client, message: m.Open) -> m.Opened:
        self._check_held(client, parcels_of(message.plan, message.context))
        admit(message)
        pool = self._pool_for(client, message.environment)
        if pool.store and not pool.cpus:
            raise NotSized(pool)
        if not (job := self.running_on.adopt(client.id, message, pool)):
            job = TrainerJob(client.id, message, pool, self._services(pool))
            if pool.store:
                self.pools.want(pool, job.most_running)
            self.scheduler.add(job)
        client.jobs[job.id] = job
        return m.Opened(job.id, job.token)

    def _pool_for(self, client: Client, environment: m.Environment) -> Pool:
        pool = self.pools.pool_for(client.id, environment, client.pools)
        if pool in client.pools:
            client.pools.remove(pool)
        else:
            pool.users += 1
        client.pools.insert(0, pool)
        if len(client.pools) > _POOLS_KEPT:
            self.pools.release(client.pools.pop())
        return pool

    def _services(self, pool: Pool) -> Services:
        return Services(
            pool.cpus or self.pools.size,
            self.parcels.caches,
            self.scheduler.memory_share,
            lambda: self.scheduler.now,
            self.new_id,
            self.scheduler.nudge,
            self.sharing.open,
            self.running_on.note_nearly_done,
            self.emit,
        )

    def _close(self, client: Client, job: TrainerJob, taken: int) -> None:
        job.credit(taken)
        del client.jobs[job.id]
        self.scheduler.totals.elements_delivered += job.delivered
        for block in job.untaken_blocks():
            self.scheduler.free(block)
        self.scheduler.remove(job)

    def _own_job(self, client: Client, number: int) -> TrainerJob:
        if number not in client.jobs:
            raise ProtocolError(f"job {number} is not this client's")
        return client.jobs[number]

    def _lent_block(self, client: Client, number: int) -> Block:
        block = self.memory.blocks.by_id.get(number)
        if block is None or block.owner != client.id or block.state is not State.LENT:
            raise ProtocolError(f"block {number!r:.40} is not on loan to this client")
        return block

    def _release(self, block: Block, retire: bool) -> None:
        if isinstance(job := self.scheduler.jobs.get(block.delivery[0]), TrainerJob):
            job.note_released(block)
        if retire:
            self.memory.blocks.destroy(block)
            self.scheduler.memory_freed()
        else:
            self.scheduler.free(block)

    def _publish(self, client: Client, message: m.Publish) -> m.Accepted:
        check_plan(message.plan)
        self._check_held(client, parcels_of(message.plan, message.context))
        self.parcels.hold(parcels_of(message.plan, message.context))
        if replaced := self.published.get(message.name):
            self.parcels.release(parcels_of(replaced.plan, replaced.context))
        self.published[message.name] = message
        return m.Accepted()

    def _look_up(self, client: Client, name: str) -> m.Publish:
        if name not in self.published:
            offered = f"It has: {', '.join(map(repr, self.published))}." if self.published else "It has none."
            raise PipelineError(
                f"the daemon at {self.about['address']} has no pipeline named {name!r:.200}. {offered} "
                "Add one with `feedline publish FILE`."
            )
        numbers = parcels_of(self.published[name].plan, self.published[name].context)
        self._hold(client, numbers)
        return replace(
            self.published[name], parcels={number: self.parcels.by_id[number] for number in numbers}
        )

    def _hold(self, client: Client, numbers: set[int]) -> None:
        client.parcels.update(numbers)
        self.parcels.hold(numbers)

    def _check_held(self, client: Client, numbers: set[int]) -> None:
        if not numbers <= client.parcels.keys():
            raise ProtocolError("the message names a parcel that this client does not hold")

    def status(self) -> dict[str, Any]:
        workers = [
            {
                "pid": worker.pid,
                "state": "busy" if worker.assignment else "idle" if worker.ready else "starting",
                "job": worker.assignment.job.id if worker.assignment else None,
            }
            for pool in self.pools.pools
            for worker in pool.workers.values()
            if worker.pid is not None  # an actor that Ray has yet to start is no process
        ]
        jobs = [
            job.facts() | {"client_pid": c.pid, "skipped": len(job.skipped)}
            for c in self.by_id.values()
            for job in c.jobs.values()
        ]
        memory = {
            "used": self.memory.used,
            "budget": self.memory.budget,
            "rows": self.memory.heap.live_bytes,
            "spilled": self.memory.spill.live_bytes,
            "inputs": self.parcels.nbytes,
        }
        clusters = [
            {"address": pool.launch.cluster.address, "bridge": pool.bridge.pid, "rows": pool.store.live_bytes}
            for pool in self.pools.pools
            if pool.launch.cluster and pool.bridge and pool.store
        ]
        totals = asdict(self.scheduler.totals)
        totals["elements_delivered"] += sum(job["delivered"] for job in jobs)
        return self.about | {
            "workers": workers,
            "jobs": jobs,
            "shared": [job.facts() for job in self.scheduler.jobs.values() if isinstance(job, SharedJob)],
            "clients": len(self.by_id),
            "totals": totals,
            "pipelines": list(self.published),
            "memory": memory,
            "ray": clusters,
        }
