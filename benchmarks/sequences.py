"""Measure the parts of a language-model pipeline against Feedline's targets."""

import json
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import psutil

import feedline as fl
from findings import Finding, run_checks
from intervals import alternate, take_turn
from race import private_daemon

LENGTHS = np.clip(np.random.default_rng(0).lognormal(6.2, 0.8, 20_000), 20, 2040).astype(int)
CHATS = fl.Dataset.from_tensor_slices(LENGTHS).map(lambda length: np.ones(length, np.int32))


class Shards(fl.SplitSource):
    """Numbers in splits of one size. With `log`, each read of a split adds a byte to that file."""

    def __init__(self, count: int, size: int, shuffle_buffer: int, log: Path | None = None) -> None:
        self.count, self.size, self.shuffle_buffer, self.log = count, size, shuffle_buffer, log

    def split_count(self) -> int:
        return self.count

    def read_split(self, split: int):
        note(self.log)
        numbers = np.arange(split * self.size, (split + 1) * self.size)
        yield numbers, fl.Columns(self.size, numbers)


def note(log: Path | None) -> None:
    if log:
        with log.open("ab") as file:
            file.write(b".")


def mixing(daemon: int) -> Iterator[Finding]:
    """A fixed order still goes through a buffer, so that is the peer."""
    for files, size in ((1000, 1000), (40, 50_000)):
        figures = []
        for reshuffle in (False, True):
            shuffled = fl.Dataset.from_source(Shards(files, size, 100_000)).shuffle(None, 0, reshuffle)
            order = np.concatenate(list(shuffled.batch(100_000)))
            drawn = np.mean([len(set(batch)) for batch in order.reshape(-1, 64)[::50] // size])
            by_file = np.argsort(order).reshape(files, size)
            figures.append((drawn, 100 * (1 - by_file.var(axis=1).mean() / by_file.var())))
        (drawn_before, explained_before), (drawn, explained) = figures
        yield Finding(f"files in a batch of 64, of {files} files", "", drawn_before, drawn, 0.97)
        yield Finding(
            "variance of position that the file explains", "%", explained_before, explained, 1.03, True
        )


def state(daemon: int) -> Iterator[Finding]:
    with iter(fl.Dataset.from_source(Shards(1000, 1000, 100_000)).shuffle(seed=0).batch(1000)) as batches:
        times = []
        for _ in range(14):
            list(islice(batches, 50))
            began = time.perf_counter()
            saved = batches.state_dict()
            times.append(time.perf_counter() - began)
    yield Finding("a shuffle's state", "B", 50_000, len(json.dumps(saved)), 1, at_most=True)
    yield Finding("the time to take it", "µs", 5000, median(times) * 1e6, 1, at_most=True)


def streams(daemon: int) -> Iterator[Finding]:
    def work(ranks: int) -> list[int]:
        with tempfile.TemporaryDirectory() as folder:
            reads, calls = Path(folder, "reads"), Path(folder, "calls")
            shuffled = fl.Dataset.from_source(Shards(4096, 100, 1000, reads)).shuffle(seed=0).repeat()
            rows = shuffled.map(lambda n: note(calls) or np.full(500, n)).pack(2048)
            for rank in range(ranks):
                with private_daemon(), iter(rows.distribute(rank, ranks, streams=64).batch(8)) as batches:
                    sum(1 for _ in islice(batches, 8000 // ranks))
            return [path.stat().st_size for path in (calls, reads)]

    for what, one, four in zip(("calls", "splits read"), work(1), work(4), strict=True):
        yield Finding(f"{what} on four daemons, against one", "", one, four, 1.1, at_most=True)


def mixtures(daemon: int) -> Iterator[Finding]:
    def cost(inputs: int) -> float:
        part = fl.Dataset.range(10**7).map(lambda n: np.full(512, n)).filter(lambda row: True)
        with iter(fl.Dataset.sample_from_datasets([part] * inputs, seed=0).batch(32)) as batches:
            sum(1 for _ in islice(batches, 3000))
            before = sum(psutil.Process(daemon).cpu_times()[:2])
            sum(1 for _ in islice(batches, 10_000))
            return (sum(psutil.Process(daemon).cpu_times()[:2]) - before) * 1e3

    yield Finding("the daemon's CPU for 300 inputs, against 30", "ms", cost(30), cost(300), 2, at_most=True)


def padding(daemon: int) -> Iterator[Finding]:
    rows = sum(1 for _ in CHATS.pack(2048, "error", lookahead=1000))
    yield Finding("packed tokens, against real ones", "", LENGTHS.sum(), rows * 2048, 1.02, at_most=True)
    batches = [(batch.size, np.count_nonzero(batch)) for batch in CHATS.batch_by_tokens(8192, lookahead=1000)]
    padded, real = np.array(batches[: len(batches) // 8 * 8]).T
    yield Finding("batched tokens, against real ones", "", real.sum(), padded.sum(), 1.1, at_most=True)
    steps = real.reshape(-1, 8)
    yield Finding(
        "the emptiest of eight ranks, against the fullest", "", steps.max(1).mean(), steps.min(1).mean(), 0.85
    )


def token_files(daemon: int) -> Iterator[Finding]:
    def rate(batches) -> float:
        return take_turn(batches, lambda batch: len(batch[:, ::2048].sum(axis=1)), seconds=1)[1]

    def loop(tokens: np.memmap):
        rng = np.random.default_rng(0)
        while True:
            for rows in rng.permutation(len(tokens) // 2048 - 1)[:99_968].reshape(-1, 64):
                yield np.stack([tokens[row * 2048 : row * 2048 + 2049] for row in rows])

    with tempfile.NamedTemporaryFile(suffix=".bin") as file:
        np.ones(100_001 * 2048, np.uint16).tofile(file.name)
        dataset = fl.read_tokens(file.name, 2048, np.uint16, overlap=1).shuffle(seed=0).batch(64).repeat()
        comparison = alternate(lambda: (rate(dataset), rate(loop(np.memmap(file.name, np.uint16, "r")))), 5)
    yield Finding.of("read_tokens, against a loop over a memory map", "rows/s", comparison, 1)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (mixing, state, streams, mixtures, padding, token_files)}
    run_checks("Sequences", __doc__, checks, with_daemon=True)
