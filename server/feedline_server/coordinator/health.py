"""Workers that are stuck, silent, leaking, slow to start, or busy for nobody."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from feedline_protocol.messages import Alive, Stuck, Warned
from feedline_server.commands import Command, DumpStack, Kill
from feedline_server.coordinator.pools import Pools, Worker
from feedline_server.coordinator.scheduler import Assignment, Scheduler
from feedline_server.patience import BEAT_SECONDS

log = logging.getLogger("feedline")

_ORPHAN_SECONDS = 1.0  # that a task may go on after its job has closed
_START_SECONDS = 120.0
_SILENCE_GRACE = 3 * BEAT_SECONDS
_LEAST_LEAK, _MOST_LEAK = 128 << 20, 512 << 20


@dataclass
class Health:
    pools: Pools
    scheduler: Scheduler
    budget: int
    emit: Callable[[Command], None]

    def hear(self, worker: Worker, assignment: Assignment, message: Alive | Stuck) -> None:
        assignment.heard = self.scheduler.now
        if isinstance(message, Alive):
            assignment.loading = message.loading
        elif message.timed_out:
            self._time_out(worker, assignment, message.text)
        else:
            self._warn(
                assignment, f"{message.text}\nOptions(element_timeout=seconds) makes such a call an error."
            )

    def after_task(self, worker: Worker, leaked: int) -> None:
        """Replace a worker that has grown, unless that would lose a cursor's place."""
        limit = min(max(self.budget // self.pools.size, _LEAST_LEAK), _MOST_LEAK)
        if leaked > limit and not any(job.needs(worker.id) for job in self.scheduler.jobs.values()):
            log.warning(
                "Worker %s has grown by %d MB and is replaced. A function may leak.", worker.pid, leaked >> 20
            )
            worker.pool.idle.pop(worker.id, None)
            self.emit(Kill(worker.id))

    def tick(self) -> None:
        now = self.scheduler.now
        for worker in self.pools.workers.values():
            if not worker.ready:
                worker.first_seen = worker.first_seen or now
                if now - worker.first_seen > _START_SECONDS:
                    worker.last_words, worker.hung_at_start = (
                        f"It was not ready after {_START_SECONDS:.0f} s.",
                        True,
                    )
                    self.emit(Kill(worker.id))
            elif (assignment := worker.assignment) and assignment.run.stage.closed:
                assignment.orphaned_at = assignment.orphaned_at or now
                if now - assignment.orphaned_at >= _ORPHAN_SECONDS:
                    self.emit(Kill(worker.id))
            elif assignment:
                self._check_silence(worker, assignment, now - assignment.heard)

    def _check_silence(self, worker: Worker, assignment: Assignment, silence: float) -> None:
        patience, operator = assignment.job.patience, assignment.run.stage.node.label
        text = (
            f"{operator} has kept its worker from answering for {silence:.0f} s: in native code, or stopped."
        )
        overdue = silence > patience.timeout + _SILENCE_GRACE and not assignment.loading
        if overdue and assignment.stack_asked:
            self._time_out(worker, assignment, f"{text}\n{worker.last_words}")
        elif overdue or (silence > patience.warning + _SILENCE_GRACE and not assignment.stack_asked):
            assignment.stack_asked = True
            self.emit(DumpStack(worker.id))
            self._warn(assignment, f"{text} Its stack follows on stderr.")

    def _time_out(self, worker: Worker, assignment: Assignment, text: str) -> None:
        limit = assignment.job.patience.timeout
        assignment.time_out = f"timed out: it was ended past element_timeout={limit:g}. {text}".rstrip()
        self.emit(Kill(worker.id))

    def _warn(self, assignment: Assignment, text: str) -> None:
        log.warning("%r", text)
        assignment.job.show(Warned(text))
