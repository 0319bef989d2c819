"""Serve photos.yaml from a private daemon, and feed two separate training processes from it."""

import argparse
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID

HERE = Path(__file__).parent.absolute()
FEEDLINE = Path(sysconfig.get_path("scripts"), "feedline")
TRAINERS = 2


def follow(trainer: subprocess.Popen[str], progress: Progress, bar: TaskID) -> int:
    """Move a bar as a trainer reports its steps. Return the number of images that it read."""
    assert trainer.stdout is not None
    images, start = 0, time.perf_counter()
    for step in map(json.loads, trainer.stdout):
        images += step["images"]
        rate = images / (time.perf_counter() - start)
        progress.update(bar, advance=1, note=f"{rate:,.0f} images/s, loss {step['loss']:.2f}")
    return images


def train(steps: int) -> None:
    columns = "{task.description}", BarColumn(24), MofNCompleteColumn(), "{task.fields[note]}"
    start = time.perf_counter()
    with Progress(*columns) as progress, ThreadPoolExecutor(TRAINERS) as threads, ExitStack() as stack:
        trainers, counts = [], []
        for _ in range(TRAINERS):
            command = [sys.executable, HERE / "train.py", "--steps", str(steps)]
            # In its own group, so that Ctrl-C reaches only the demo, which then ends the trainer.
            trainer = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0)
            stack.callback(trainer.wait)
            stack.callback(trainer.kill)
            bar = progress.add_task(f"trainer (pid {trainer.pid})", total=steps, note="")
            trainers.append(trainer)
            counts.append(threads.submit(follow, trainer, progress, bar))
        images = sum(count.result() for count in counts)
        if any(trainer.wait() for trainer in trainers):
            sys.exit("A trainer failed: its error is above.")
    seconds = time.perf_counter() - start
    print(f"{TRAINERS} trainers read {images:,} shuffled, augmented images in {seconds:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder with a sub-folder of images for each class")
    parser.add_argument("--steps", type=int, default=50, help="batches for each trainer (default: 50)")
    args = parser.parse_args()
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))  # so that the daemon is stopped

    with tempfile.TemporaryDirectory(prefix="feedline-demo-") as scratch:
        os.environ["FEEDLINE_ADDRESS"] = os.path.join(scratch, "socket")
        images = args.images.expanduser() if args.images else Path(scratch, "photos")
        if not args.images:
            subprocess.run([sys.executable, HERE.parent / "benchmarks/sample_photos.py", images], check=True)
        serve = ["serve", os.path.relpath(HERE / "photos.yaml"), "--set", f"root={images}", "--detach"]
        print("$ feedline", *serve, flush=True)
        try:
            if failure := subprocess.run([FEEDLINE, *serve], check=False).returncode:
                sys.exit(failure)
            train(args.steps)
        finally:
            subprocess.run([FEEDLINE, "stop"], check=False, capture_output=True)


if __name__ == "__main__":
    main()
