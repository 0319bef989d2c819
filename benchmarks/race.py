"""Time one loader on one workload, and print its rate, CPU time and memory as JSON."""

import argparse
import ast
import importlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sample_photos import photos_in_environment
from usage import cpu_seconds, pss_bytes

HERE = Path(__file__).parent.absolute()
WORKLOADS = [
    "photos",
    "vision",
    "antialiased",
    "recipe",
    "filling",
    "cached",
    "validation",
    "frames",
    "rows",
    "tiny",
    "text",
    "fetch",
    "dicts",
    "strings",
    "audio",
    "epochs",
]
#: Each loader, and the module that shows it to be installed.
LOADERS = {
    "feedline": "feedline",
    "swapped": "torch",
    "torch": "torch",
    "tf": "tensorflow",
    "dali": "nvidia.dali",
    "grain": "grain",
    "spdl": "spdl",
    "ray": "ray",
    "loop": "numpy",
}


@dataclass(frozen=True)
class Result:
    samples_per_second: float
    cpu_seconds_per_sample: float
    pss_bytes: float


def workloads_of(loader: str) -> list[str]:
    """Return what a loader's entrant defines, without the cost of importing the loader."""
    tree = ast.parse((HERE / "entrants" / f"with_{loader}.py").read_text())
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    return [workload for workload in WORKLOADS if workload in defined]


@contextmanager
def private_daemon() -> Iterator[int]:
    """Run a daemon that serves only this process, and yield its process id."""
    feedline = Path(sysconfig.get_path("scripts"), "feedline")
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as folder:
        address = os.environ["FEEDLINE_ADDRESS"] = os.path.join(folder, "socket")
        try:
            subprocess.run([feedline, "serve", "--detach"], check=True, stdout=subprocess.DEVNULL)
            yield json.loads(subprocess.check_output([feedline, "status", "--json"]))["pid"]
        finally:
            subprocess.run([feedline, "stop", "--address", address], check=False, stdout=subprocess.DEVNULL)


def endless(dataset: Iterable[Any]) -> Iterator[Any]:
    while True:
        empty = True
        for batch in dataset:
            empty = False
            yield batch
        if empty:
            raise SystemExit("The loader ran out of batches. Pass fewer --seconds.")


def consume(batch: Any) -> int:
    """Read one byte of every page, as any trainer must, and return the number of samples."""
    if isinstance(batch, dict):
        return max(map(consume, batch.values()))
    if isinstance(batch, list) and isinstance(batch[0], str):
        return len(batch)
    array = np.asarray(batch[0] if isinstance(batch, tuple | list) else batch)
    if array.nbytes > 1 << 20:
        array.reshape(-1).view(np.uint8)[::4096].sum()
    return len(array)


def read_for(batches: Iterator[Any], seconds: float) -> tuple[int, float]:
    start, samples = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        samples += consume(next(batches))
    return samples, elapsed


def race(loader: str, workload: str, warmup: float, seconds: float) -> Result:
    with ExitStack() as stack:
        stack.enter_context(photos_in_environment())
        roots = [os.getpid()]
        if loader == "feedline":
            roots.append(stack.enter_context(private_daemon()))
        batches = endless(getattr(importlib.import_module(f"entrants.with_{loader}"), workload)())
        stack.callback(batches.close)
        consume(next(batches))
        read_for(batches, warmup)
        before = cpu_seconds(roots)
        samples, elapsed = read_for(batches, seconds)
        return Result(samples / elapsed, (cpu_seconds(roots) - before) / samples, pss_bytes(roots))


def add_timing_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--warmup", type=float, default=2.0, help="seconds before timing (default: 2)")
    parser.add_argument("--seconds", type=float, default=5.0, help="seconds timed (default: 5)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loader", choices=LOADERS)
    parser.add_argument("workload", choices=WORKLOADS)
    add_timing_arguments(parser)
    args = parser.parse_args()
    if args.workload not in (known := workloads_of(args.loader)):
        parser.error(f"{args.loader} runs only {', '.join(known)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the daemon is stopped
    print(json.dumps(asdict(race(args.loader, args.workload, args.warmup, args.seconds))), flush=True)


if __name__ == "__main__":
    main()
