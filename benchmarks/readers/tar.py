"""Shuffled samples of tar shards: Feedline against the webdataset package, in alternating epochs.

Both give batches of undecoded samples to this process. The peer runs in this process and, where PyTorch
is installed, in a DataLoader's workers; the ratio is to the faster of the two.
"""

import argparse
import importlib.util
import io
import os
import random
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import feedline as fl
from intervals import Comparison, alternate, take_turn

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


def images_in(batch: Any) -> int:
    return len(batch["jpg"] if isinstance(batch, dict) else batch[0])


def entrants(paths: list[str]) -> dict[str, Callable[[], Iterable[Any]]]:
    """Each gives its batches, epoch after epoch."""
    found = {"feedline": fl.read_webdataset(paths).shuffle(seed=0).batch(BATCH).repeat}
    if importlib.util.find_spec("webdataset") is None:
        print("webdataset: not installed, skipped")
        return found
    import webdataset

    peer = webdataset.WebDataset(paths, shardshuffle=100).shuffle(1000).to_tuple("jpg", "cls").batched(BATCH)
    found["webdataset"] = lambda: chain.from_iterable(repeat(peer))
    if importlib.util.find_spec("torch"):
        workers = min(len(os.sched_getaffinity(0)), len(paths))
        loader = webdataset.WebLoader(peer, batch_size=None, num_workers=workers, persistent_workers=True)
        found[f"webdataset, {workers} workers"] = lambda: chain.from_iterable(repeat(loader))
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

        def one_round(seconds: float) -> list[float]:
            ours, *peers = (
                take_turn(start(), images_in, seconds, arguments.samples)[1] for start in readers.values()
            )
            return [ours, max(peers, default=ours), *peers]

        first = Comparison([one_round(0)])  # This starts the workers and makes the index.
        later = alternate(lambda: one_round(1), arguments.rounds)
    for title, comparison in (("first epoch", first), ("later epochs (target 2)", later)):
        ours, _, *peers = comparison.medians
        print(f"{title}: {comparison}" if peers else title)
        for name, median in zip(readers, [ours, *peers], strict=True):
            print(f"  {name:24}{median:10,.0f} samples/s")


if __name__ == "__main__":
    main()
