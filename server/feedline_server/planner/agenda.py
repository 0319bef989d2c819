"""Which of a job's stages may have a task to start, and how its read-ahead is divided among them.

A mixture may have thousands of stages. Neither a task's cost nor the memory that is read ahead may grow with them.
"""

from collections import defaultdict
from collections.abc import Hashable
from heapq import heappop, heappush
from itertools import count
from typing import Generic, Protocol, TypeVar

FEW_STAGES = 4  # Up to so many stages each read ahead in full. More stages share that total between them.
_HALF_LIFE_TASKS = 4096


class Listed(Protocol):
    closed: bool
    #: The stage nearest to the trainer has the highest, and goes first.
    urgency: int


Entry = TypeVar("Entry", bound=Listed)


class Agenda(Generic[Entry]):
    def __init__(self) -> None:
        #: The stage that is being asked for a task, and whether it must be asked again without being added.
        self.asking: Entry | None = None
        self.ask_again = False
        self._queue: list[tuple[int, int, Entry]] = []
        self._queued: set[Entry] = set()
        self._turns = count()
        self._seconds: defaultdict[Hashable, float] = defaultdict(float)
        self._total_seconds, self._tasks = 0.0, 0

    def add(self, stage: Entry | None) -> None:
        """Note that something has changed for a stage."""
        if stage is not None and stage not in self._queued and not stage.closed:
            self._queued.add(stage)
            heappush(self._queue, (-stage.urgency, next(self._turns), stage))

    def pop(self) -> Entry | None:
        while self._queue:
            _, _, stage = heappop(self._queue)
            self._queued.remove(stage)
            if not stage.closed:
                return stage
        return None

    def record(self, key: Hashable, seconds: float) -> None:
        """Take in a finished task of the stages with this key."""
        self._seconds[key] += seconds
        self._total_seconds, self._tasks = self._total_seconds + seconds, self._tasks + 1
        if not self._tasks % _HALF_LIFE_TASKS:
            self._total_seconds /= 2
            for other in self._seconds:
                self._seconds[other] /= 2

    def share(self, key: Hashable, stages: int) -> float:
        """Return a stage's share of the read-ahead. Half is divided evenly, and half by the work that each has had."""
        even = 1 / stages
        by_work = self._seconds[key] / self._total_seconds if self._total_seconds else even
        return (even + by_work) / 2
