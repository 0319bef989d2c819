"""A job's settings, and the tuners that choose them: by the trainer's pace, or by a hill climb."""

from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import cycle
from math import ceil
from typing import Any, NamedTuple

from feedline_engine.operators.tuning import AutotuneAlgorithm
from feedline_server.autotune.estimates import TASK_SECONDS, Pace, TaskSizer

MOST_DEPTH = 512

# On a very large machine, tasks are longer, so that the coordinator keeps most of its core spare.
_MOST_TASKS_A_SECOND = 3200
_DELIVERY_SECONDS = 0.1  # One task's results should last the trainer no longer than this.
_MOST_SPARE_SECONDS = 2.0
# The trainer must go for so many seconds without a wait before anything is given back.
_FIRST_CALM, _LONGEST_CALM = 2.0, 64.0
_HEADROOM = 2  # A stage keeps this many times the workers that it has been using.
_CHOICES_KEPT = 32
# A trainer that does little but wait is best served by fewer, longer tasks.
_STARVED_SHARE, _STARVED_SECONDS, _STARVED_TASK_SECONDS = 0.8, 1.0, 0.1
# The rest is for the hill climb.
_TRIAL_SECONDS, _TRIAL_DELIVERIES = 0.5, 8
_GAIN = 1.03  # A step is kept if it raises the rate by this factor.
_SHORTEST_TASK, _LONGEST_TASK = 0.005, 0.32
_STEPS = (("task_seconds", 2.0), ("depth", 2.0), ("task_seconds", 0.5))


class Taken(NamedTuple):
    """The trainer has taken one or more deliveries."""

    elements: int  # It has finished with so many elements of earlier deliveries.
    worked: float  # It spent so many seconds on them.
    waited: float
    ready: int  # So many deliveries are left.
    deliveries: int = 1


@dataclass
class StageTuning:
    name: str
    sizer: TaskSizer
    workers: int
    busy_seconds: float = 0.0  # since the last review


class Tuner:
    """Fixed settings, as with `autotune.enabled=False`. Subclasses move them."""

    def __init__(self, workers: int) -> None:
        self.most_workers = workers
        self.depth = workers  # So many tasks may be running or finished ahead of the trainer.
        self.inner_depth = workers  # This is the limit for an earlier stage.
        self.stalled_depth = workers  # This is the limit while a stage's oldest task holds up the rest.
        self.task_seconds = self._usual_task_seconds = max(TASK_SECONDS, workers / _MOST_TASKS_A_SECOND)
        self.pace = Pace()
        #: These outlive a stage, which `repeat` makes anew for each pass, and an epoch.
        self.stages: dict[Hashable, StageTuning] = {}
        #: Shared computations use these too, as each of their passes has a tuner of its own.
        self.sizers: defaultdict[Hashable, TaskSizer] = defaultdict(TaskSizer)
        self.threads: dict[int, int] = {}  # by node, as the workers last found them
        self.choices: deque[dict[str, Any]] = deque(maxlen=_CHOICES_KEPT)

    def stage(self, key: Hashable, name: str) -> StageTuning:
        if key not in self.stages:
            self.stages[key] = StageTuning(name, self.sizers[key], self.most_workers)
        return self.stages[key]

    def most_in_a_delivery(self) -> int | None:
        return None

    def record_full(self, now: float) -> None:
        """Note that a worker was free, but the window was full."""

    def record_taken(self, now: float, taken: Taken) -> None:
        self.pace.record(taken.elements, taken.worked, taken.waited)

    def record_threads(self, node: int, name: str, threads: int) -> None:
        if threads != (before := self.threads.get(node, 1)):
            self.threads[node] = threads
            why = "it waits more than it computes" if threads > before else "it now computes most of the time"
            self.note(f"threads of {name}", threads, why)

    def note(self, setting: str, value: Any, reason: str) -> None:
        if self.choices and (self.choices[-1]["setting"], self.choices[-1]["reason"]) == (setting, reason):
            self.choices.pop()
        self.choices.append({"setting": setting, "value": value, "reason": reason})


class Adaptive(Tuner):
    """Deepens the window by as much as would have spared the trainer its waits."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self.depth = self.inner_depth = workers + 2
        self.stalled_depth = 16 * workers + 32
        self._full_since: float | None = None
        self._spare = 0.0  # Workers have been idle for so many seconds, less those that waits have used up.
        self.note("depth", self.depth, "a task for each worker, and two more")

    def record_full(self, now: float) -> None:
        if self._full_since is None:
            self._full_since = now

    def record_taken(self, now: float, taken: Taken) -> None:
        super().record_taken(now, taken)
        if self._full_since is not None:
            self._spare = min(_MOST_SPARE_SECONDS, self._spare + now - self._full_since)
            self._full_since = None
        if taken.waited and self._spare > 0:
            self._spare -= taken.waited
            missing = 1 + ceil(taken.waited / max(taken.worked, self.task_seconds))
            self.depth = min(max(MOST_DEPTH, self.stalled_depth), self.depth + missing)
            reason = "the trainer waited after workers had been idle: a burst, or a slow element"
            self.note("depth", self.depth, reason)


class Pacer(Adaptive):
    """Also gives back the workers and memory that a slow trainer does not need, until it next waits."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._calm_seconds = _FIRST_CALM
        self._calm_since: float | None = None
        self._takes, self._fewest_ready, self._gave_back = 0, MOST_DEPTH, False

    def most_in_a_delivery(self) -> int | None:
        return None if (demand := self.pace.demand) is None else max(1, int(demand * _DELIVERY_SECONDS))

    def record_taken(self, now: float, taken: Taken) -> None:
        super().record_taken(now, taken)
        self._takes += taken.deliveries
        self._fewest_ready = min(self._fewest_ready, taken.ready)
        self._choose_task_seconds()
        if taken.waited and self._gave_back:
            self._take_back()
        if taken.waited or self._calm_since is None:
            self._start_calm(now)
        elif now - self._calm_since >= self._calm_seconds and self._takes >= 2 * self.depth:
            self._give_back(now - self._calm_since)
            self._start_calm(now)

    def _choose_task_seconds(self) -> None:
        starved = self.pace.waited > _STARVED_SECONDS and self.pace.wait_share() > _STARVED_SHARE
        seconds = max(self._usual_task_seconds, _STARVED_TASK_SECONDS if starved else 0)
        if seconds != self.task_seconds:
            self.task_seconds = seconds
            why = "the trainer does little but wait" if starved else "the trainer has work of its own"
            self.note("task_seconds", seconds, why)

    def _start_calm(self, now: float) -> None:
        self._calm_since, self._takes, self._fewest_ready = now, 0, MOST_DEPTH
        for stage in self.stages.values():
            stage.busy_seconds = 0.0

    def _give_back(self, seconds: float) -> None:
        reason = "the trainer is the slow one"
        for stage in self.stages.values():
            workers = min(self.most_workers, max(1, ceil(_HEADROOM * stage.busy_seconds / seconds)))
            if workers != stage.workers:
                stage.workers, self._gave_back = workers, True
                self.note(f"workers of {stage.name}", workers, reason)
        least = 1 + max((stage.workers for stage in self.stages.values()), default=1)
        if (depth := max(least, self.depth - self._fewest_ready // 2)) < self.depth:
            self.depth, self.inner_depth, self._gave_back = depth, min(depth, self.inner_depth), True
            self.note("depth", depth, reason)

    def _take_back(self) -> None:
        self._gave_back, self._calm_seconds = False, min(_LONGEST_CALM, 2 * self._calm_seconds)
        self.inner_depth = self.most_workers + 2
        self.depth = max(self.depth, self.inner_depth)
        for stage in self.stages.values():
            stage.workers = self.most_workers
        self.note("workers", self.most_workers, "the trainer waited")


class Climber(Adaptive):
    """Climbs on task size and depth. It measures anew before each step, so a change of costs misleads it only once."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._steps = cycle(_STEPS)
        self._step = next(self._steps)
        self._before: float | None = None  # the setting's value, during a trial
        self._rate_before = self._seconds = 0.0
        self._elements = self._deliveries = 0

    def record_taken(self, now: float, taken: Taken) -> None:
        super().record_taken(now, taken)
        self._elements += taken.elements
        self._deliveries += taken.deliveries
        self._seconds += taken.worked + taken.waited
        if self._seconds >= _TRIAL_SECONDS and self._deliveries >= _TRIAL_DELIVERIES:
            self._end_trial(self._elements / self._seconds)
            self._seconds, self._elements, self._deliveries = 0.0, 0, 0

    def _end_trial(self, rate: float) -> None:
        setting, factor = self._step
        value = getattr(self, setting)
        if self._before is None:
            self._before, self._rate_before = value, rate
            self._set(setting, value * factor)
            return
        if rate >= _GAIN * self._rate_before and value != self._before:
            self.note(setting, value, f"it raised the rate by {rate / self._rate_before - 1:.0%}")
        else:
            self._set(setting, self._before)
            self._step = next(self._steps)
        self._before = None

    def _set(self, setting: str, value: float) -> None:
        if setting == "depth":
            self.depth = min(int(value), max(MOST_DEPTH, self.stalled_depth))
        else:
            self.task_seconds = min(max(value, _SHORTEST_TASK), _LONGEST_TASK)


def tuner_for(options: dict[str, Any], workers: int) -> Tuner:
    if not options.get("autotune.enabled", True):
        tuner = Tuner(workers)
        tuner.note("depth", tuner.depth, "autotune.enabled is false")
        return tuner
    asked = AutotuneAlgorithm(options.get("autotune.autotune_algorithm", AutotuneAlgorithm.DEFAULT))
    tuner = Pacer(workers) if asked.runs_as is AutotuneAlgorithm.DEFAULT else Climber(workers)
    if asked.runs_as is not asked:
        tuner.note("algorithm", asked.runs_as.name, f"it is the nearest to {asked.name}")
    return tuner
