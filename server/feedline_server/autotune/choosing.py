"""Which tuner a job's options ask for."""

from typing import Any

from feedline_protocol.algorithms import AutotuneAlgorithm
from feedline_server.autotune.climbing import Climber
from feedline_server.autotune.tuner import Pacer, Tuner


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
