"""Shuffled samples of tar shards: Feedline against the webdataset package, in alternating epochs.

Both give batches of undecoded samples to this process. The peer runs in this process and, where PyTorch
is installed, in a DataLoader's workers; the ratio is to the faster of the two.
"""

import argparse
import importlib.util
import io
import os
import random
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import feedline as fl

BATCH = 64


def write_shards(folder: Path, shards: int, samples: int, size: int) -> list[str]:
    rng, paths = random.Random(0), [str(folder / f"shard-{n:03}.tar") for n in range(shards)]
    for number, path in enumerate(paths):
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as shard:
            for key in range(number, samples, shards):
                image = rng.randbytes(rng.randrange(size // 2, size * 3 // 2))
                for extension, data in (("jpg", image), ("cls", b"%d" % (key % 1000))):
                    info = tarfile.TarInfo(f"{key:08}.{extension}")
                    info.size = len(data)
                    shard.addfile(info, io.BytesIO(data))
    return paths


def entrants(paths: list[str]) -> dict[str, Callable[[], Iterable[int]]]:
    """Each gives an epoch's batch sizes."""
    ours = fl.read_webdataset(paths).shuffle(seed=0).batch(BATCH)
    found = {"feedline": lambda: (len(batch["jpg"]) for batch in ours)}
    if importlib.util.find_spec("webdataset") is None:
        print("webdataset: not installed, skipped")
        return found
    import webdataset

    peer = webdataset.WebDataset(paths, shardshuffle=100).shuffle(1000).to_tuple("jpg", "cls").batched(BATCH)
    found["webdataset"] = lambda: (len(images) for images, _ in peer)
    if importlib.util.find_spec("torch"):
        workers = min(len(os.sched_getaffinity(0)), len(paths))
        loader = webdataset.WebLoader(peer, batch_size=None, num_workers=workers, persistent_workers=True)
        found[f"webdataset, {workers} workers"] = lambda: (len(images) for images, _ in loader)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--samples", type=int, default=4000)
    parser.add_argument("--bytes", type=int, default=20_000, help="the mean size of an image")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        readers = entrants(write_shards(Path(folder), arguments.shards, arguments.samples, arguments.bytes))
        rates: dict[str, list[float]] = {name: [] for name in readers}
        for _ in range(1 + arguments.rounds):  # the first starts workers and makes the index
            for name, epoch in readers.items():
                began = time.perf_counter()
                assert sum(epoch()) == arguments.samples
                rates[name].append(arguments.samples / (time.perf_counter() - began))
    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
    for name, median in medians.items():
        print(f"{name:24}{median:10,.0f} samples/s (first epoch {rates[name][0]:,.0f})")
    ours = medians.pop("feedline")
    if medians:
        print(f"ratio {ours / max(medians.values()):.2f} (target 2)")


if __name__ == "__main__":
    main()
