"""Next-epoch prefetch: starting the job that a trainer is likely to open next."""

from collections.abc import Callable
from dataclasses import replace

from feedline_protocol import messages as m
from feedline_server.commands import Wake
from feedline_server.coordinator.pools import Pool
from feedline_server.coordinator.scheduler import Scheduler
from feedline_server.coordinator.trainer_job import TrainerJob

_MOST_SPECULATIVE_JOBS = 4  # The limit is for each client.
# A job is kept for so long while its trainer reads nothing. After a first epoch, nothing says that more will follow.
_KEPT_SECONDS, _FIRST_KEPT_SECONDS = 60.0, 3.0


class NextEpochPrefetch:
    """Starts a job for the next epoch unasked. It is speculative until the trainer opens exactly the same."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        #: The jobs that have cut their last task, with the time at which to start each one's successor.
        self._due: dict[TrainerJob, float] = {}
        #: The successors that no trainer has opened yet, with the seconds for which each is kept.
        self._speculative: dict[TrainerJob, float] = {}
        #: When each of their clients last had a job that it had asked for.
        self._last_active: dict[int, float] = {}

    def note_nearly_done(self, job: TrainerJob) -> None:
        assert job.request.next_epoch_delay is not None
        self._due[job] = self.scheduler.now + job.request.next_epoch_delay
        self.scheduler.emit(Wake(job.request.next_epoch_delay))

    def start_due(self) -> None:
        if not self._due or min(self._due.values()) > self.scheduler.now:
            return
        for job in [job for job, due in self._due.items() if due <= self.scheduler.now]:
            del self._due[job]
            if not job.failed and job.pool.users:
                self._start_successor(job)

    def _start_successor(self, job: TrainerJob) -> None:
        request = replace(job.request, position=0, operator_states={}, next_epoch_delay=None)
        request.epoch += 1
        successor = job.successor = TrainerJob(job.client, request, job.pool, job.services, job.scope.tuner)
        successor.output.speculative = True
        successor.output.before = job.output if job.id in self.scheduler.jobs else None
        self._speculative[successor] = _FIRST_KEPT_SECONDS if job.request.next_epoch_delay else _KEPT_SECONDS
        self.scheduler.add(successor)
        of_client = [other for other in self._speculative if other.client == job.client]
        for oldest in of_client[:-_MOST_SPECULATIVE_JOBS]:
            self._discard(oldest)

    def adopt(self, client: int, request: m.Open, pool: Pool) -> TrainerJob | None:
        """Return the job that has begun what is asked for. If there is none, discard those of the same plan."""
        for job in self._speculative:
            if job.client == client and job.pool is pool and not job.failed and _answers(job, request):
                del self._speculative[job]
                job.request, job.output.speculative, job.output.before = request, False, None
                self.scheduler.wake(job)
                return job
        self.forget(lambda job: job.client == client and job.request.plan == request.plan)
        return None

    def forget(self, unwanted: Callable[[TrainerJob], bool]) -> None:
        self._due = {job: due for job, due in self._due.items() if not unwanted(job)}
        for job in list(filter(unwanted, self._speculative)):
            self._discard(job)

    def expire(self) -> None:
        """Discard the speculative jobs of trainers that have read nothing for too long."""
        now, kept_for = self.scheduler.now, self._speculative
        reading = {job.client for job in self.scheduler.jobs.values() if job not in kept_for}
        self._last_active = {job.client: self._last_active.get(job.client, now) for job in kept_for}
        self._last_active |= dict.fromkeys(reading, now)
        self.forget(lambda job: job in kept_for and now - self._last_active[job.client] > kept_for[job])

    def _discard(self, job: TrainerJob) -> None:
        del self._speculative[job]
        job.close(self.scheduler)


def _answers(job: TrainerJob, request: m.Open) -> bool:
    """Whether a speculative job makes exactly what the request asks for."""
    if request.next_epoch_delay is None:
        return False
    return request == replace(
        job.request, environment=request.environment, next_epoch_delay=request.next_epoch_delay
    )
