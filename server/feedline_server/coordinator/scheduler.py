"""Giving tasks to workers, fairly between jobs and within the budgets, and taking in their results."""

import logging
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter

from feedline_protocol.codec import refusal
from feedline_protocol.errors import PipelineError
from feedline_protocol.messages import Abandoned, Done, Evicted, Forget, Load, Refused, Task, Warned
from feedline_server.autotune.estimates import TASK_SECONDS
from feedline_server.commands import Command, Send, Wake
from feedline_server.coordinator.assignment import Assignment, Timeline
from feedline_server.coordinator.job import NO_CLIENT, Job
from feedline_server.coordinator.payloads import PayloadStore
from feedline_server.coordinator.pools import Pool, Pools, Worker
from feedline_server.memory.blocks import Block, State
from feedline_server.memory.budget import Memory
from feedline_server.planner.stage import PlannedTask

log = logging.getLogger("feedline")

_MOST_SAVED_SECONDS = 0.1  # An idle job can save up so much of workers' time for later.
_OVERRUN = 4  # A task hands the rest back once it has run for this many times its planned seconds.

_Place = tuple[float, int, Job]


@dataclass(slots=True)
class Totals:
    tasks: int = 0
    elements_delivered: int = 0  # This counts the jobs that have ended. An open one keeps its own count.
    trainer_wait_seconds: float = 0.0
    worker_deaths: int = 0
    skipped_elements: int = 0


class Turns:
    """The jobs that may have a task to start, queued by pool. The one that has had least time goes first."""

    def __init__(self) -> None:
        self._queues: dict[Pool, list[_Place]] = {}  # each sorted, and never empty
        self._places: dict[Job, _Place] = {}
        self._served = 0.0  # the most seconds that a job had used when it was served

    def join(self, job: Job) -> None:
        """Queue a job, or move it to the place that its use of workers now gives it."""
        job.used_seconds = max(job.used_seconds, self._served - _MOST_SAVED_SECONDS)
        place = job.used_seconds + job.running * TASK_SECONDS, job.id, job
        if before := self._places.get(job):
            queue = self._queues[job.pool]
            del queue[bisect_left(queue, before)]
        else:
            queue = self._queues.setdefault(job.pool, [])
        self._places[job] = place
        insort(queue, place)

    def leave(self, job: Job) -> None:
        if place := self._places.pop(job, None):
            queue = self._queues[job.pool]
            del queue[bisect_left(queue, place)]
            if not queue:
                del self._queues[job.pool]

    def first(self, cores_free: bool) -> Job | None:
        """Return the next job that has an idle worker."""
        best = None
        for pool, queue in self._queues.items():
            may_start = cores_free or pool.store  # A pool on Ray has a store, and needs no local core.
            if pool.idle and may_start and (best is None or queue[0] < best):
                best = queue[0]
        return best[2] if best else None

    def queued(self) -> list[Job]:
        return [job for *_, job in sorted(self._places.values())]

    def note_served(self, job: Job) -> None:
        # If this could fall, each of many new jobs would start behind the last, and the first would starve.
        self._served = max(self._served, job.used_seconds)
        self.join(job)

    def waiting_pools(self) -> Iterable[Pool]:
        return self._queues.keys()


class Scheduler:
    """The open jobs and their running tasks. The coordinator's other parts reach all shared state through it."""

    def __init__(self, pools: Pools, memory: Memory, emit: Callable[[Command], None]) -> None:
        self.pools, self.memory, self.emit = pools, memory, emit
        self.payloads = PayloadStore(pools, emit)
        self.assignments: dict[Worker, Assignment] = {}
        self.jobs: dict[int, Job] = {}
        self.now = 0.0
        self.totals = Totals()
        self.timelines: dict[int, Timeline] = {}  # of the clients that have asked for one
        self._turns = Turns()
        self._job_counts: Counter[int] = Counter()  # by client
        self._starved: set[Job] = set()  # jobs whose next task waits for memory
        self._to_wake: set[Job] = set()
        self._running = 0  # Tasks on Ray are not counted.
        self._overdue: set[Worker] = set()  # Their tasks have run for so long that they may never end.

    def memory_share(self) -> int:
        """Return the bytes that one job may read ahead. This leaves room for a job that is yet to come."""
        return self.memory.budget // (len(self.jobs) + 1)

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.client != NO_CLIENT:
            self._job_counts[job.client] += 1
        job.pool.users += 1
        self.payloads.hold(job.payloads)
        self.wake(job)

    def wake(self, job: Job) -> None:
        """Send the job's pending messages, and queue it for a turn."""
        self._flush(job)
        if not job.over:
            self._turns.join(job)

    def wake_soon(self, job: Job) -> None:
        """As `wake`, but once for all of the job's events before the next dispatch."""
        if job.over:
            self._flush(job)
        else:
            self._to_wake.add(job)

    def wake_by_id(self, job_id: int) -> None:
        """As `wake_soon`, if the job is still running. This is safe within another job's turn."""
        if (job := self.jobs.get(job_id)) and not job.over:
            self._to_wake.add(job)

    def fail(self, job: Job, fault: Refused | Evicted) -> None:
        if not job.over:
            job.report_fault(fault)
            self._stop(job)

    def remove(self, job: Job) -> None:
        self._stop(job)
        del self.jobs[job.id]
        self._job_counts -= Counter([job.client])
        for worker in job.pool.workers.values():
            self._unload(job, worker)
        self.payloads.release(job.payloads)
        self.pools.release(job.pool)

    def free(self, block: Block) -> None:
        self.memory.blocks.free(block, self.now)
        self.memory.return_to_budget()
        self.memory_freed()

    def memory_freed(self) -> None:
        while self._starved:
            self._turns.join(self._starved.pop())

    def dispatch(self) -> None:
        """Start tasks until no job has one that an idle worker can run."""
        if self._to_wake:
            jobs, self._to_wake = self._to_wake, set()
            for other in sorted(jobs, key=attrgetter("id")):  # The same events must give the same commands.
                self.wake(other)
        postponed = []
        while job := self._turns.first(self._running < self.pools.size) or self._first_displaced():
            if planned := self._next_task(job):
                self._start(job, planned)
                continue
            self._turns.leave(job)
            if job.starved and not job.over:
                self._starved.add(job)
            if not job.over and (job.scope.needs_another_pull or job.scope.awaits_a_worker):
                postponed.append(job)
                if job.scope.needs_another_pull:
                    self.emit(Wake())
        if self._running < self.pools.size:
            self.pools.grow(self._turns.waiting_pools(), self.pools.size - self._running)
        for job in postponed:
            self._turns.join(job)
        if self._to_wake:
            self.emit(Wake())

    def finish(self, worker: Worker, outcome: Done | Abandoned) -> None:
        job, planned = self._unassign(worker, outcome)
        self.totals.tasks += isinstance(outcome, Done)
        if not worker.being_killed:
            worker.pool.idle[worker.id] = worker
        store = worker.pool.store
        if store and isinstance(outcome, Done) and outcome.segment is not None:
            planned.segment = store.add(outcome.segment, outcome.size)
        if isinstance(outcome, Abandoned) or planned.stage.closed:
            self._put_back(planned)
            if isinstance(outcome, Abandoned) and outcome.fault:
                self.fail(job, outcome.fault)
            elif store and isinstance(outcome, Abandoned) and outcome.lost:
                if not job.over:
                    job.show(Warned("Rows between stages were lost with a Ray node."))
                self.fail(job, Evicted(lost=True))
                self.payloads.caches.drop_lost(store, set(outcome.lost))
        else:
            if planned.block:
                planned.block.move(State.READY)
            job.finish(planned, outcome, self.memory.lease_allowance(len(self._job_counts) or 1))
        self.memory_freed()  # A task that waits for memory may now be the oldest.
        self.wake_soon(job)

    def take_back(self, worker: Worker) -> None:
        """Queue a dead worker's task again. It will report each call first, to identify one that crashes."""
        _, planned = self._unassign(worker, None)
        planned.stage.record_crash(planned)
        self._put_back(planned)
        self.memory_freed()

    def note_overdue(self, worker: Worker) -> None:
        if not worker.pool.store:
            self._overdue.add(worker)

    def replace_overdue(self) -> None:
        """Start workers for the jobs that overdue tasks keep from their share of the cores."""
        missing: Counter[Pool] = Counter()
        for job in self._displaced():
            missing[job.pool] += self._fair_share() - job.running
        for pool, count in missing.items():
            if not pool.idle and all(worker.ready for worker in pool.workers.values()):
                free = self.pools.size - sum(worker not in self._overdue for worker in pool.workers.values())
                self.pools.add_spares(pool, min(count, free))

    def move_cursors(self, worker: Worker) -> None:
        """Let the jobs that wait for their cursors in a hung worker replay them in another."""
        for job in self.jobs.values():
            is_blocked = job.scope.awaits_a_worker and not job.over and job.needs(worker.id)
            if is_blocked and job is not self.assignments[worker].job:
                job.worker_lost(worker.id)
                self._unload(job, worker)
                self.wake_soon(job)

    def _fair_share(self) -> int:
        return max(1, self.pools.size // len(self.jobs))

    def _displaced(self) -> list[Job]:
        """Return the queued jobs that may start a task beyond the cores, in place of an overdue one."""
        if not self._overdue or self._running - len(self._overdue) >= self.pools.size:
            return []
        queued = self._turns.queued()
        return [job for job in queued if job.running < self._fair_share() and job.is_awaited]

    def _first_displaced(self) -> Job | None:
        return next((job for job in self._displaced() if job.pool.idle), None) if self._overdue else None

    def _unload(self, job: Job, worker: Worker) -> None:
        if job.id in worker.jobs:
            worker.jobs.remove(job.id)
            self.emit(Send(worker.routing_id, Forget(jobs=(job.id,))))

    def _next_task(self, job: Job) -> PlannedTask | None:
        try:
            planned = job.next_task(job.pool.idle, self.memory.room)
        except PipelineError as error:
            self.fail(job, refusal(error))
            return None
        except Exception as error:  # One job's plan must not bring down the others.
            log.exception("Job %s failed.", job.id)
            self.fail(job, Refused("DaemonError", f"the daemon cannot run this pipeline: {error!r}"))
            return None
        self._flush(job)
        return None if job.over else planned

    def _flush(self, job: Job) -> None:
        if job.scope.skipped:
            self._count_skips(job)
        job.flush()
        if job.scope.fault:
            self.fail(job, job.scope.fault)

    def _count_skips(self, job: Job) -> None:
        """Count the skipped elements before `flush` clears them. A shared job's are counted by its readers."""
        if job.client != NO_CLIENT:
            self.totals.skipped_elements += len(job.scope.skipped)

    def _start(self, job: Job, planned: PlannedTask) -> None:
        assert planned.refs is not None
        idle, stage = job.pool.idle, planned.stage
        worker = idle.pop(job.choose_worker(idle) if planned.worker is None else planned.worker)
        assignment = Assignment(worker, job, planned, stage.must_announce_calls(planned), self.now, self.now)
        self.assignments[worker], worker.stderr_tail = assignment, ""
        self._running += not job.pool.store
        job.running += 1
        self._turns.note_served(job)
        stage.start(planned, worker.id)
        if job.id not in worker.jobs:
            new = {each: self.payloads.by_id[each] for each in job.payloads - worker.payloads}
            worker.jobs.add(job.id)
            worker.payloads |= job.payloads
            load = Load(job.id, job.request.plan, new, job.request.context, job.request.module_texts)
            self.emit(Send(worker.routing_id, load))
        limits = _OVERRUN * stage.task_seconds, max(2 * stage.task_bytes, planned.nbytes)
        task = Task(
            job.id,
            stage.action,
            stage.node.id,
            planned.refs,
            *limits,
            planned.position,
            stage.pass_,
            planned.cursor,
            planned.skip,
            stage.parts_of(planned),
            assignment.offer(self.memory),
            job.scope.tuner.threads,
        )
        if assignment.announces_calls:
            task.announces_calls, task.given_up_calls = True, job.crashes.given_up_calls
        self.emit(Send(worker.routing_id, task))

    def _unassign(self, worker: Worker, outcome: Done | Abandoned | None) -> tuple[Job, PlannedTask]:
        assignment = self.assignments.pop(worker)
        self._running -= not worker.pool.store
        self._overdue.discard(worker)
        assignment.job.running -= 1
        if self.timelines:
            served = assignment.job.beneficiaries()
            clients = {job.client for job in self.jobs.values() if job.scope in served}
            for client in clients & self.timelines.keys():
                self.timelines[client].record(assignment, self.now, outcome)
        return assignment.job, assignment.planned

    def _put_back(self, planned: PlannedTask) -> None:
        if planned.block:
            self.free(planned.block)
        planned.block = planned.segment = None
        if not planned.stage.closed:
            planned.stage.put_back(planned)

    def _stop(self, job: Job) -> None:
        self._count_skips(job)
        for block in job.stop():
            self.free(block)
        self._turns.leave(job)
        self._starved.discard(job)
        self._to_wake.discard(job)
