"""Ray Data on a local instance. It runs only through ../loopback-only."""

import os
from pathlib import Path

import numpy as np
import psutil
import ray

import workloads as w

if any(interface.isup for name, interface in psutil.net_if_stats().items() if name != "lo"):
    raise SystemExit("Ray contacts outside addresses. Run this through benchmarks/loopback-only.")

os.environ["PYTHONPATH"] = str(Path(w.__file__).parent)
ray.init(address="local", include_dashboard=False, log_to_driver=False)


def mapped(count, fn, blocks):
    def apply(batch):
        return {"x": np.stack([fn(n) for n in batch["id"]])}

    dataset = ray.data.range(count, override_num_blocks=blocks).map_batches(apply, batch_size=64)
    return (batch["x"] for batch in dataset.iter_batches(batch_size=64))


def photos():
    paths = w.photo_paths(128)
    return mapped(64 * 300, lambda n: w.photo(paths[n % 128]), 300)


def frames():
    return mapped(64 * 4000, w.frame, 4000)
