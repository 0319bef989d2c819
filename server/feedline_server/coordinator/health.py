"""Workers that are dead, stuck, silent, leaking, slow to start, or busy for nobody."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from weakref import WeakKeyDictionary

from feedline_engine.process.crashes import CUT_OFF, Death, describe_exit, users_stack
from feedline_engine.runtime import users_operators
from feedline_protocol.messages import Alive, Refused, Stuck, Warned
from feedline_server.commands import Command, DumpStack, Kill
from feedline_server.coordinator.assignment import Assignment
from feedline_server.coordinator.job import Job
from feedline_server.coordinator.pools import Pools, Worker
from feedline_server.coordinator.scheduler import Scheduler
from feedline_server.timeouts import BEAT_SECONDS

log = logging.getLogger("feedline")

_ORPHAN_SECONDS = 1.0  # that a task may go on after its job has closed
_START_SECONDS = 120.0
_SILENCE_GRACE = 3 * BEAT_SECONDS
_ANSWER_SECONDS = 1.0  # for a signalled worker to name its call
_LEAST_LEAK, _MOST_LEAK = 128 << 20, 512 << 20
_REPLAY_FACTOR = 4  # times the limit, for a worker whose cursors must be replayed


@dataclass
class Health:
    pools: Pools
    scheduler: Scheduler
    budget: int
    emit: Callable[[Command], None]
    _asked_at: WeakKeyDictionary[Assignment, float] = field(default_factory=WeakKeyDictionary)
    _replays: WeakKeyDictionary[Job, int] = field(default_factory=WeakKeyDictionary)

    def handle_event(self, worker: Worker, assignment: Assignment, message: Alive | Stuck) -> None:
        assignment.heard = self.scheduler.now
        if isinstance(message, Alive):
            assignment.loading = message.loading
        elif message.timed_out:
            self._time_out(worker, assignment, message.text)
        else:
            self._warn(assignment, message.text)

    def bury(self, worker: Worker, status: int) -> None:
        """Replace a worker that has died, and have its task and its cursors run again."""
        can_start = self.pools.remove(worker, status)
        if assignment := worker.assignment:
            self.scheduler.take_back(worker)
            if not assignment.run.stage.closed:
                self._record_death(worker, assignment, status)
        for job in list(self.scheduler.jobs.values()):
            job.worker_lost(worker.id)
            self.scheduler.wake(job)
        if not can_start:
            self._fail_pool(worker, status)

    def after_task(self, worker: Worker, leaked: int) -> None:
        """Replace a worker that has grown.

        Its cursors must then be replayed, so one that holds any may grow more. That allowance doubles each
        time: the growth may be a cursor's own state, which the replay brings back.
        """
        limit = min(max(self.budget // self.pools.size, _LEAST_LEAK), _MOST_LEAK)
        if leaked <= limit:
            return
        jobs = [job for job in self.scheduler.jobs.values() if job.id in worker.jobs and not job.over]
        tied = [job for job in jobs if job.needs(worker.id)]
        if any(leaked <= limit * _REPLAY_FACTOR << self._replays.get(job, 0) for job in tied):
            return
        for job in tied:
            self._replays[job] = self._replays.get(job, 0) + 1
        text = f"Worker {worker.pid} has grown by {leaked >> 20} MB and is replaced. A function may leak."
        log.warning("%s", text)
        for job in jobs:
            job.show(Warned(text))
        self._kill(worker)

    def tick(self) -> None:
        now = self.scheduler.now
        for worker in self.pools.workers.values():
            if not worker.ready:
                worker.first_seen = worker.first_seen or now
                if now - worker.first_seen > _START_SECONDS:
                    worker.last_words = f"It was not ready after {_START_SECONDS:.0f} s."
                    worker.hung_at_start = True
                    self._kill(worker)
            elif (assignment := worker.assignment) and assignment.run.stage.closed:
                assignment.orphaned_at = assignment.orphaned_at or now
                if now - assignment.orphaned_at >= _ORPHAN_SECONDS:
                    self._kill(worker)
            elif assignment:
                self._check_silence(worker, assignment, now - assignment.heard)

    def _kill(self, worker: Worker) -> None:
        worker.doomed = True
        worker.pool.idle.pop(worker.id, None)
        self.emit(Kill(worker.id))

    def _record_death(self, worker: Worker, assignment: Assignment, status: int) -> None:
        death, job = Death.of(status, worker.last_words, assignment.time_out), assignment.job
        line = f"Worker {worker.pid} {death.report.splitlines()[0]} Its task will run again."
        log.warning("%s", line if line.isprintable() else repr(line))
        self.scheduler.totals.worker_deaths += 1
        job.show(Warned(line))
        if status != CUT_OFF:  # that says nothing against the pipeline
            job.crashes.record_death(assignment.call, assignment.careful, death)
        if job.crashes.hopeless:
            text = f"workers keep dying on this pipeline. The last one {death.report}"
            self.scheduler.fail(job, Refused("DaemonError", text))

    def _fail_pool(self, worker: Worker, status: int) -> None:
        text = f"a worker {describe_exit(status)} as it started, with {worker.pool.launch.python}."
        log.error("%s\n%s", text, worker.last_words)
        for job in self.scheduler.jobs.values():
            if job.pool is worker.pool:
                self.scheduler.fail(job, Refused("DaemonError", f"{text}\n{worker.last_words}".rstrip()))

    def _check_silence(self, worker: Worker, assignment: Assignment, silence: float) -> None:
        timeouts, now, asked = assignment.job.timeouts, self.scheduler.now, self._asked_at.get(assignment)
        overdue = silence > timeouts.timeout + _SILENCE_GRACE and not assignment.loading
        if asked is not None and assignment.stack_asked:
            if now - asked < _ANSWER_SECONDS:
                return
            assignment.stack_asked = False
            if assignment.heard < asked:  # else its watchdog has named the call
                text = _describe_silence(worker, assignment, silence)
                if overdue:
                    self._time_out(worker, assignment, text)
                else:
                    self._warn(assignment, text)
        elif overdue or (asked is None and silence > timeouts.warning + _SILENCE_GRACE):
            assignment.stack_asked, self._asked_at[assignment], worker.last_words = True, now, ""
            self.emit(DumpStack(worker.id))

    def _time_out(self, worker: Worker, assignment: Assignment, text: str) -> None:
        if assignment.time_out is None:
            limit = assignment.job.timeouts.timeout
            assignment.time_out = f"timed out, past element_timeout={limit:g}.\n{text}"
        self._kill(worker)

    def _warn(self, assignment: Assignment, text: str) -> None:
        if assignment.job.timeouts.timeout == inf and not assignment.loading:
            text += "\nOptions(element_timeout=seconds) makes such a call an error."
        log.warning("%r", text)
        assignment.job.show(Warned(text))


def _describe_silence(worker: Worker, assignment: Assignment, silence: float) -> str:
    last = assignment.run.stage.node
    suspects = " or ".join(node.label for node in users_operators(last) or [last])
    text = f"{suspects} has kept its worker from answering for {silence:.0f} s"
    if stack := users_stack(worker.last_words):
        return f"{text}, in native code, here:\n{stack}"
    return f"{text}, or the worker is stopped."
