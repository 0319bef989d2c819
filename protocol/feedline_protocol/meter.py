"""What each operator costs. It is read once for a slice of elements, so it costs next to nothing itself."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from resource import RUSAGE_THREAD, getrusage
from time import perf_counter, process_time
from typing import TypeAlias

Readings: TypeAlias = tuple[dict[int, tuple[float, float, int, int, int]], dict[tuple[int, int], int]]


@dataclass(slots=True)
class Cost:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    bytes: int = 0
    elements: int = 0
    sleeps: int = 0  # voluntary ones, which tell waiting from being kept off a busy processor


def _sleeps_so_far() -> int:
    """Of this thread only: others in the process sleep whatever the operator does."""
    return getrusage(RUSAGE_THREAD).ru_nvcsw


class Meter:
    def __init__(self) -> None:
        self.costs: dict[int, Cost] = {}  # by node
        self.turns: Counter[tuple[int, int]] = Counter()  # elements that each mixture took from each input
        self._seconds = self._cpu_seconds = 0.0  # that have been charged to any node
        self._sleeps = 0
        self.node: int | None = None  # that is being timed

    def of(self, node: int) -> Cost:
        return self.costs.get(node) or self.costs.setdefault(node, Cost())

    @contextmanager
    def timing(self, node: int) -> Iterator[Cost]:
        """Charge a node for the time that others are not charged for meanwhile."""
        cost, wall, cpu = self.of(node), perf_counter() - self._seconds, process_time() - self._cpu_seconds
        slept = _sleeps_so_far() - self._sleeps
        outer, self.node = self.node, node
        try:
            yield cost
        finally:
            self.node = outer
            seconds, cpu_seconds = perf_counter() - wall, process_time() - cpu
            sleeps = _sleeps_so_far() - slept
            cost.seconds += seconds - self._seconds
            cost.cpu_seconds += cpu_seconds - self._cpu_seconds
            cost.sleeps += sleeps - self._sleeps
            self._seconds, self._cpu_seconds, self._sleeps = seconds, cpu_seconds, sleeps

    def take(self) -> Readings:
        readings = (
            {n: (c.seconds, c.cpu_seconds, c.bytes, c.elements, c.sleeps) for n, c in self.costs.items()},
            dict(self.turns),
        )
        self.costs, self.turns = {}, Counter()
        return readings

    def add(self, readings: Readings) -> None:
        for node, (seconds, cpu_seconds, nbytes, elements, sleeps) in readings[0].items():
            cost = self.of(node)
            cost.seconds += seconds
            cost.cpu_seconds += cpu_seconds
            cost.bytes += nbytes
            cost.elements += elements
            cost.sleeps += sleeps
        if readings[1]:
            self.turns.update(readings[1])


class NestedMeter(Meter):
    """Charges all the time of a nested dataset to the operator that made it."""

    def __init__(self, outer: Meter, node: int) -> None:
        super().__init__()
        self._outer, self._node = outer, node

    @contextmanager
    def timing(self, node: int) -> Iterator[Cost]:
        with self._outer.timing(self._node):
            yield self.of(node)
