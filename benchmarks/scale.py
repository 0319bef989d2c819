"""The coordinator's CPU time for each task, and how it moves with workers, jobs and the dataset's size.

Tasks sleep, so a few cores can keep 64 workers busy. The cost is the CPU time of the daemon's own process,
with ZeroMQ's thread, over the tasks that it finished. It includes each task's delivery, credit and release.

It is taken twice. "Woken" is as it comes: the coordinator sleeps between messages, and meets each with cold
caches. A coordinator that is the limit never sleeps, so for "backlog" it is suspended while messages gather.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple

import numpy as np

import feedline as fl
from feedline.session import addresses

TASK_SECONDS = 0.04  # what the tuner aims at, so each task is one element
TARGET = 15_000  # tasks a second
PIPELINES = ("small", "blocks", "filter")
_TRAINERS = 8
_MEETINGS = 4  # tasks for each pair of a worker and a job, before timing starts
_START_SECONDS = 120
_SUSPENDED_SECONDS, _RESUMED_SECONDS = 0.08, 0.02


class Case(NamedTuple):
    pipeline: str
    workers: int = 64
    jobs: int = 8
    size: int = 10**6
    sleep: float = TASK_SECONDS


class Result(NamedTuple):
    rate: float  # tasks a second
    woken: float  # the coordinator's seconds for each task
    backlog: float


def nap(seconds: float, nbytes: int, n: int) -> Any:
    if seconds:
        time.sleep(seconds)
    return np.zeros(nbytes, np.uint8) if nbytes else n


def dataset_for(case: Case, seed: int) -> fl.Dataset:
    work = partial(nap, case.sleep, 200_000 if case.pipeline == "blocks" else 0)
    # With a number of calls, a function that sleeps gets no threads, which would make tasks few and long.
    dataset = fl.Dataset.range(case.size).shuffle(seed=seed).repeat().map(work, case.workers)
    if case.pipeline == "filter":
        dataset = dataset.filter(lambda n: n % 8 != 0)
    # A prefetch of less than two elements for each worker keeps even the quickest tasks to one element.
    return dataset if case.sleep else dataset.prefetch(case.workers)


def train(address: str, case: Case, seeds: range, reading: Barrier) -> None:
    # As ranks of one run, the trainers share their workers. Otherwise each would start its own.
    os.environ.update(FEEDLINE_ADDRESS=address, RANK=str(seeds.start), WORLD_SIZE=str(_TRAINERS))
    steps = zip(*(dataset_for(case, seed).iterator(0) for seed in seeds), strict=True)
    for _ in range(3):
        next(steps)
    reading.wait(_START_SECONDS)
    for _ in steps:
        pass


@contextmanager
def daemon_with(workers: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        address = os.path.join(folder, "daemon.sock")
        addresses.start_daemon(address, workers)
        client = fl.connect(address)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while any(worker["state"] == "starting" for worker in client.status()["workers"]):
                if time.monotonic() > deadline:
                    sys.exit(f"{workers} workers did not start in {_START_SECONDS} s.")
                time.sleep(0.2)
            yield address
        finally:
            client.stop()


@contextmanager
def trainers(address: str, case: Case) -> Iterator[None]:
    count = min(_TRAINERS, case.jobs)
    context = multiprocessing.get_context("fork")
    reading = context.Barrier(count + 1)
    processes = [
        context.Process(target=train, args=(address, case, range(rank, case.jobs, count), reading))
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    try:
        reading.wait(_START_SECONDS)
        yield
        if not all(process.is_alive() for process in processes):
            sys.exit(f"A trainer failed in {case}.")
    finally:
        for process in processes:
            process.kill()
            process.join()


def hold_back(pid: int, seconds: float) -> None:
    for _ in range(int(seconds / (_SUSPENDED_SECONDS + _RESUMED_SECONDS))):
        try:
            os.kill(pid, signal.SIGSTOP)
            time.sleep(_SUSPENDED_SECONDS)
        finally:
            os.kill(pid, signal.SIGCONT)
        time.sleep(_RESUMED_SECONDS)


def cpu_seconds(pid: int) -> float:
    """From the process's CPU clock, as Linux numbers it. psutil's times go in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def settle(client: fl.Client, case: Case) -> None:
    """Wait until most workers have met most jobs. Each pair's first task also loads a plan and maps memory."""
    enough = client.status()["totals"]["tasks"] + _MEETINGS * case.workers * case.jobs
    deadline = time.monotonic() + _START_SECONDS
    while client.status()["totals"]["tasks"] < enough:
        if time.monotonic() > deadline:
            sys.exit(f"{case} has stalled.")
        time.sleep(0.5)


def measure(address: str, case: Case, seconds: float) -> Result:
    client = fl.connect(address)
    status = client.status()
    daemon, workers = status["pid"], [worker["pid"] for worker in status["workers"]]

    def costs_during(wait: Callable[[float], None]) -> tuple[float, float, float]:
        tasks = -client.status()["totals"]["tasks"]
        before = np.array([time.monotonic(), cpu_seconds(daemon), sum(map(cpu_seconds, workers))])
        wait(seconds)
        after = np.array([time.monotonic(), cpu_seconds(daemon), sum(map(cpu_seconds, workers))])
        tasks += client.status()["totals"]["tasks"]
        return tuple((after - before) / tasks)

    with trainers(address, case):
        time.sleep(seconds / 2)
        settle(client, case)
        interval, woken, worker = costs_during(time.sleep)
        _, backlog, _ = costs_during(partial(hold_back, daemon))
    print(
        f"{case.pipeline:8} {case.workers:7} {case.jobs:4} {case.size:8.0e} {1e3 * case.sleep:8.0f} "
        f"{1 / interval:8,.0f} {1e6 * woken:9.0f} {1e6 * backlog:11.0f} {1e6 * worker:10.0f}",
        flush=True,
    )
    return Result(1 / interval, woken, backlog)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=PIPELINES)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each measurement")
    parser.add_argument("--jobs", type=int, nargs="+", default=(1, 64), help="to try besides 8")
    parser.add_argument("--quick", action="store_true", help="only 64 workers and 8 jobs")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the daemon is stopped
    cases = [Case(name, sleep=sleep) for name in options.pipelines for sleep in (TASK_SECONDS, 0)]
    for name in () if options.quick else options.pipelines:
        cases += [Case(name, workers=workers) for workers in (2, 8, 32)]
        cases += [Case(name, jobs=jobs) for jobs in options.jobs]
        cases += [Case(name, size=size) for size in (10**4, 10**12)]

    print("pipeline workers jobs elements sleep ms  tasks/s  woken µs  backlog µs  worker µs")
    results = {}
    for workers in sorted({case.workers for case in cases}):
        with daemon_with(workers) as address:
            for case in (case for case in cases if case.workers == workers):
                results[case] = measure(address, case, options.seconds)

    print(f"\nWith 64 workers and 8 trainers on {len(os.sched_getaffinity(0))} cores:")
    for name in options.pipelines:
        _, woken, cost = results[Case(name)]
        reached = max(result.rate for case, result in results.items() if case.pipeline == name)
        print(
            f"{name}: one coordinator core sustains {1 / cost:,.0f} tasks/s "
            f"({'meets' if 1 / cost >= TARGET else 'misses'} the target of {TARGET:,}); {reached:,.0f} were "
            f"reached here. With {1e3 * TASK_SECONDS:.0f} ms tasks it is the limit at "
            f"{TASK_SECONDS / cost:,.0f} cores, or {TASK_SECONDS / woken:,.0f} by the woken cost."
        )


if __name__ == "__main__":
    main()
