"""The `photos` workload on Ray against local workers, with the same cores. Target: at least 0.8 times the rate.

Usage: benchmarks/loopback-only python benchmarks/ray_executor.py [ROUNDS]
"""

import os
import statistics
import sys
import tempfile
from time import perf_counter

import ray

import feedline as fl
import workloads as w
from feedline.launch import start_daemon
from sample_photos import photos_in_environment

BATCH, WARM_BATCHES, SECONDS = 64, 8, 4.0


def rate(dataset: fl.Dataset) -> float:
    with dataset.iterator(0) as batches:
        for _ in range(WARM_BATCHES):
            next(batches)
        began, count = perf_counter(), 0
        while (elapsed := perf_counter() - began) < SECONDS:
            count += len(next(batches))
    return count / elapsed


def compare(rounds: int) -> None:
    photos = fl.Dataset.from_sequence(w.photo_paths()).shuffle(seed=0).repeat().map(w.photo).batch(BATCH)
    ratios = []
    for _ in range(rounds):  # in turns, so that other load on the machine falls on both
        local, on_ray = (rate(photos.with_options(fl.Options(executor=name))) for name in ("local", "ray"))
        ratios.append(on_ray / local)
        print(f"local {local:,.0f} photos/s, Ray {on_ray:,.0f} photos/s: {ratios[-1]:.2f}", flush=True)
    print(f"median {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    with photos_in_environment(), tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        ray.init("local", num_cpus=w.CORES, include_dashboard=False)
        address = os.environ["FEEDLINE_ADDRESS"] = os.path.join(folder, "daemon.sock")
        start_daemon(address, workers=w.CORES)
        try:
            compare(int(sys.argv[1]) if sys.argv[1:] else 5)
        finally:
            fl.connect(address).stop()
