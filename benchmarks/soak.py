"""Trainers read mixed pipelines while faults strike at random. Then 64 clients read at once.

Workers, trainers and the daemon are killed, trainers get Ctrl-C, and a remote store fails. Every element is compared
with debug mode. A killed trainer is started again and resumes from its last state.
"""

import argparse
import gzip
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

import feedline as fl
from feedline.session.addresses import start_daemon
from soak_trainer import PIPELINES, SHARDS
from web_server import serving

TRAINER = str(Path(__file__).with_name("soak_trainer.py"))
CLIENTS = 64
HANG_SECONDS = 120
TRAINER_KILL_SHARE, DAEMON_KILL_SHARE, FAILING_REQUESTS = 0.15, 0.04, 0.05
FLAT = 1.15  # the most that the last third's peak may be of the middle third's


class Trainer:
    def __init__(self, folder: Path, pipeline: str) -> None:
        self.pipeline, self._progress = pipeline, folder / f"trainer-{pipeline}.json"
        self._command = [sys.executable, TRAINER, "train", self.pipeline, str(folder), str(self._progress)]
        self._start()
        self._checked, self._moved = 0, time.monotonic()

    def _start(self) -> None:
        deaf_at_first = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
        self.process = subprocess.Popen(self._command, preexec_fn=deaf_at_first)

    def restart(self) -> None:
        self.process.kill()
        self.process.wait()
        self._start()

    def checked(self) -> int:
        """How many elements it has compared. Exits if it has found a wrong one, failed or hung."""
        if self.process.poll() is not None:
            raise SystemExit(f"FAILED: the trainer of {self.pipeline} ended with {self.process.returncode}")
        with suppress(FileNotFoundError):
            if (checked := json.loads(self._progress.read_text())["checked"]) > self._checked:
                self._checked, self._moved = checked, time.monotonic()
        if time.monotonic() - self._moved > HANG_SECONDS:
            raise SystemExit(f"FAILED: the trainer of {self.pipeline} has not moved for {HANG_SECONDS} s")
        return self._checked


def start(address: str) -> psutil.Process:
    start_daemon(address, workers=4, memory=256 << 20)
    return psutil.Process(fl.connect(address).status()["pid"])


def strike(trainers: list[Trainer], workers: list[int], rng: random.Random) -> str:
    """Interrupt one trainer, and kill a trainer or a worker. Return which was killed."""
    rng.choice(trainers).process.send_signal(signal.SIGINT)
    if rng.random() < TRAINER_KILL_SHARE:
        rng.choice(trainers).restart()
        return "trainers"
    forked = [child.pid for trainer in trainers for child in psutil.Process(trainer.process.pid).children()]
    with suppress(ProcessLookupError, IndexError):
        os.kill(rng.choice(workers + forked), signal.SIGKILL)
    return "workers"


def soak(client: fl.Client, folder: Path, seconds: float, kills: int, rng: random.Random) -> bool:
    subprocess.run([sys.executable, TRAINER, "record", str(folder)], check=True)
    daemon = psutil.Process(client.status()["pid"])
    trainers = [Trainer(folder, pipeline) for pipeline in PIPELINES]
    samples, killed, end = [], Counter(), time.monotonic() + seconds
    try:
        while time.monotonic() < end or sum(killed.values()) < kills:
            time.sleep(rng.expovariate(1.2 * kills / seconds))
            checked, status = sum(trainer.checked() for trainer in trainers), client.status()
            rss, memory = daemon.memory_info().rss, status["memory"]
            samples.append((rss, memory["used"] + memory["spilled"] + memory["inputs"], daemon.num_fds()))
            # The last daemon lives through two thirds of the run, so that a leak would show.
            if end - time.monotonic() > 2 / 3 * seconds and rng.random() < DAEMON_KILL_SHARE:
                daemon.kill()
                eventually(lambda dead=daemon: not dead.is_running() or not dead.num_fds())
                daemon = start(client.address)
                killed["daemons"] += 1
            else:
                workers = [worker["pid"] for worker in status["workers"] if worker["state"] != "starting"]
                killed[strike(trainers, workers, rng)] += 1
    finally:
        for trainer in trainers:
            trainer.process.kill()
            trainer.process.wait()
    print(
        f"Killed {killed['workers']} workers, {killed['trainers']} trainers and {killed['daemons']} daemons."
    )
    print(f"{checked:,} elements compared: none wrong, and no hang.")
    third, flat = len(samples) // 3, True
    for column, (name, unit) in enumerate(
        [("daemon's RSS, MB", 1e6), ("shared memory, MB", 1e6), ("descriptors", 1)]
    ):
        peaks = [
            max(sample[column] for sample in samples[n * third : (n + 1) * third]) / unit for n in range(3)
        ]
        flat &= peaks[2] <= FLAT * max(peaks[:2])
        print(f"Peak {name} in each third: {', '.join(f'{peak:.0f}' for peak in peaks)}")
    emptied = eventually(lambda: not (left := client.status())["jobs"] and not left["memory"]["used"])
    print(f"Afterwards: {client.status()['memory']['used']} bytes in use, {daemon.num_fds()} descriptors")
    return flat and emptied


def crowd(seconds: float) -> bool:
    """Each client says when it has its first element, and all are then counted over the same time."""
    command = [sys.executable, TRAINER, "crowd"]
    clients = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(CLIENTS)
    ]
    try:
        for client in clients:
            client.stdout.readline()
        for client in clients:
            client.stdin.write(f"{time.time() + seconds}\n".encode())
            client.stdin.flush()
        counts = [int(client.communicate(timeout=seconds + HANG_SECONDS)[0]) for client in clients]
    finally:
        for client in clients:
            client.kill()
            client.wait()
    middle = statistics.median(counts)
    print(f"{CLIENTS} clients got from {min(counts)} to {max(counts)} elements; the median was {middle:.0f}.")
    return min(counts) >= middle / 2 and max(counts) <= 2 * middle


def eventually(condition: Callable[[], bool], seconds: float = 30) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)
    return condition()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--kills", type=int, default=500, help="it goes on until there have been so many")
    parser.add_argument("--crowd-seconds", type=float, default=30, help="0 leaves the 64 clients out")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="feedline-") as folder,
        serving(Path(folder), FAILING_REQUESTS) as site,
    ):
        for shard in range(SHARDS):
            lines = "\n".join(map(str, range(shard * 300, shard * 300 + 300)))
            Path(folder, f"{shard}.txt.gz").write_bytes(gzip.compress(lines.encode()))
        os.environ["SOAK_URL"] = f"http://127.0.0.1:{site.server_port}"
        os.environ["FEEDLINE_ADDRESS"] = address = os.path.join(folder, "daemon.sock")
        start(address)
        client = fl.connect(address)
        try:
            rng = random.Random(arguments.seed)
            passed = soak(client, Path(folder), 60 * arguments.minutes, arguments.kills, rng)
            passed &= not arguments.crowd_seconds or crowd(arguments.crowd_seconds)
        finally:
            client.stop()
    raise SystemExit(0 if passed else "FAILED: memory or descriptors grew, or a client was served unfairly")


if __name__ == "__main__":
    main()
