"""Measure how soon a first batch comes, and what an idle worker holds."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median

import psutil

import feedline as fl
from findings import Finding, run_checks
from race import private_daemon

COLD_RUNS, WARM_RUNS = 5, 21
COLD_SCRIPT = """
import feedline as fl
next(iter(fl.Dataset.range(10_000).shuffle(seed=0).map(lambda n: n + 1).batch(32)))
print(flush=True)
fl.connect().stop()
"""


def cold_seconds() -> float:
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as folder:
        variables = {name: value for name, value in os.environ.items() if name != "FEEDLINE_ADDRESS"}
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-c", COLD_SCRIPT],
            stdout=subprocess.PIPE,
            env=variables | {"XDG_RUNTIME_DIR": folder},
        ) as trainer:
            if not trainer.stdout.readline():
                raise SystemExit("The trainer failed.")
            return time.perf_counter() - began


def warm_seconds(seed: int) -> float:
    time.sleep(0.05)
    began = time.perf_counter()
    with iter(fl.Dataset.range(10_000).shuffle(seed=seed).map(lambda n: n + seed).batch(32)) as batches:
        next(batches)
        return time.perf_counter() - began


def findings() -> Iterator[Finding]:
    cold = median(cold_seconds() for _ in range(COLD_RUNS))
    yield Finding("from python to the first batch", "ms", 1000, 1000 * cold, 1, at_most=True)
    with private_daemon():
        warm = median(map(warm_seconds, range(WARM_RUNS)))
        yield Finding("first batch on a warm daemon", "ms", 30, 1000 * warm, 1, at_most=True)
        workers = [psutil.Process(worker["pid"]) for worker in fl.connect().status()["workers"]]
        held = max(worker.memory_info().rss for worker in workers)
        yield Finding("an idle worker's RSS", "MB", 60, held / 1e6, 1, at_most=True)


if __name__ == "__main__":
    run_checks("Starting", __doc__, {"starting": findings})
