"""The `photos` workload on Ray against local workers, with the same cores. Target: at least 0.8 times the rate.

Usage: benchmarks/loopback-only python benchmarks/ray_executor.py [ROUNDS]
"""

import os
import sys
import tempfile
from contextlib import suppress
from time import perf_counter

import psutil
import ray

import feedline as fl
import workloads as w
from feedline.session.addresses import start_daemon
from intervals import alternate
from sample_photos import photos_in_environment

BATCH, WARM_BATCHES, SECONDS = 64, 8, 4.0


def cpu_seconds() -> float:
    """Of this process, Ray, the daemon and all that they have started."""
    roots, total = [psutil.Process(), psutil.Process(fl.connect().status()["pid"])], 0.0
    for process in {*roots, *(child for root in roots for child in root.children(recursive=True))}:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def rates(dataset: fl.Dataset) -> tuple[float, float]:
    """Photos a second, and for each second of CPU. Other load on the machine hardly moves the second."""
    with dataset.iterator(0) as batches:
        for _ in range(WARM_BATCHES):
            next(batches)
        used, began, count = cpu_seconds(), perf_counter(), 0
        while (elapsed := perf_counter() - began) < SECONDS:
            count += len(next(batches))
        return count / elapsed, count / (cpu_seconds() - used)


def compare(rounds: int) -> None:
    photos = fl.Dataset.from_sequence(w.photo_paths()).shuffle(seed=0).repeat().map(w.photo).batch(BATCH)

    def one_round() -> tuple[float, ...]:
        local, on_ray = (rates(photos.with_options(fl.Options(executor=name))) for name in ("local", "ray"))
        for name, (rate, for_cpu) in (("local", local), ("Ray", on_ray)):
            print(f"{name:5} {rate:7,.0f} photos/s {for_cpu:7,.0f} for each CPU second", flush=True)
        return on_ray[0], local[0], on_ray[1] / local[1]

    comparison = alternate(one_round, rounds)
    print(f"Ray against local: {comparison} in rate, {comparison.medians[2]:.2f}x for each CPU second")


if __name__ == "__main__":
    with photos_in_environment(), tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        ray.init("local", num_cpus=w.CORES, include_dashboard=False)
        address = os.environ["FEEDLINE_ADDRESS"] = os.path.join(folder, "daemon.sock")
        start_daemon(address, workers=w.CORES)
        try:
            compare(int(sys.argv[1]) if sys.argv[1:] else 5)
        finally:
            fl.connect(address).stop()
