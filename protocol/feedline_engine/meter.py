"""Measuring what each operator costs. The clocks are read once for a slice of elements, not for each one."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from resource import RUSAGE_THREAD, getrusage
from time import perf_counter, process_time

from feedline_protocol.messages import Readings


@dataclass(slots=True)
class Cost:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    bytes: int = 0
    elements: int = 0
    sleeps: int = 0  # Voluntary context switches, which tell waiting apart from being preempted.


class _Timing:
    """Times one operator. It counts only this thread's sleeps, since other threads sleep in any case."""

    __slots__ = ("_cost", "_cpu", "_meter", "_node", "_outer", "_slept", "_wall")

    def __init__(self, meter: "Meter", node: int) -> None:
        self._meter, self._node, self._cost = meter, node, meter.of(node)

    def __enter__(self) -> Cost:
        meter = self._meter
        self._wall, self._cpu = perf_counter() - meter._seconds, process_time() - meter._cpu_seconds
        self._slept = getrusage(RUSAGE_THREAD).ru_nvcsw - meter._sleeps
        self._outer, meter.node = meter.node, self._node
        return self._cost

    def __exit__(self, *_: object) -> None:
        meter, cost = self._meter, self._cost
        meter.node = self._outer
        seconds, cpu_seconds = perf_counter() - self._wall, process_time() - self._cpu
        sleeps = getrusage(RUSAGE_THREAD).ru_nvcsw - self._slept
        cost.seconds += seconds - meter._seconds
        cost.cpu_seconds += cpu_seconds - meter._cpu_seconds
        cost.sleeps += sleeps - meter._sleeps
        meter._seconds, meter._cpu_seconds, meter._sleeps = seconds, cpu_seconds, sleeps


class Meter:
    def __init__(self) -> None:
        self.costs: dict[int, Cost] = {}  # The keys are node ids.
        #: The elements that each mixture has taken, by its id and the input's number.
        self.turns: Counter[tuple[int, int]] = Counter()
        #: The tokens that were packed or batched, by the id of their source.
        self.tokens: Counter[int] = Counter()
        self._seconds = self._cpu_seconds = 0.0  # The totals charged to all nodes so far.
        self._sleeps = 0
        self.node: int | None = None  # The node that is being timed.

    def of(self, node: int) -> Cost:
        return self.costs.get(node) or self.costs.setdefault(node, Cost())

    def timing(self, node: int) -> AbstractContextManager[Cost]:
        """Charge a node for the time in a `with` block, less what is charged to others inside it."""
        return _Timing(self, node)

    def take(self) -> Readings:
        readings = (
            {n: (c.seconds, c.cpu_seconds, c.bytes, c.elements, c.sleeps) for n, c in self.costs.items()},
            dict(self.turns),
            dict(self.tokens),
        )
        self.costs = {}
        self.turns.clear()
        self.tokens.clear()
        return readings

    def add(self, readings: Readings) -> None:
        costs, turns, tokens = readings
        for node, (seconds, cpu_seconds, nbytes, elements, sleeps) in costs.items():
            cost = self.of(node)
            cost.seconds += seconds
            cost.cpu_seconds += cpu_seconds
            cost.bytes += nbytes
            cost.elements += elements
            cost.sleeps += sleeps
        if turns:
            self.turns.update(turns)
        if tokens:
            self.tokens.update(tokens)


class NestedMeter(Meter):
    """Charges all the time of a nested dataset to the operator that made it."""

    def __init__(self, outer: Meter, node: int) -> None:
        super().__init__()
        self._outer, self._node = outer, node

    @contextmanager
    def timing(self, node: int) -> Iterator[Cost]:
        with self._outer.timing(self._node):
            yield self.of(node)
