"""Whose turn it is: of the jobs that may have a task to start, the one that has had least of the workers."""

from bisect import bisect_left, insort
from collections.abc import Iterable

from feedline_server.autotune.sizing import TASK_SECONDS
from feedline_server.coordinator.job import Job
from feedline_server.coordinator.pools import Pool

_MOST_CREDIT = 0.1  # seconds of turns that a job can save up while it rests

_Place = tuple[float, int, Job]


class Turns:
    def __init__(self) -> None:
        self._queues: dict[Pool, list[_Place]] = {}  # each sorted, and never empty
        self._places: dict[Job, _Place] = {}
        self._served = 0.0  # the used seconds of the job that was served last

    def join(self, job: Job) -> None:
        """Queue a job, or move it to the place that its use of workers now gives it."""
        job.used_seconds = max(job.used_seconds, self._served - _MOST_CREDIT)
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
        """The next job that has an idle worker. One on Ray needs none of this machine's cores."""
        best = None
        for pool, queue in self._queues.items():
            if pool.idle and (cores_free or pool.store) and (best is None or queue[0] < best):
                best = queue[0]
        return best[2] if best else None

    def note_served(self, job: Job) -> None:
        self._served = job.used_seconds
        self.join(job)

    def waiting_pools(self) -> Iterable[Pool]:
        """Those with a job that may have a task to start."""
        return self._queues.keys()
