"""Read and batch a TFRecord file with Feedline and with tf.data in turn, and print rates and their ratio."""

import argparse
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from intervals import alternate, take_turn

#: The bytes of a record, the records in the file, and the records in a batch.
SIZES = {"200 B": (200, 200_000, 256), "100 kB": (100_000, 1_500, 32)}


def write_file(path: Path, length: int, count: int) -> None:
    """Lengths vary by a tenth either way, as those of real records do."""
    import numpy as np

    from feedline.readers.tfrecord import crc32c, masked

    def checked(data: bytes) -> bytes:
        return data + struct.pack("<I", masked(crc32c()(data)))

    rng = np.random.default_rng(0)
    lengths = rng.integers(length * 9 // 10, length * 11 // 10, 200).tolist()
    frames = [checked(struct.pack("<Q", n)) + checked(rng.bytes(n)) for n in lengths]
    with path.open("wb") as file:
        file.writelines(frames[n] for n in rng.integers(len(frames), size=count).tolist())


def measure(dataset: Any, seconds: float, cpu_seconds: Callable[[], float]) -> tuple[float, float]:
    """Read an endless dataset. Return records a second, and CPU µs a record."""
    cpu = cpu_seconds()
    count, rate = take_turn(dataset.as_numpy_iterator(), seconds=seconds)
    return rate, (cpu_seconds() - cpu) / count * 1e6


def serve_as_peer() -> None:
    """Answer each line of input with a measurement, in a process of tf.data's own."""
    import tensorflow as tf

    print("ready", flush=True)
    for line in sys.stdin:
        batch, seconds, path = line.rstrip("\n").split(" ", 2)
        dataset = tf.data.TFRecordDataset(path).batch(int(batch)).repeat().prefetch(tf.data.AUTOTUNE)
        print(*measure(dataset, float(seconds), time.process_time), flush=True)


def ask(peer: Any, path: Path, batch: int, seconds: float) -> tuple[float, float]:
    print(batch, seconds, path, file=peer.stdin, flush=True)
    rate, cpu = map(float, peer.stdout.readline().split())
    return rate, cpu


def compare(stack: ExitStack, args: argparse.Namespace) -> None:
    import feedline as fl
    from feedline.session import addresses
    from usage import cpu_seconds

    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    peer: Any = stack.enter_context(
        subprocess.Popen([args.peer_python, __file__, "--serve"], text=True, **pipes)
    )
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="feedline-")))
    os.environ["FEEDLINE_ADDRESS"] = address = str(folder / "daemon.sock")
    addresses.start_daemon(address, None, None)
    stack.callback(fl.connect(address).stop)
    daemon = fl.connect(address).status()["pid"]
    if not (has_peer := bool(peer.stdout.readline())):
        print("Leaving out tf.data: it is not installed.", file=sys.stderr)

    def one_round(path: Path, batch: int, dataset: Any, seconds: float) -> tuple[float, ...]:
        rate, cpu = measure(dataset, seconds, lambda: time.process_time() + cpu_seconds([daemon]))
        peer_rate, peer_cpu = ask(peer, path, batch, seconds) if has_peer else (rate, cpu)
        return rate, peer_rate, cpu, peer_cpu

    for label, (length, count, batch) in SIZES.items():
        write_file(path := folder / f"{length}.tfrecord", length, count)
        run = partial(one_round, path, batch, fl.read_tfrecord(path).batch(batch).repeat())
        run(args.seconds)  # This warms up.
        comparison = alternate(partial(run, args.seconds), args.rounds)
        rate, peer_rate, cpu, peer_cpu = comparison.medians
        print(f"{label:>7} feedline {rate:>12,.0f} records/s {cpu:>8.2f} CPU µs a record")
        if has_peer:
            print(f"{label:>7} tf.data  {peer_rate:>12,.0f} records/s {peer_cpu:>8.2f} CPU µs a record")
            print(f"{label:>7} ratio    {comparison} (target: at least 1)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each, at least (default: 3)")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a run (default: 1)")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has TensorFlow")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve_as_peer()
        return
    with ExitStack() as stack:
        compare(stack, args)


if __name__ == "__main__":
    main()
