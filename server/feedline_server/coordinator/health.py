"""Handling workers that are dead, stuck, silent, leaking, slow to start, or busy for a job that has closed."""

import logging
from math import inf

from feedline_engine.process.crashes import LOST_WITH_NODE, Death, describe_exit, users_stack
from feedline_engine.runtime import users_operators
from feedline_protocol.messages import Alive, Refused, Stuck, Warned
from feedline_server.commands import HEARTBEAT_SECONDS, DumpStack, Kill, Reply
from feedline_server.coordinator.assignment import Assignment
from feedline_server.coordinator.pools import Pool, Worker
from feedline_server.coordinator.scheduler import Scheduler

log = logging.getLogger("feedline")

_ORPHAN_SECONDS = 1.0  # A task may go on for so long after its job has closed.
# A task that has run for so long no longer keeps a core from another job.
_OVERDUE_SECONDS, _OVERDUE_IMPORT_SECONDS = 2.0, 30.0
_WORKER_START_SECONDS = 120.0
_DRIVER_START_SECONDS = 50.0  # This must be less than a trainer waits for a reply.
_SILENCE_GRACE = 3 * HEARTBEAT_SECONDS
_ANSWER_SECONDS = 1.0  # A signalled worker has so long to name its call.
_LEAST_LEAK, _MOST_LEAK = 128 << 20, 512 << 20
_REPLAY_FACTOR = 4  # A worker that has cursors may leak this many times as much.
_SPARE_SECONDS = 60.0  # Spare workers are kept for so long after the last overdue task.


class Health:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._pools, self._emit = scheduler, scheduler.pools, scheduler.emit
        self._last_overdue = 0.0

    def from_watchdog(self, assignment: Assignment, message: Alive | Stuck) -> None:
        assignment.heard_at = self._scheduler.now
        if isinstance(message, Alive):
            assignment.loading = message.loading
        else:
            self._report_stuck(assignment, message.text, message.timed_out)

    def worker_lost(self, worker: Worker, status: int) -> None:
        """Replace a worker that has died, and have its task and its cursors run again."""
        can_start = self._pools.remove(worker, status)
        if assignment := self._scheduler.assignments.get(worker):
            self._scheduler.take_back(worker)
            if not assignment.planned.stage.closed:
                self._record_death(assignment, status)
        for job in list(self._scheduler.jobs.values()):
            job.worker_lost(worker.id)
            self._scheduler.wake(job)
        if not can_start:
            text = f"a worker {describe_exit(status)} as it started, with {worker.pool.launch.python}."
            log.error("%s\n%s", text, worker.stderr_tail)
            self._fail_pool(worker.pool, Refused("DaemonError", f"{text}\n{worker.stderr_tail}".rstrip()))

    def driver_lost(self, driver: Worker, status: int) -> None:
        """Start another Ray driver if a job needs it, or fail the pool if this one never joined Ray."""
        pool = driver.pool
        assert pool.launch.cluster
        reason = driver.stderr_tail.strip() or f"The Ray driver {describe_exit(status)}."
        if not driver.ready:
            text = f"cannot use the Ray at {pool.launch.cluster.address}. {reason}"
            self._fail_pool(pool, Refused("DaemonError", text))
        elif any(job.pool is pool and not job.over for job in self._scheduler.jobs.values()):
            log.warning("Lost the Ray driver, and starting another: %r", reason)
            self._pools.resize(pool, 0)

    def check_leak(self, worker: Worker, leaked: int) -> None:
        """Replace a worker that has grown too much.

        Its cursors must then be replayed, so a worker that holds any may grow more. That allowance doubles each
        time: the growth may be a cursor's own state, which the replay brings back.
        """
        limit = min(max(self._scheduler.memory.budget // self._pools.size, _LEAST_LEAK), _MOST_LEAK)
        if leaked <= limit:
            return
        jobs = [job for job in self._scheduler.jobs.values() if job.id in worker.jobs and not job.over]
        with_cursors = [job for job in jobs if job.needs(worker.id)]
        if any(leaked <= limit * _REPLAY_FACTOR << job.leak_replays for job in with_cursors):
            return
        for job in with_cursors:
            job.leak_replays += 1
        text = f"Worker {worker.pid} has grown by {leaked >> 20} MB and is replaced. A function may leak."
        log.warning("%s", text)
        for job in jobs:
            job.show(Warned(text))
        self._kill(worker)

    def tick(self) -> None:
        now = self._scheduler.now
        for worker in (*self._pools.workers.values(), *self._pools.drivers.values()):
            assignment = self._scheduler.assignments.get(worker)
            if not worker.ready:
                self._check_start(worker, now)
            elif assignment and assignment.planned.stage.closed:
                assignment.orphaned_at = assignment.orphaned_at or now
                if now - assignment.orphaned_at >= _ORPHAN_SECONDS:
                    self._kill(worker)
            elif assignment:
                self._check_silence(assignment, now)
                self._check_overdue(assignment, now)
        self._scheduler.replace_overdue()
        if now - self._last_overdue > _SPARE_SECONDS:
            self._retire_spares()

    def _retire_spares(self) -> None:
        """End the workers that stood in for hung ones. One that is busy, or has a cursor, waits for a later tick."""
        for pool in (pool for pool in self._pools.pools if pool.spares):
            jobs = [job for job in self._scheduler.jobs.values() if job.pool is pool]
            free = [worker for worker in pool.idle.values() if not any(job.needs(worker.id) for job in jobs)]
            for worker in free[: pool.spares]:
                pool.spares -= 1
                self._kill(worker)

    def _check_overdue(self, assignment: Assignment, now: float) -> None:
        if now - assignment.began > (_OVERDUE_IMPORT_SECONDS if assignment.loading else _OVERDUE_SECONDS):
            self._scheduler.note_overdue(assignment.worker)
            self._last_overdue = now
        if now - assignment.began > assignment.job.call_limits.warning:
            self._scheduler.move_cursors(assignment.worker)

    def _kill(self, worker: Worker) -> None:
        worker.being_killed = True
        worker.pool.idle.pop(worker.id, None)
        self._emit(Kill(worker.id))

    def _record_death(self, assignment: Assignment, status: int) -> None:
        worker, job = assignment.worker, assignment.job
        death = Death.of(status, worker.stderr_tail, assignment.timeout_report)
        line = f"Worker {worker.pid} {death.report.splitlines()[0]} Its task will run again."
        log.warning("%s", line if line.isprintable() else repr(line))
        self._scheduler.totals.worker_deaths += 1
        job.show(Warned(line))
        if status != LOST_WITH_NODE:  # A lost Ray node is not the pipeline's fault.
            job.crashes.record_death(assignment.call, assignment.announces_calls, death)
        if job.crashes.has_too_many_deaths:
            text = f"workers keep dying on this pipeline. The last one {death.report}"
            self._scheduler.fail(job, Refused("DaemonError", text))

    def _fail_pool(self, pool: Pool, fault: Refused) -> None:
        while pool.held_opens:
            event = pool.held_opens.pop()
            self._emit(Reply(event.client, event.request, fault))
        for job in self._scheduler.jobs.values():
            if job.pool is pool:
                self._scheduler.fail(job, fault)

    def _check_start(self, worker: Worker, now: float) -> None:
        worker.first_seen = worker.first_seen or now
        limit = _DRIVER_START_SECONDS if worker is worker.pool.driver else _WORKER_START_SECONDS
        if now - worker.first_seen > limit and not worker.being_killed:
            worker.stderr_tail = f"{worker.stderr_tail}\nIt was not ready after {limit:.0f} s.".lstrip()
            self._kill(worker)

    def _check_silence(self, assignment: Assignment, now: float) -> None:
        """Signal a worker whose watchdog has gone silent, and report it if that brings no answer either."""
        limits, asked = assignment.job.call_limits, assignment.stack_asked_at
        silence = now - assignment.heard_at
        overdue = silence > limits.timeout + _SILENCE_GRACE and not assignment.loading
        if asked is not None and assignment.awaits_stack:
            if now - asked >= _ANSWER_SECONDS:
                assignment.awaits_stack = False
                if assignment.heard_at < asked:  # Otherwise its watchdog has named the call.
                    self._report_stuck(assignment, _describe_silence(assignment, silence), overdue)
        elif overdue or (asked is None and silence > limits.warning + _SILENCE_GRACE):
            assignment.awaits_stack, assignment.stack_asked_at = True, now
            assignment.worker.stderr_tail = ""
            self._emit(DumpStack(assignment.worker.id))

    def _report_stuck(self, assignment: Assignment, text: str, timed_out: bool) -> None:
        timeout = assignment.job.call_limits.timeout
        if timed_out:
            if assignment.timeout_report is None:
                assignment.timeout_report = f"timed out, past element_timeout={timeout:g}.\n{text}"
            self._kill(assignment.worker)
        else:
            if timeout == inf and not assignment.loading:
                text += "\nOptions(element_timeout=seconds) makes such a call an error."
            log.warning("%r", text)
            assignment.job.show(Warned(text))


def _describe_silence(assignment: Assignment, silence: float) -> str:
    last = assignment.planned.stage.node
    suspects = " or ".join(node.label for node in users_operators(last) or [last])
    text = f"{suspects} has kept its worker from answering for {silence:.0f} s"
    if stack := users_stack(assignment.worker.stderr_tail):
        return f"{text}, in native code, here:\n{stack}"
    return f"{text}, or the worker is stopped."
