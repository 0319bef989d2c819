"""Read Parquet into batches with Feedline and with pyarrow in turn, and print rates, ratios and memory."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from feedline.session import addresses
from usage import cpu_seconds, pss_bytes

ROWS = 400_000
GROUP = 100_000


def click_log(rows: int) -> pa.Table:
    """A label, 13 dense features and 8 ids, as a recommender reads them, and a line of text."""
    rng = np.random.default_rng(0)
    columns = {"label": rng.integers(2, size=rows, dtype=np.int32)}
    columns |= {f"dense{n}": rng.standard_normal(rows, np.float32) for n in range(13)}
    columns |= {f"id{n}": rng.integers(10 ** (n + 1), size=rows) for n in range(8)}
    queries = pa.array([f"where to buy item {n} near me" for n in range(50_000)])
    return pa.table(columns | {"query": queries.take(rng.integers(len(queries), size=rows))})


@contextmanager
def daemon(folder: Path, name: str) -> Iterator[int]:
    os.environ["FEEDLINE_ADDRESS"] = address = str(folder / f"{name}.sock")
    addresses.start_daemon(address, None, None)
    try:
        yield fl.connect(address).status()["pid"]
    finally:
        fl.connect(address).stop()


def arrow_batches(path: Path, columns: list[str], size: int) -> Iterable[Any]:
    return pq.ParquetFile(path).iter_batches(size, columns=columns)


def numpy_batches(path: Path, columns: list[str], size: int) -> Iterable[Any]:
    """What a trainer needs, and what Feedline gives."""
    for batch in arrow_batches(path, columns, size):
        yield {name: array.to_numpy(False) for name, array in zip(columns, batch.columns, strict=True)}


def measure(epoch: Callable[[], Iterable[Any]], seconds: float, pid: int) -> tuple[float, float]:
    """Read whole epochs. Return rows a second, and CPU µs a row."""
    count, cpu, began = 0, time.process_time() + cpu_seconds([pid]), time.perf_counter()
    while not count or time.perf_counter() - began < seconds:
        count += sum(len(batch["label"]) for batch in epoch())
    rate = count / (time.perf_counter() - began)
    return rate, (time.process_time() + cpu_seconds([pid]) - cpu) / count * 1e6


def compare_rates(folder: Path, table: pa.Table, args: argparse.Namespace) -> None:
    pq.write_table(table, path := folder / "clicks.parquet", row_group_size=GROUP)
    with daemon(folder, "rates") as pid:
        for label, columns in {"numbers": table.column_names[:-1], "with text": table.column_names}.items():
            entrants = {
                "feedline": fl.read_parquet(path, columns).batch(args.batch).__iter__,
                "iter_batches": partial(arrow_batches, path, columns, args.batch),
                "iter_batches to numpy": partial(numpy_batches, path, columns, args.batch),
            }
            rounds = [
                [measure(epoch, seconds, pid) for epoch in entrants.values()]
                for seconds in [0, *[args.seconds] * args.rounds]
            ][1:]  # the first warms up
            for number, name in enumerate(entrants):
                rate, cpu = np.median([each[number] for each in rounds], axis=0)
                ratio = median(each[0][0] / each[number][0] for each in rounds)
                print(
                    f"{label:10} {name:22} {rate:12,.0f} rows/s {cpu:6.2f} CPU µs/row"
                    + f"   feedline is {ratio:.2f}x" * bool(number)
                )


def compare_memory(folder: Path, table: pa.Table, batch: int) -> None:
    """Each file is one row group, and is read by a fresh daemon."""
    for times in (1, 10):
        path = folder / f"{times}.parquet"
        pq.write_table(pa.concat_tables([table] * times), path, ROWS * times, use_dictionary=False)
        with daemon(folder, f"memory{times}") as pid:
            every = ROWS * times // batch // 10 + 1
            batches = enumerate(fl.read_parquet(path).batch(batch))
            peak = max(pss_bytes([pid]) for number, _ in batches if number % every == 0)
        print(
            f"file of {path.stat().st_size / 1e6:4.0f} MB: daemon and workers peak at {peak / 1e6:.0f} MB PSS"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.4)
    args, table = parser.parse_args(), click_log(ROWS)
    with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        compare_rates(Path(folder), table, args)
        compare_memory(Path(folder), table, args.batch)


if __name__ == "__main__":
    main()
