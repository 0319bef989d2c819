"""Eight trainers read mixed pipelines while workers and trainers are killed at random. Then 64 clients read at once.

Every element is compared with debug mode. A killed trainer is started again and resumes from its last state.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

import feedline as fl
from feedline.session.addresses import start_daemon
from soak_trainer import PIPELINES

TRAINER = str(Path(__file__).with_name("soak_trainer.py"))
TRAINERS, CLIENTS = 8, 64
HANG_SECONDS = 120
TRAINER_KILL_SHARE = 0.15
FLAT = 1.15  # the most that the last third's peak may be of the middle third's


class Trainer:
    def __init__(self, folder: Path, number: int) -> None:
        self.pipeline = list(PIPELINES)[number % len(PIPELINES)]
        self._progress = folder / f"trainer-{number}.json"
        self._command = [sys.executable, TRAINER, "train", self.pipeline, str(folder), str(self._progress)]
        self.process = subprocess.Popen(self._command)
        self._checked, self._moved = 0, time.monotonic()

    def restart(self) -> None:
        self.process.kill()
        self.process.wait()
        self.process = subprocess.Popen(self._command)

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


def soak(client: fl.Client, folder: Path, seconds: float, kills: int, rng: random.Random) -> bool:
    subprocess.run([sys.executable, TRAINER, "record", str(folder)], check=True)
    daemon = psutil.Process(client.status()["pid"])
    trainers = [Trainer(folder, number) for number in range(TRAINERS)]
    samples, killed, end = [], {"workers": 0, "trainers": 0}, time.monotonic() + seconds
    try:
        while time.monotonic() < end or sum(killed.values()) < kills:
            time.sleep(rng.expovariate(1.2 * kills / seconds))
            checked, status = sum(trainer.checked() for trainer in trainers), client.status()
            rss, memory = daemon.memory_info().rss, status["memory"]
            samples.append((rss, memory["used"] + memory["spilled"] + memory["inputs"], daemon.num_fds()))
            if rng.random() < TRAINER_KILL_SHARE:
                rng.choice(trainers).restart()
                killed["trainers"] += 1
            elif pids := [worker["pid"] for worker in status["workers"] if worker["state"] != "starting"]:
                with suppress(ProcessLookupError):
                    os.kill(rng.choice(pids), signal.SIGKILL)
                    killed["workers"] += 1
    finally:
        for trainer in trainers:
            trainer.process.kill()
            trainer.process.wait()
    print(f"Killed {killed['workers']} workers and {killed['trainers']} trainers.")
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
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--kills", type=int, default=500, help="it goes on until there have been so many")
    parser.add_argument("--crowd-seconds", type=float, default=30, help="0 leaves the 64 clients out")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        os.environ["FEEDLINE_ADDRESS"] = address = os.path.join(folder, "daemon.sock")
        start_daemon(address, workers=4, memory=256 << 20)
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
