"""Giving tasks to workers, fairly between jobs and within the budgets, and taking in their results."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from feedline_protocol.errors import PipelineError
from feedline_protocol.layout import INLINE
from feedline_protocol.messages import (
    Abandoned,
    Action,
    Done,
    File,
    Forget,
    Lapsed,
    Load,
    Message,
    Refused,
    Task,
    Warned,
)
from feedline_protocol.wire import refusal
from feedline_server.autotune.sizing import TASK_SECONDS
from feedline_server.commands import CUT_OFF, Command, Send, Wake
from feedline_server.coordinator.crashes import Call, Death
from feedline_server.coordinator.job import Job
from feedline_server.coordinator.parcels import Parcels
from feedline_server.coordinator.pools import Pools, Worker
from feedline_server.coordinator.shared_job import NO_CLIENT
from feedline_server.coordinator.timeline import Timeline
from feedline_server.coordinator.totals import Totals
from feedline_server.memory.blocks import Block, State
from feedline_server.memory.budget import Memory
from feedline_server.planner.output import OutputStage
from feedline_server.planner.stage import Run

log = logging.getLogger("feedline")

_OVERRUN = 4  # times its planned seconds or bytes, at which a task hands the rest back
_MOST_CREDIT = 0.1  # seconds of turns that a job can save up while it rests


@dataclass(eq=False)
class Assignment:
    job: Job
    run: Run
    careful: bool
    began: float
    heard: float  # when the worker last gave a sign of life
    call: Call | None = None
    loading: bool = False
    stack_asked: bool = False
    time_out: str | None = None  # the report, once it is being killed for one
    orphaned_at: float | None = None


class Scheduler:
    def __init__(
        self, pools: Pools, memory: Memory, parcels: Parcels, emit: Callable[[Command], None]
    ) -> None:
        self._pools, self._memory, self._parcels, self._emit = pools, memory, parcels, emit
        self.jobs: dict[int, Job] = {}
        self.now = 0.0
        self.totals = Totals()
        self.timelines: dict[int, Timeline] = {}  # of the clients that have asked for one
        self._hungry: set[Job] = set()  # jobs that may have a task to start
        self._starved: set[Job] = set()  # jobs whose next task waits for memory
        self._nudged: set[Job] = set()
        self._running = 0  # on this machine's cores
        self._turn = 0.0  # the used seconds of the job that was served last

    def memory_share(self) -> int:
        """What one job may read ahead. It leaves room for a job that is yet to come."""
        return self._memory.budget // (len(self.jobs) + 1)

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job
        job.pool.users += 1
        self._parcels.hold(job.parcels)
        self.wake(job)

    def wake(self, job: Job) -> None:
        self._settle(job)
        if not job.over:
            job.used_seconds = max(job.used_seconds, self._turn - _MOST_CREDIT)
            self._hungry.add(job)

    def nudge(self, number: int) -> None:
        """Have a job looked at again, from within another's turn."""
        if number in self.jobs and not self.jobs[number].over:
            self._nudged.add(self.jobs[number])

    def fail(self, job: Job, fault: Refused | Lapsed) -> None:
        if not job.over:
            job.report_fault(fault)
            self._stop(job)

    def remove(self, job: Job) -> None:
        self._stop(job)
        del self.jobs[job.id]
        for worker in job.pool.workers.values():
            if job.id in worker.jobs:
                worker.jobs.remove(job.id)
                self._emit(Send(worker.routing_id, Forget(jobs=(job.id,))))
        self._parcels.release(job.parcels)
        self._pools.release(job.pool)

    def free(self, block: Block) -> None:
        self._memory.free(block, self.now)
        self.memory_freed()

    def memory_freed(self) -> None:
        self._hungry |= self._starved
        self._starved.clear()

    def dispatch(self) -> None:
        postponed = set()
        nudged, self._nudged = self._nudged, set()
        for job in sorted(nudged, key=lambda job: job.id):  # so that the same events give the same commands
            self.wake(job)
        while able := [
            job
            for job in self._hungry
            if job.pool.idle and (self._running < self._pools.size or job.pool.store)
        ]:
            job = min(able, key=lambda job: (job.used_seconds + job.running * TASK_SECONDS, job.id))
            if run := self._next_run(job):
                self._start(job, run)
                continue
            self._hungry.discard(job)
            if job.starved and not job.over:
                self._starved.add(job)
            if not job.over and (job.scope.unfinished or job.awaits_a_worker):
                postponed.add(job)
                if job.scope.unfinished:
                    self._emit(Wake())
        self._hungry |= postponed
        if self._nudged:
            self._emit(Wake())

    def reserve(self, worker: Worker, nbytes: int) -> Message:
        assert worker.assignment
        job, run, memory = worker.assignment.job, worker.assignment.run, self._memory
        if run.stage.closed:
            return Refused("", "")
        if not isinstance(run.stage, OutputStage):
            run.piece = memory.store(nbytes)
            return File(run.piece.heap.file, run.piece.size, run.piece.offset)
        if nbytes > memory.budget and run.refs is not None and len(run.refs) > 1:
            run.stage.divide(run)  # it was cut when elements were smaller
            return Refused("", "")
        if nbytes > memory.budget:
            return Refused(
                "DaemonError",
                f"an element of {job.plan.short_label} needs {nbytes:,} bytes, but the daemon's whole memory budget "
                f"is {memory.budget:,}. Use smaller batches, or raise `feedline serve --memory`.",
            )
        if run.block and run.block.size >= nbytes:
            return File(run.block.id, run.block.size)
        first = run.stage.runs[0]
        # The oldest task will need as much, and it has no block if it started before sizes were known.
        spare = nbytes if first is not run and not first.block and not first.done else 0
        if nbytes + spare - (run.block.size if run.block else 0) > memory.room and not run.stage.is_awaited(
            run
        ):
            run.least_bytes = nbytes
            return Refused("", "")
        return self._provide(worker, nbytes)

    def _provide(self, worker: Worker, nbytes: int) -> File:
        assert worker.assignment
        run = worker.assignment.run
        run.block = self._memory.provide(worker.assignment.job.client, run.block, nbytes)
        run.block.writers.add(worker.id)
        return File(run.block.id, run.block.size)

    def finish(self, worker: Worker, outcome: Done | Abandoned, allowance: int) -> None:
        job, run = self._unassign(worker, outcome)
        self.totals.tasks += isinstance(outcome, Done)
        worker.pool.idle[worker.id] = worker
        store = worker.pool.store
        if store and isinstance(outcome, Done) and outcome.piece is not None:
            run.piece = store.add(outcome.piece, outcome.size)
        if isinstance(outcome, Abandoned) or run.stage.closed:
            self._put_back(run)
            if isinstance(outcome, Abandoned) and outcome.fault:
                self.fail(job, outcome.fault)
            elif store and isinstance(outcome, Abandoned) and outcome.lost:
                if not job.over:
                    job.show(Warned("Rows between stages were lost with a Ray node."))
                self.fail(job, Lapsed(lost=True))
                self._parcels.caches.drop_lost(store, set(outcome.lost))
        else:
            worker.pool.loaded |= outcome.sources
            if run.block:
                run.block.move(State.READY)
            job.finish(run, outcome, allowance)
        self.memory_freed()  # a run that waits for memory may now be the oldest
        self.wake(job)

    def worker_lost(self, worker: Worker, status: int) -> None:
        if assignment := worker.assignment:
            job, run = self._unassign(worker, None)
            run.stage.record_crash(run)
            self._put_back(run)
            if not run.stage.closed:
                self._record_death(worker, assignment, status)
            self.memory_freed()
        for job in list(self.jobs.values()):
            job.worker_lost(worker.id)
            self.wake(job)

    def _record_death(self, worker: Worker, assignment: Assignment, status: int) -> None:
        death = Death.of(status, worker.last_words, assignment.time_out)
        job, line = (
            assignment.job,
            f"Worker {worker.pid} {death.report.splitlines()[0]} Its task will run again.",
        )
        log.warning("%s", line if line.isprintable() else repr(line))
        self.totals.worker_deaths += 1
        job.show(Warned(line))
        if status != CUT_OFF:  # that says nothing against the pipeline
            job.crashes.record_death(assignment.call, assignment.careful, death)
        if job.crashes.hopeless:
            self.fail(
                job,
                Refused("DaemonError", f"workers keep dying on this pipeline. The last one {death.report}"),
            )

    def _next_run(self, job: Job) -> Run | None:
        try:
            run = job.next_run(job.pool.idle, self._memory.room)
        except PipelineError as error:
            self.fail(job, refusal(error))
            return None
        except Exception as error:  # one job's plan must not bring down the others
            log.exception("Job %s failed.", job.id)
            self.fail(job, Refused("DaemonError", f"the daemon cannot run this pipeline: {error!r}"))
            return None
        self._settle(job)
        return None if job.over else run

    def _settle(self, job: Job) -> None:
        self._count_skips(job)
        job.settle()
        if job.scope.fault:
            self.fail(job, job.scope.fault)

    def _count_skips(self, job: Job) -> None:
        """Called before a job settles, which clears them. A shared job's are counted by its readers."""
        if job.client != NO_CLIENT:
            self.totals.skipped_elements += len(job.scope.skipped)

    def _start(self, job: Job, run: Run) -> None:
        assert run.refs is not None
        idle, stage = job.pool.idle, run.stage
        worker = idle.pop(job.choose_worker(idle) if run.worker is None else run.worker)
        worker.assignment = Assignment(job, run, stage.is_careful(run), self.now, self.now)
        worker.last_words = ""
        self._running += not job.pool.store
        job.running += 1
        self._turn = job.used_seconds
        stage.start(run, worker.id)
        if job.id not in worker.jobs:
            new = {number: self._parcels.by_id[number] for number in job.parcels - worker.parcels}
            worker.jobs.add(job.id)
            worker.parcels |= job.parcels
            self._emit(Send(worker.routing_id, Load(job.id, job.skeleton, new)))
        limits = _OVERRUN * stage.task_seconds, max(2 * stage.task_bytes, run.nbytes)
        task = Task(
            job.id,
            stage.action,
            stage.node.id,
            run.refs,
            *limits,
            run.position,
            stage.reading,
            run.cursor,
            run.skip,
            stage.parts_of(run),
            threads=job.scope.tuner.threads,
        )
        if stage.action == Action.DELIVER and run.nbytes > INLINE:
            task.block = self._provide(worker, min(run.nbytes, self._memory.budget))
        if worker.assignment.careful:
            task.careful, task.poisoned = True, job.crashes.poisoned
        self._emit(Send(worker.routing_id, task))

    def _unassign(self, worker: Worker, outcome: Done | Abandoned | None) -> tuple[Job, Run]:
        assignment, worker.assignment = worker.assignment, None
        assert assignment
        self._running -= not worker.pool.store
        assignment.job.running -= 1
        if self.timelines:
            served = assignment.job.beneficiaries()
            clients = {job.client for job in self.jobs.values() if job.scope in served}
            for client in clients & self.timelines.keys():
                self.timelines[client].record(
                    assignment.job, assignment.run, worker.pid, assignment.began, self.now, outcome
                )
        return assignment.job, assignment.run

    def _put_back(self, run: Run) -> None:
        if run.block:
            self.free(run.block)
        run.block = run.piece = None
        if not run.stage.closed:
            run.stage.put_back(run)

    def _stop(self, job: Job) -> None:
        self._count_skips(job)
        for block in job.stop():
            self.free(block)
        self._hungry.discard(job)
        self._starved.discard(job)
