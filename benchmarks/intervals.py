"""The ratio of two figures that are measured in turns, and how well it is known."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import exp, inf, log, sqrt
from statistics import fmean, median, stdev
from typing import Any

MOST_ROUNDS = 12
_MARGIN = 0.1
_STUDENT = (6.31, 2.92, 2.35, 2.13, 2.02, 1.94, 1.89, 1.86, 1.83)  # Student's t at 90%, from two rounds on


@dataclass
class Comparison:
    """Each round has our figure, the figure that it is compared with, and then any others."""

    rounds: list[Sequence[float]] = field(default_factory=list)

    @property
    def medians(self) -> list[float]:
        return [median(column) for column in zip(*self.rounds, strict=True)]

    @property
    def ratio(self) -> float:
        return exp(fmean(self._logs()))

    @property
    def margin(self) -> float:
        """The relative margin of the ratio's 90% interval."""
        if (count := len(self.rounds)) < 2:
            return inf
        return exp(_STUDENT[min(count - 2, len(_STUDENT) - 1)] * stdev(self._logs()) / sqrt(count)) - 1

    @property
    def is_settled(self) -> bool:
        return self.margin <= _MARGIN

    def _logs(self) -> list[float]:
        return [log(ours / theirs) for ours, theirs, *_ in self.rounds]

    def __str__(self) -> str:
        return f"{self.ratio:,.2f}x" + (f" ±{self.margin:.0%}" if self.margin < inf else "")


def take_turn(
    batches: Iterable[Any], size: Callable[[Any], int] = len, seconds: float = 0, samples: int = 1
) -> tuple[int, float]:
    """Read for at least so many seconds and samples. Return the samples read, and how many that is a second.

    The batches must be endless. When an epoch of Feedline's ends, it prefetches the next one, which would take
    the cores in the other loader's turn and give a head start in its own.
    """
    count, began = 0, time.perf_counter()
    for batch in batches:
        count += size(batch)
        if (elapsed := time.perf_counter() - began) >= seconds and count >= samples:
            return count, count / elapsed
    raise ValueError("the batches ended before the turn did")


def alternate(run_round: Callable[[], Sequence[float]], least: int = 3) -> Comparison:
    """Run at least so many rounds, and more until the ratio is known to within 10% or `MOST_ROUNDS` have run."""
    comparison = Comparison([run_round() for _ in range(least)])
    while not comparison.is_settled and len(comparison.rounds) < MOST_ROUNDS:
        comparison.rounds.append(run_round())
    return comparison
