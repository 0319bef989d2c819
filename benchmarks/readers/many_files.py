"""List, count and shuffle a folder of many small files, and print the time, and the trainer's share of it."""

import argparse
import io
import os
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl


def parquet() -> bytes:
    pq.write_table(pa.table({"n": range(10)}), out := io.BytesIO())
    return out.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    count = parser.parse_args().files
    for read, suffix, data in (
        (fl.read_jsonl, "jsonl", b'{"n": 1}\n' * 10),
        (fl.read_parquet, "parquet", parquet()),
    ):
        with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
            os.environ["XDG_CACHE_HOME"] = os.path.join(folder, ".cache")
            for number in range(count):
                Path(folder, f"{number:06}.{suffix}").write_bytes(data)
            began, cpu = time.perf_counter(), time.process_time()
            dataset = read(folder)
            assert len(dataset) == 10 * count
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
            next(iter(dataset.shuffle(seed=0).batch(8)))
            print(
                f"{count:,} {suffix} files: len() after {seconds:.1f} s ({cpu:.1f} s of the trainer's CPU), "
                f"a shuffled batch after {time.perf_counter() - began:.1f} s"
            )


if __name__ == "__main__":
    main()
