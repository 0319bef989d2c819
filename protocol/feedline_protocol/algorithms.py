"""The ways to tune a pipeline, under tf.data's names."""

from enum import IntEnum


class AutotuneAlgorithm(IntEnum):
    #: Keep the trainer's pace, with no more CPU and memory than that takes.
    DEFAULT = 0
    #: Seek the highest rate, and give nothing back.
    HILL_CLIMB = 1
    #: Runs as HILL_CLIMB.
    GRADIENT_DESCENT = 2
    #: Runs as HILL_CLIMB.
    MAX_PARALLELISM = 3
    #: Runs as DEFAULT.
    STAGE_BASED = 4

    @property
    def runs_as(self) -> "AutotuneAlgorithm":
        paces = self in (AutotuneAlgorithm.DEFAULT, AutotuneAlgorithm.STAGE_BASED)
        return AutotuneAlgorithm.DEFAULT if paces else AutotuneAlgorithm.HILL_CLIMB
