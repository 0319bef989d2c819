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
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as arrow_dataset
import pyarrow.parquet as pq

import feedline as fl
from feedline.session import addresses
from intervals import alternate, take_turn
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


def other_columns(rows: int) -> dict[str, pa.Array]:
    """A column of each kind that is more than plain numbers."""
    rng = np.random.default_rng(1)
    gaps, bounds = rng.random(rows) < 0.1, np.append(0, rng.integers(20, size=rows)).cumsum()
    words = pa.array([f"word{n}" for n in range(5000)])
    return {
        "nullable": pa.array(rng.random(rows), mask=gaps),
        "nullable text": words.take(pa.array(rng.integers(len(words), size=rows), mask=gaps)),
        "decimal": pa.array(rng.random(rows).round(4) * 100).cast(pa.decimal128(9, 2)),
        "ragged": pa.ListArray.from_arrays(bounds, rng.integers(1 << 20, size=bounds[-1])),
        "lists of text": pa.ListArray.from_arrays(
            bounds // 4, words.take(rng.integers(5000, size=bounds[-1] // 4))
        ),
    }


def numpy_batches(path: Path, columns: list[str], size: int, filter: Any) -> Iterable[Any]:
    """What a trainer needs, and what Feedline gives, epoch after epoch. Only pyarrow's datasets can filter."""
    while True:
        if filter is None:
            batches = pq.ParquetFile(path).iter_batches(size, columns=columns)
        else:
            batches = arrow_dataset.dataset(path).to_batches(columns=columns, filter=filter, batch_size=size)
        for batch in batches:
            yield {name: array.to_numpy(False) for name, array in zip(columns, batch.columns, strict=True)}


def measure(start: Callable[[], Iterable[Any]], seconds: float, pid: int) -> tuple[float, float]:
    """Read at least an epoch. Return rows a second, and CPU µs a row."""
    cpu = time.process_time() + cpu_seconds([pid])
    count, rate = take_turn(start(), lambda batch: len(batch["label"]), seconds, ROWS)
    return rate, (time.process_time() + cpu_seconds([pid]) - cpu) / count * 1e6


def one_round(entrants: Iterable[Callable[[], Iterable[Any]]], seconds: float, pid: int) -> list[float]:
    """Return each entrant's rate, and then the CPU time of each."""
    rates, costs = zip(*(measure(start, seconds, pid) for start in entrants), strict=True)
    return [*rates, *costs]


def compare_rates(folder: Path, table: pa.Table, args: argparse.Namespace) -> None:
    """Each kind of column is read beside the 22 numeric ones, or with `--alone` beside the label only."""
    numbers, others = table.column_names[: 1 if args.alone else -1], other_columns(ROWS)
    for name, column in others.items():
        table = table.append_column(name, column)
    pq.write_table(table, path := folder / "clicks.parquet", row_group_size=GROUP)
    cases: dict[str, tuple[list[str], dict[str, Any]]] = {
        "numbers": ([], {}),
        "text": (["query"], {}),
        **{name: ([name], {}) for name in others},
        "nullable, filled": (["nullable"], {"fill_nulls": 0}),
        "filter": ([], {"filter": pc.field("dense0") > 0}),
    }
    with daemon(folder, "rates") as pid:
        for label, (more, options) in cases.items():
            rows = fl.read_parquet(path, columns := numbers + more, **options)
            ours = rows.ragged_batch(args.batch) if label == "ragged" else rows.batch(args.batch)
            entrants = ours.repeat, partial(numpy_batches, path, columns, args.batch, options.get("filter"))
            one_round(entrants, 0, pid)  # This warms up.
            comparison = alternate(partial(one_round, entrants, args.seconds, pid), args.rounds)
            rate, peer, cpu, peer_cpu = comparison.medians
            print(
                f"{label:17}{rate:12,.0f} rows/s ({cpu:.2f} CPU µs a row), pyarrow{peer:12,.0f} ({peer_cpu:.2f}): "
                f"{comparison} (target 0.9)"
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
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--alone", action="store_true", help="leave out the numeric columns")
    args, table = parser.parse_args(), click_log(ROWS)
    with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        compare_rates(Path(folder), table, args)
        compare_memory(Path(folder), table, args.batch)


if __name__ == "__main__":
    main()
