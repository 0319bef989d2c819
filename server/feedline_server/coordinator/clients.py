"""Checking and answering trainers' requests, and freeing what a trainer had when it goes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from feedline_engine.operators.batching import Batch
from feedline_engine.operators.expanding import Interleave
from feedline_engine.operators.ordering import Shuffle
from feedline_engine.operators.tuning import options_of
from feedline_engine.plan import INFINITE, UNKNOWN, Node
from feedline_engine.plan_codec import check_plan, payload_ids
from feedline_protocol import messages as m
from feedline_protocol.codec import check_fields
from feedline_protocol.errors import PipelineError, ProtocolError
from feedline_protocol.payloads import file_size
from feedline_server.commands import Exit, FromClient
from feedline_server.coordinator.assignment import Timeline
from feedline_server.coordinator.job import Services
from feedline_server.coordinator.next_epoch import NextEpochPrefetch
from feedline_server.coordinator.pools import Pool, Worker
from feedline_server.coordinator.rank_progress import RankProgress
from feedline_server.coordinator.scheduler import Scheduler
from feedline_server.coordinator.sharing import SharedJob, Sharing
from feedline_server.coordinator.trainer_job import TrainerJob
from feedline_server.memory.blocks import Block, State

# One batch or buffer may hold so many references. Each costs the coordinator 8 to 24 bytes.
_MOST_REFERENCES = 1 << 27
_MOST_OPEN_INPUTS = 1 << 16
_LARGEST_COUNT = 1 << 63
_LONGEST_PREFETCH_DELAY = 3600
_NUMERIC_OPTIONS = ("autotune.cpu_budget", "autotune.ram_budget", "hang_warning", "element_timeout")
_POOLS_KEPT = 2  # A client keeps two, since training and validation may differ in `worker_env`.


@dataclass(eq=False)
class Client:
    id: int
    pid: int
    payloads: Counter[int] = field(default_factory=Counter)  # how often it holds each
    jobs: dict[int, TrainerJob] = field(default_factory=dict)
    pools: list[Pool] = field(default_factory=list)  # the latest first


class Clients:
    def __init__(self, scheduler: Scheduler, new_id: Callable[[], int], about: dict[str, Any]) -> None:
        """`about` has the daemon's pid, address and version."""
        self.scheduler, self.new_id, self.about = scheduler, new_id, about
        self.pools, self.memory, self.payloads = scheduler.pools, scheduler.memory, scheduler.payloads
        self.sharing, self.next_epoch = Sharing(scheduler), NextEpochPrefetch(scheduler)
        self.rank_progress = RankProgress()
        self.by_id: dict[int, Client] = {}
        self.published: dict[str, m.Publish] = {}

    def handle(self, event: FromClient) -> m.Message | None:
        """Return the reply, if the message needs one. A ProtocolError ends the connection."""
        client_id, message = event.client, event.message
        check_fields(type(message), vars(message).items())
        client = self.by_id.get(client_id)
        if client is None:
            if not isinstance(message, m.Hello):
                raise ProtocolError(f"the first message must be Hello, not {type(message).__name__}")
            self.by_id[client_id] = Client(client_id, message.pid)
            return m.Welcome(self.about["pid"], self.pools.size)
        match message:
            case m.Release(blocks, retire):
                self._release(client, blocks, retire)
            case m.Pinned(block, pinned):
                self.memory.note_pinned(client.id, block, pinned)
            case m.Close(job, taken):
                self._close(client, self._own_job(client, job), taken)
            case m.Drop(payload_id):
                self._check_held(client, {payload_id})
                client.payloads -= Counter([payload_id])
                if payload_id not in client.payloads:
                    self.next_epoch.forget(lambda job: job.client == client_id and payload_id in job.payloads)
                    self.sharing.release(client_id, payload_id)
                self.payloads.release([payload_id])
            case m.Join():
                self._check_held(client, {message.payload})
                return self.sharing.join(client_id, message)
            case m.Progress():
                return self.rank_progress.post(client_id, message, self.scheduler.now)
            case m.Upload():
                return self._upload(client, message, event.file)
            case m.Open():
                return self._open(client, message, event)
            case m.FetchFile(wanted) if wanted in client.payloads:
                return m.File(wanted, file_size(self.payloads.by_id[wanted]))
            case m.FetchFile(wanted):
                return m.File(wanted, self._leased_block(client, wanted).size)
            case m.Publish():
                return self._publish(client, message)
            case m.Lookup(name):
                return self._look_up(client, name)
            case m.Inspect(job):
                return m.Report(self.status() if job is None else self._own_job(client, job).status())
            case m.Trace():
                return m.Report(self.scheduler.timelines.setdefault(client_id, Timeline()).collect())
            case m.Stop():
                self.scheduler.emit(Exit())
                return m.Accepted()
            case _:
                raise ProtocolError(f"a client may not send {type(message).__name__} here")
        return None

    def remove(self, client_id: int) -> None:
        if not (client := self.by_id.pop(client_id, None)):
            return
        self.scheduler.timelines.pop(client_id, None)
        for job in client.jobs.values():
            self.scheduler.totals.elements_delivered += job.delivered
            job.give_back()
            self.scheduler.remove(job)
        self.next_epoch.forget(lambda job: job.client == client_id)
        self.sharing.release(client_id)
        self.pools.close_to_newcomers(client_id)
        self.rank_progress.release(client_id, self.scheduler.now)
        for pool in client.pools:
            self.pools.release(pool)
        self.payloads.release(client.payloads.elements())
        self.memory.blocks.drop_owner(client_id)
        self.scheduler.memory_freed()

    def _upload(self, client: Client, message: m.Upload, file: int | None) -> m.Uploaded:
        if bool(message.payload.spans) != (file is not None):
            raise ProtocolError("a payload must come with a file if, and only if, it has spans")
        new_id = self.new_id() if file is None else file
        kept = self.payloads.add(new_id, message.payload, message.digest)
        self._hold(client, {kept})
        return m.Uploaded(kept, kept != new_id)

    def _open(self, client: Client, message: m.Open, event: FromClient) -> m.Opened | None:
        self._check_held(client, payload_ids(message.plan, message.context, message.module_texts))
        _check_open(message)
        pool = self._pool_for(client, message.environment)
        if pool.store and not pool.cpus:  # No job can be planned until the Ray driver has counted the CPUs.
            pool.held_opens.append(event)
            return None
        if not (job := self.next_epoch.adopt(client.id, message, pool)):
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
            self.payloads.caches,
            self.scheduler.memory_share,
            lambda: self.scheduler.now,
            self.new_id,
            self.scheduler.wake_by_id,
            self.sharing.open,
            self.next_epoch.note_nearly_done,
            self.scheduler.emit,
        )

    def _close(self, client: Client, job: TrainerJob, taken: int) -> None:
        job.credit(taken)
        del client.jobs[job.id]
        self.scheduler.totals.elements_delivered += job.delivered
        job.give_back()
        job.close(self.scheduler)

    def _own_job(self, client: Client, job_id: int) -> TrainerJob:
        if job_id not in client.jobs:
            raise ProtocolError(f"job {job_id} is not this client's")
        return client.jobs[job_id]

    def _leased_block(self, client: Client, block_id: int) -> Block:
        block = self.memory.blocks.by_id.get(block_id)
        if block is None or block.owner != client.id or block.state is not State.LEASED:
            raise ProtocolError(f"block {block_id!r:.40} is not leased to this client")
        return block

    def _release(self, client: Client, blocks: tuple[int, ...], retire: bool) -> None:
        for block_id in blocks:
            block = self._leased_block(client, block_id)
            if job := client.jobs.get(block.delivery[0]):
                job.note_released(block)
            if retire:
                self.memory.blocks.destroy(block)
            else:
                self.memory.blocks.free(block, self.scheduler.now)
        self.memory.return_to_budget()
        self.scheduler.memory_freed()

    def _publish(self, client: Client, message: m.Publish) -> m.Accepted:
        check_plan(message.plan)
        ids = payload_ids(message.plan, message.context)
        self._check_held(client, ids)
        self.payloads.hold(ids)
        if replaced := self.published.get(message.name):
            self.payloads.release(payload_ids(replaced.plan, replaced.context))
        self.published[message.name] = message
        return m.Accepted()

    def _look_up(self, client: Client, name: str) -> m.Publish:
        if name not in self.published:
            offered = f"It has: {', '.join(map(repr, self.published))}." if self.published else "It has none."
            raise PipelineError(
                f"the daemon at {self.about['address']} has no pipeline named {name!r:.200}. {offered} "
                "Add one with `feedline publish FILE`."
            )
        found = self.published[name]
        ids = payload_ids(found.plan, found.context)
        self._hold(client, ids)
        return replace(found, payloads={each: self.payloads.by_id[each] for each in ids})

    def _hold(self, client: Client, ids: set[int]) -> None:
        client.payloads.update(ids)
        self.payloads.hold(ids)

    def _check_held(self, client: Client, ids: set[int]) -> None:
        if not ids <= client.payloads.keys():
            raise ProtocolError("the message names a payload that this client does not hold")

    def status(self) -> dict[str, Any]:
        workers = [
            self._worker_status(worker)
            for pool in self.pools.pools
            for worker in pool.workers.values()
            if worker.pid is not None  # An actor that Ray has yet to start is no process.
        ]
        jobs = [
            job.status() | {"client_pid": c.pid, "skipped": len(job.skipped)}
            for c in self.by_id.values()
            for job in c.jobs.values()
        ]
        memory = {
            "used": self.memory.used,
            "budget": self.memory.budget,
            "rows": self.memory.heap.live_bytes,
            "spilled": self.memory.spill.live_bytes,
            "inputs": self.payloads.nbytes,
        }
        clusters = [
            {"address": pool.launch.cluster.address, "driver": pool.driver.pid, "rows": pool.store.live_bytes}
            for pool in self.pools.pools
            if pool.launch.cluster and pool.driver and pool.store
        ]
        totals = asdict(self.scheduler.totals)
        totals["elements_delivered"] += sum(job["delivered"] for job in jobs)
        return self.about | {
            "workers": workers,
            "jobs": jobs,
            "shared": [job.status() for job in self.scheduler.jobs.values() if isinstance(job, SharedJob)],
            "clients": len(self.by_id),
            "totals": totals,
            "pipelines": list(self.published),
            "memory": memory,
            "ray": clusters,
        }

    def _worker_status(self, worker: Worker) -> dict[str, Any]:
        if assignment := self.scheduler.assignments.get(worker):
            return {"pid": worker.pid, "state": "busy", "job": assignment.job.id}
        return {"pid": worker.pid, "state": "idle" if worker.ready else "starting", "job": None}


def _check_open(request: m.Open) -> None:
    """Refuse a malformed request, or a plan that the coordinator could not hold."""
    plan = check_plan(request.plan)
    if not 0 <= (request.next_epoch_delay or 0) <= _LONGEST_PREFETCH_DELAY:
        raise ProtocolError(f"malformed message: Open.next_epoch_delay cannot be {request.next_epoch_delay}")
    options = options_of(plan)
    for name in options.keys() & _NUMERIC_OPTIONS:
        if not isinstance(options[name], int | float) or not options[name] >= 0:
            raise ProtocolError(f"malformed message: the option {name} cannot be {options[name]!r:.40}")
    for name, count in (("epoch", request.epoch), ("position", request.position)):
        if not 0 <= count < _LARGEST_COUNT:
            raise PipelineError(f"the {name} is {count:,}, and must be from 0 to 2**63 - 1.")
    _records_in_element(plan)


def _records_in_element(node: Node) -> int:
    """Count the records in one element, and refuse an operator that would hold too many at once."""
    records = max(map(_records_in_element, node.inputs), default=1)
    if isinstance(node, Batch):
        records *= _capped(node, node.size)
        _check_count(node, records, _MOST_REFERENCES)
    elif isinstance(node, Shuffle) and not node.indexed:
        buffered = _capped(node, node.buffer_size or max(1, node.input.cardinality))
        _check_count(node, records * buffered, _MOST_REFERENCES)
    elif isinstance(node, Interleave) and node.inputs:
        _check_count(node, _capped(node, node.cycle_length), _MOST_OPEN_INPUTS)
    return records


def _capped(node: Node, size: int) -> int:
    """Cap `size` at the input's length, as a huge one often means "all". An unknown length is not held against it."""
    length = node.input.cardinality
    if length == UNKNOWN:
        return 1
    return size if length == INFINITE else min(size, length)


def _check_count(node: Node, count: int, most: int) -> None:
    if count > most:
        raise PipelineError(
            f"{node.label} would hold {count:,} elements at once, and the limit is {most:,}. Give it a smaller size."
        )
