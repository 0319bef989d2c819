"""Prefetching into the next epoch: a job for it starts unasked, and waits for the trainer to open the same."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from feedline_protocol.messages import Open
from feedline_server.commands import Command, Wake
from feedline_server.coordinator.pools import Pool
from feedline_server.coordinator.scheduler import Scheduler
from feedline_server.coordinator.trainer_job import TrainerJob

_MOST_FOR_A_CLIENT = 4
# How long a guess is kept while its trainer reads nothing. After a first epoch, nothing says that more will follow.
_KEPT_SECONDS, _FIRST_KEPT_SECONDS = 60.0, 3.0


@dataclass
class NextEpochPrefetch:
    scheduler: Scheduler
    emit: Callable[[Command], None]
    #: Jobs that have cut their last task.
    _due: dict[TrainerJob, float] = field(default_factory=dict)
    #: Their successors, and how long each is kept.
    _started: dict[TrainerJob, float] = field(default_factory=dict)
    #: When each one's client last had a job of its own.
    _active: dict[int, float] = field(default_factory=dict)

    def note_nearly_done(self, job: TrainerJob) -> None:
        assert job.request.next_epoch_delay is not None
        self._due[job] = self.scheduler.now + job.request.next_epoch_delay
        self.emit(Wake(job.request.next_epoch_delay))

    def start_due(self) -> None:
        if not self._due or min(self._due.values()) > self.scheduler.now:
            return
        for job in [job for job, due in self._due.items() if due <= self.scheduler.now]:
            del self._due[job]
            if job.failed or not job.pool.users:
                continue
            request = replace(
                job.request,
                epoch=job.request.epoch + 1,
                position=0,
                operator_states={},
                next_epoch_delay=None,
            )
            job.successor = successor = TrainerJob(
                job.client, request, job.pool, job.services, job.scope.tuner
            )
            successor.output.speculative = True
            successor.output.before = job.output if job.id in self.scheduler.jobs else None
            self._started[successor] = _FIRST_KEPT_SECONDS if job.request.next_epoch_delay else _KEPT_SECONDS
            self.scheduler.add(successor)
            guesses = [other for other in self._started if other.client == job.client]
            for oldest in guesses[:-_MOST_FOR_A_CLIENT]:
                self._discard(oldest)

    def adopt(self, client: int, request: Open, pool: Pool) -> TrainerJob | None:
        """Return the job that has begun what is asked for. Any other for the same plan was a wrong guess."""
        if request.next_epoch_delay is None:
            return None
        for job in self._started:
            guessed = replace(
                job.request, environment=request.environment, next_epoch_delay=request.next_epoch_delay
            )
            if job.client == client and job.pool is pool and guessed == request and not job.failed:
                del self._started[job]
                job.request, job.output.speculative, job.output.before = request, False, None
                self.scheduler.wake(job)
                return job
        self.forget(lambda job: job.client == client and job.skeleton == request.plan)
        return None

    def forget(self, needless: Callable[[TrainerJob], bool]) -> None:
        self._due = {job: due for job, due in self._due.items() if not needless(job)}
        for job in list(filter(needless, self._started)):
            self._discard(job)

    def expire(self) -> None:
        now, started = self.scheduler.now, self._started
        reading = {job.client for job in self.scheduler.jobs.values() if job not in started}
        self._active = {job.client: self._active.get(job.client, now) for job in started} | dict.fromkeys(
            reading, now
        )
        self.forget(lambda job: job in started and now - self._active[job.client] > started[job])

    def _discard(self, job: TrainerJob) -> None:
        del self._started[job]
        for block in job.untaken_blocks():
            self.scheduler.free(block)
        self.scheduler.remove(job)
