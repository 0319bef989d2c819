"""Measure caches, ordering and memory in pipelines of several stages, against Feedline's targets."""

import os
import time
from collections.abc import Callable, Iterator
from itertools import count, cycle, islice
from pathlib import Path

import numpy as np

import feedline as fl
from findings import Finding, run_checks
from intervals import alternate, take_turn
from sample_photos import photos_in_environment
from usage import pss_bytes
from workloads import CORES, SIDE, photo_paths

IMAGES = 1024
UNEVEN_ELEMENTS = 3000 * CORES
QUICK_SECONDS = 0.0002
ROWS = 40_000
FLAT = 1.1


def read_file(path: str) -> bytes:
    return Path(path).read_bytes()


def random_crop(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if (short := SIDE - min(image.shape[:2])) > 0:
        image = np.pad(image, ((0, short), (0, short), (0, 0)))
    top, left = (rng.integers(side - SIDE + 1) for side in image.shape[:2])
    return image[top : top + SIDE, left : left + SIDE]


def cache(daemon: int) -> Iterator[Finding]:
    numbers = count()

    def epochs() -> tuple[float, float]:
        number = next(numbers)
        paths = list(islice(cycle(photo_paths()), number, number + IMAGES))  # each round has its own cache
        decoded = fl.Dataset.from_sequence(paths).map(read_file).map(fl.vision.decode())
        dataset = decoded.cache().random_map(random_crop).batch(64).repeat()
        with iter(dataset) as batches:
            _, first = take_turn(batches, samples=IMAGES)
            return take_turn(batches, samples=10 * IMAGES)[1], first

    with photos_in_environment():
        epochs()  # the workers import the decoder
        yield Finding.of("later epochs from cache(), against the first", "images/s", alternate(epochs), 4)


def uneven(n: int) -> int:
    """Compute for a while. One element in a hundred, at scattered places, takes 100 times as long."""
    slow = int(n) * 2654435761 % 2**32 % 100 == 0
    until = time.process_time() + QUICK_SECONDS * (100 if slow else 1)
    while time.process_time() < until:
        pass
    return n


def order(daemon: int) -> Iterator[Finding]:
    dataset = fl.Dataset.range(UNEVEN_ELEMENTS).repeat().map(uneven).batch(16)
    unordered = dataset.with_options(fl.Options(deterministic=False))
    dataset.peek()
    comparison = alternate(
        lambda: [take_turn(each, samples=UNEVEN_ELEMENTS)[1] for each in (dataset, unordered)]
    )
    yield Finding.of("ordered, against unordered", "elements/s", comparison, 0.85)


def memory(daemon: int) -> Iterator[Finding]:
    def peak(rows: int) -> float:
        made = fl.Dataset.range(rows).map(lambda n: np.full(1024, n, np.int32))
        dataset = made.filter(lambda row: row[0] % 4).shuffle(2000).batch(250)
        roots = [os.getpid(), daemon]
        return max(pss_bytes(roots) for number, _ in enumerate(dataset) if number % 30 == 29) / 1e6

    peaks = [peak(ROWS) for _ in range(10)]
    # One epoch's peak varies by a tenth, as a page of the heap counts only while a worker has it mapped.
    early, late = max(peaks[:5]), max(peaks[5:])
    yield Finding("PSS in epochs 6-10, against 1-5", "MB", early, late, FLAT, at_most=True)
    yield Finding("PSS over ten times the input", "MB", max(peaks), peak(10 * ROWS), FLAT, at_most=True)


CHECKS: dict[str, Callable[[int], Iterator[Finding]]] = {"cache": cache, "order": order, "memory": memory}


if __name__ == "__main__":
    run_checks("Stages", __doc__, CHECKS, with_daemon=True)
