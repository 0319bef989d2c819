"""The ratio of two figures that are measured in turns, and how well it is known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import exp, inf, log, sqrt
from statistics import fmean, median, stdev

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


def alternate(run_round: Callable[[], Sequence[float]], least: int = 3) -> Comparison:
    """Run at least so many rounds, and more until the ratio is known to within 10% or `MOST_ROUNDS` have run."""
    comparison = Comparison([run_round() for _ in range(least)])
    while not comparison.is_settled and len(comparison.rounds) < MOST_ROUNDS:
        comparison.rounds.append(run_round())
    return comparison
