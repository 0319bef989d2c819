"""A hill climb on the size of tasks and the depth of the window, and the choice between it and the other tuners."""

from itertools import cycle
from typing import Any

from feedline_engine.operators.tuning import AutotuneAlgorithm
from feedline_server.autotune.tuner import MOST_DEPTH, Adaptive, Pacer, Taken, Tuner

_TRIAL_SECONDS, _TRIAL_DELIVERIES = 0.5, 8
_GAIN = 1.03  # that a step must bring to be kept
_SHORTEST_TASK, _LONGEST_TASK = 0.005, 0.32
_STEPS = (("task_seconds", 2.0), ("depth", 2.0), ("task_seconds", 0.5))


class Climber(Adaptive):
    """Measures the present settings and one step from them in turn, so that a change of costs misleads it only once."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._steps = cycle(_STEPS)
        self._step = next(self._steps)
        self._before: float | None = None  # the setting's value, during a trial
        self._rate_before = self._seconds = 0.0
        self._elements = self._deliveries = 0

    def record_taken(self, now: float, taken: Taken) -> None:
        super().record_taken(now, taken)
        self._elements, self._deliveries = self._elements + taken.elements, self._deliveries + 1
        self._seconds += taken.worked + taken.waited
        if self._seconds >= _TRIAL_SECONDS and self._deliveries >= _TRIAL_DELIVERIES:
            self._judge(self._elements / self._seconds)
            self._seconds, self._elements, self._deliveries = 0.0, 0, 0

    def _judge(self, rate: float) -> None:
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
