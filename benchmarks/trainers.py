"""Measure sharing, ranks, checkpoints and the turn of an epoch, against Feedline's targets."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from statistics import median
from threading import Barrier
from typing import Any

import numpy as np
import psutil

import feedline as fl
from findings import Finding, run_checks
from race import consume, private_daemon
from sample_photos import photos_in_environment
from stages import FLAT
from workloads import CORES, photo, photo_paths, tiny

TRAINERS, RANKS = 4, 8
PHOTOS, BATCH = 2048, 64
CACHED_ROWS, ROW_BYTES = 4000, 250_000
PATHS = 5_000_000
INDICES = 10_000_000
TIMEOUT = 300  # seconds, for which a trainer waits for the others


@contextmanager
def trainers(count: int) -> Iterator[Callable[..., list[Any]]]:
    """Yield a function that calls `train(rank, barrier, *arguments)` in each of `count` processes."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        barrier = manager.Barrier(count, timeout=TIMEOUT)

        def run(train: Callable[..., Any], *arguments: Any) -> list[Any]:
            futures = [pool.submit(train, rank, barrier, *arguments) for rank in range(count)]
            return [future.result() for future in futures]

        yield run


def counting(tally: str) -> Callable[[str], np.ndarray]:
    def counted_photo(path: str) -> np.ndarray:
        with open(tally, "ab") as file:
            file.write(b".")
        return photo(path)

    return counted_photo


def timed_epoch(barrier: Barrier, start: Callable[[], Iterable[Any]]) -> tuple[int, float]:
    barrier.wait()
    began = time.perf_counter()
    return sum(map(consume, start())), time.perf_counter() - began


def read_shared(rank: int, barrier: Barrier, tally: str) -> tuple[int, float]:
    paths = fl.Dataset.from_sequence(photo_paths(PHOTOS))
    paths.take(2 * CORES).map(photo).peek(2 * CORES)  # the workers import Pillow
    dataset = paths.shuffle(seed=0).map(counting(tally)).batch(BATCH).share("sweep")
    return timed_epoch(barrier, lambda: dataset.iterator(0))


def read_alone(rank: int, barrier: Barrier, tally: str) -> tuple[int, float]:
    from entrants.with_torch import Mapped, loader

    photos = loader(Mapped(photo_paths(PHOTOS), counting(tally)), BATCH, shuffle=True)
    photos.multiprocessing_context = "fork"  # as in a script; this process would pass on its own "spawn"
    return timed_epoch(barrier, lambda: photos)


def sweep() -> Iterator[Finding]:
    def total_rate(read: Callable[..., tuple[int, float]]) -> tuple[float, int]:
        with tempfile.NamedTemporaryFile() as tally, trainers(TRAINERS) as run:
            samples, seconds = zip(*run(read, tally.name), strict=True)
            return sum(samples) / max(seconds), os.path.getsize(tally.name)

    with photos_in_environment():
        with private_daemon():
            shared, calls = total_rate(read_shared)
        alone, _ = total_rate(read_alone)
    yield Finding("four sharing, against four DataLoaders", "images/s", alone, shared, 3.5)
    yield Finding("their calls, against elements", "", PHOTOS, calls, 1.1, at_most=True)


def cached_rows() -> fl.Dataset:
    return fl.Dataset.range(CACHED_ROWS).map(lambda n: np.full(ROW_BYTES, n % 256, np.uint8)).cache().map(len)


def many_paths() -> fl.Dataset:
    paths = [f"/data/train/{n % 1000:04}/{n:08}.jpg" for n in range(PATHS)]
    return fl.Dataset.from_sequence(paths).shuffle(seed=0).take(100_000).map(len)


def held_bytes(daemon: int) -> int:
    """The private PSS of the daemon and its workers, and each file of theirs in shared memory, mapped or not."""
    parent = psutil.Process(daemon)
    maps = [each for process in (parent, *parent.children(True)) for each in process.memory_maps()]
    files = [entry for entry in os.scandir(f"/proc/{daemon}/fd") if "memfd:" in os.readlink(entry)]
    private = sum(each.anonymous if "memfd:" in each.path else each.pss for each in maps)
    return private + sum(entry.stat().st_blocks * 512 for entry in files)


def hold(rank: int, barrier: Barrier, make: Callable[[], fl.Dataset], ranks: int, daemon: int) -> int:
    dataset = make().distribute(rank, ranks).batch(100)
    sum(map(len, dataset.iterator(0)))
    barrier.wait()
    held = held_bytes(daemon) if rank == 0 else 0
    barrier.wait()
    return held


def memory() -> Iterator[Finding]:
    def megabytes(make: Callable[[], fl.Dataset], ranks: int) -> float:
        with private_daemon() as daemon, trainers(ranks) as run:
            return run(hold, make, ranks, daemon)[0] / 1e6

    for what, make in {"a 1 GB cache": cached_rows, "five million paths": many_paths}.items():
        one, eight = megabytes(make, 1), megabytes(make, RANKS)
        yield Finding(f"{what} for eight ranks, against one", "MB", one, eight, FLAT, at_most=True)


def microseconds(action: Callable[[], Any]) -> float:
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1e6


def state() -> Iterator[Finding]:
    dataset = fl.Dataset.range(INDICES).shuffle(seed=0).map(tiny).batch(1000)

    def resume(saved: dict[str, Any]) -> None:
        with dataset.iterator(state=saved) as iterator:
            next(iterator)

    with private_daemon():
        states, saving = [], []
        with dataset.iterator(0) as iterator:
            for _ in iterator:
                saving.append(microseconds(lambda: states.append(iterator.state_dict())))
        both = states[len(states) // 100], states[len(states) * 9 // 10]
        rounds = [[microseconds(partial(resume, saved)) for saved in both] for _ in range(15)]
    early, late = map(median, zip(*rounds, strict=True))
    yield Finding("state_dict(), against 1 ms", "µs", 1000, median(saving), 1, at_most=True)
    yield Finding("resume at 90%, against 1%", "µs", early, late, 1.5, at_most=True)


def epochs() -> Iterator[Finding]:
    def train(step: float) -> list[float]:
        """Return the wait for each batch of an epoch, in microseconds."""
        waits, asked = [], time.perf_counter()
        for _ in dataset:
            waits.append((time.perf_counter() - asked) * 1e6)
            time.sleep(step / 1e6)
            asked = time.perf_counter()
        return waits

    with photos_in_environment(), private_daemon():
        dataset = fl.Dataset.from_sequence(photo_paths(256)).shuffle(seed=0).map(photo).batch(16)
        dataset.peek()
        step = 2 * microseconds(lambda: train(0)) / len(dataset)
        later = [train(step) for _ in range(5)][1:]
    first = median(waits[0] for waits in later)
    yield Finding("wait for an epoch's first batch, against the step", "µs", step, first, 0.05, at_most=True)
    yield Finding("the same, against a millisecond", "µs", 1000, first, 1, at_most=True)


CHECKS: dict[str, Callable[[], Iterator[Finding]]] = {
    "sweep": sweep,
    "memory": memory,
    "state": state,
    "epochs": epochs,
}


if __name__ == "__main__":
    run_checks("Trainers", __doc__, CHECKS)
