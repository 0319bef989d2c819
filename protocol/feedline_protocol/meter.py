"""What each operator costs. It is read once for a slice of elements, so it costs next to nothing itself."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter, process_time
from typing import TypeAlias

Readings: TypeAlias = tuple[dict[int, tuple[float, float, int, int]], dict[tuple[int, int], int]]


@dataclass(slots=True)
class Cost:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    bytes: int = 0
    elements: int = 0


class Meter:
    def __init__(self) -> None:
        self.costs: dict[int, Cost] = {}  # by node
        self.turns: Counter[tuple[int, int]] = Counter()  # elements that each mixture took from each input
        self._seconds = self._cpu_seconds = 0.0  # that have been charged to any node

    def of(self, node: int) -> Cost:
        return self.costs.get(node) or self.costs.setdefault(node, Cost())

    @contextmanager
    def timing(self, node: int) -> Iterator[Cost]:
        """Charge a node for the time that others are not charged for meanwhile."""
        cost, wall, cpu = self.of(node), perf_counter() - self._seconds, process_time() - self._cpu_seconds
        try:
            yield cost
        finally:
            seconds, cpu_seconds = perf_counter() - wall, process_time() - cpu
            cost.seconds += seconds - self._seconds
            cost.cpu_seconds += cpu_seconds - self._cpu_seconds
            self._seconds, self._cpu_seconds = seconds, cpu_seconds

    def take(self) -> Readings:
        readings = (
            {n: (c.seconds, c.cpu_seconds, c.bytes, c.elements) for n, c in self.costs.items()},
            dict(self.turns),
        )
        self.costs, self.turns = {}, Counter()
        return readings

    def add(self, readings: Readings) -> None:
        for node, (seconds, cpu_seconds, nbytes, elements) in readings[0].items():
            cost = self.of(node)
            cost.seconds += seconds
            cost.cpu_seconds += cpu_seconds
            cost.bytes += nbytes
            cost.elements += elements
        if readings[1]:
            self.turns.update(readings[1])
