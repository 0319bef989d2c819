"""Measure the tuner against settings swept by hand, and what waiting, idling and statistics cost."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import inf
from statistics import median
from timeit import timeit

import numpy as np

import feedline as fl
from feedline_engine.evaluator import Evaluator
from feedline_engine.meter import Cost, Meter
from feedline_engine.operators.tuning import runtime_for
from feedline_engine.plan import bind
from feedline_protocol.hashing import Pass
from findings import Finding, run_checks
from intervals import MOST_ROUNDS, Comparison
from usage import cpu_seconds
from workloads import CORES, fetch, tiny

SETTLING, MEASURING = 2.5, 2.5  # seconds: the tuner has five in all
TRIAL_SETTLING, TRIAL = 0.25, 0.45  # for each setting of the sweep; the best is then measured again
ROUNDS = 5  # in which the tuner and the best setting take turns, since machines drift
BATCH, ENDLESS = 16, 10**9


def compute(seconds: float) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def work(spend: Callable[[float], None], costs: tuple[float, float], change: float, n: int) -> int:
    """Spend the first cost until the clock reaches `change`, and then the second."""
    spend(costs[time.monotonic() >= change])
    return n


def heavy_tailed(change: float, n: int) -> int:
    """One element in a hundred, at scattered places, takes 100 times as long."""
    factor = 100 if int(n) * 2654435761 % 2**32 % 100 == 0 else 1
    return work(compute, (0.0001 * factor, 0.0004 * factor), change, n)


def mixed(numbers: fl.Dataset, change: float, calls: int | None) -> fl.Dataset:
    fetched = numbers.map(partial(work, time.sleep, (0.002, 0.02), change), fl.AUTOTUNE)
    kept = fetched.filter(lambda n: n % 4).shuffle(64)
    return kept.map(partial(work, compute, (0.001, 0.0003), change), calls)


@dataclass
class Scenario:
    make: Callable[[fl.Dataset, float, int | None], fl.Dataset]
    burst: int = 1  # batches that the trainer takes at once
    pause: float = 0.0  # and how long it then works

    def dataset(self, change: float, calls: int | None = None) -> fl.Dataset:
        return self.make(fl.Dataset.range(ENDLESS), change, calls).batch(BATCH)

    def rate(self, batches: Iterator[np.ndarray], settling: float, measuring: float) -> float:
        self._read(batches, settling)
        return self._read(batches, measuring)

    def _read(self, batches: Iterator[np.ndarray], seconds: float) -> float:
        began, elements = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            elements += sum(map(len, islice(batches, self.burst)))
            if self.pause:
                time.sleep(self.pause)
        return elements / elapsed

    def rate_of(self, dataset: fl.Dataset, settling: float, measuring: float) -> float:
        with dataset.iterator(0) as batches:
            return self.rate(batches, settling, measuring)

    def best_by_hand(self, change: float) -> tuple[str, fl.Dataset]:
        plain = self.dataset(change)
        settings = {f"prefetch({n})": plain.prefetch(n) for n in (4, 32, 512)} | {
            f"cpu_budget={max(1, CORES // 2)}": plain.model(cpu_budget=max(1, CORES // 2)),
            f"num_parallel_calls={CORES}": self.dataset(change, CORES),
            "autotune off": plain.with_options(fl.Options(autotune={"enabled": False})),
        }
        return max(settings.items(), key=lambda setting: self.rate_of(setting[1], TRIAL_SETTLING, TRIAL))

    def take_turns(self, before: fl.Dataset, after: fl.Dataset) -> tuple[tuple[float, float], ...]:
        """Return the rates untuned and by hand, before the costs change and after."""
        first = self.rate_of(before, 3 * TRIAL_SETTLING, MEASURING)
        with self.dataset(time.monotonic() + SETTLING + MEASURING).iterator(0) as batches:
            untuned = [self.rate(batches, SETTLING, MEASURING) for _ in range(2)]
        return (untuned[0], first), (untuned[1], self.rate_of(after, 3 * TRIAL_SETTLING, MEASURING))


SCENARIOS = {
    "CPU-bound": Scenario(lambda ds, at, calls: ds.map(partial(work, compute, (0.0002, 0.002), at), calls)),
    "waiting": Scenario(
        lambda ds, at, calls: ds.map(partial(work, time.sleep, (0.02, 0.05), at), calls or fl.AUTOTUNE)
    ),
    "mixed stages": Scenario(mixed),
    "heavy-tailed": Scenario(lambda ds, at, calls: ds.map(partial(heavy_tailed, at), calls)),
    "bursty trainer": Scenario(
        lambda ds, at, calls: ds.map(partial(work, compute, (0.0001, 0.0004), at), calls), 32 * CORES, 0.25
    ),
}


def untuned(daemon: int) -> Iterator[Finding]:
    for name, scenario in SCENARIOS.items():
        with scenario.dataset(inf).iterator(0) as batches:
            next(batches)  # the workers start
        settings, datasets = zip(*map(scenario.best_by_hand, (inf, 0.0)), strict=True)
        phases = Comparison(), Comparison()
        for number in range(MOST_ROUNDS):
            if number >= ROUNDS and all(phase.is_settled for phase in phases):
                break
            for phase, rates in zip(phases, scenario.take_turns(*datasets), strict=True):
                phase.rounds.append(rates)
        for what, setting, phase in zip((name, "  after a change"), settings, phases, strict=True):
            yield Finding.of(f"{what}, against {setting}", "/s", phase, 0.95)


def fetching(daemon: int) -> Iterator[Finding]:
    with fl.Dataset.range(ENDLESS).map(fetch, fl.AUTOTUNE).batch(64).iterator(0) as batches:
        yield Finding("fetch", "/s", 10_000, SCENARIOS["waiting"].rate(batches, SETTLING, MEASURING), 1)


def times_of_next(dataset: fl.Dataset, step: float, steps: int) -> list[float]:
    """In microseconds, after some steps that are not counted."""
    times = []
    with dataset.iterator(0) as batches:
        for _ in range(steps + steps // 4):
            began = time.perf_counter()
            batch = next(batches)
            times.append((time.perf_counter() - began) * 1e6)
            time.sleep(step)
            del batch
    return times[-steps:]


def waiting(daemon: int) -> Iterator[Finding]:
    step, costs = 0.05, (0.05 * CORES / 2 / BATCH,) * 2
    dataset = fl.Dataset.range(ENDLESS).map(partial(work, compute, costs, inf)).batch(BATCH)
    waited = np.mean(times_of_next(dataset, step, 100))
    yield Finding("mean wait, against the step", "µs", step * 1e6, float(waited), 0.01, at_most=True)
    for size in (1 << 6, 1 << 16, 1 << 21):
        dataset = fl.Dataset.range(ENDLESS).map(lambda _, size=size: np.zeros(size, np.uint8)).batch(BATCH)
        ready = median(times_of_next(dataset, 0.04, 40))
        yield Finding(f"next() on a ready {size * BATCH >> 10:,} KiB", "µs", 50, ready, 1, at_most=True)


def idle(daemon: int) -> Iterator[Finding]:
    list(fl.Dataset.range(1000).map(tiny).iterator(0))
    time.sleep(1)
    before, seconds = cpu_seconds([daemon]), 8
    time.sleep(seconds)
    used = cpu_seconds([daemon]) - before
    yield Finding("idle CPU, against the clock", "ms", seconds * 1e3, used * 1e3, 0.005, at_most=True)


class CountingMeter(Meter):
    readings = 0

    def timing(self, node: int) -> AbstractContextManager[Cost]:
        self.readings += 1
        return super().timing(node)


def statistics(daemon: int) -> Iterator[Finding]:
    """Two timed runs differ by more than the meter costs, so its readings are counted and priced."""

    def read(meter: Meter) -> None:
        with meter.timing(0):
            pass

    price = timeit(partial(read, Meter()), number=20_000) / 20_000
    dataset = fl.Dataset.from_sequence(range(ENDLESS)).map(tiny).map(tiny).batch(256)
    plan = bind(dataset._plan, 0)
    evaluator = Evaluator(runtime_for(plan))
    meter = evaluator.runtime.meter = CountingMeter()
    began = time.perf_counter()
    for _ in evaluator.made_slices(plan.locate(np.arange(8000), Pass.of_epoch(0)), None):
        pass
    elapsed = (time.perf_counter() - began) * 1e6
    yield Finding(
        "statistics, against the work", "µs", elapsed, meter.readings * price * 1e6, 0.02, at_most=True
    )


CHECKS = {"untuned": untuned, "fetch": fetching, "waiting": waiting, "idle": idle, "statistics": statistics}


if __name__ == "__main__":
    run_checks("Tuning", __doc__, CHECKS, with_daemon=True)
