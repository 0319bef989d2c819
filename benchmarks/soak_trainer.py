"""The processes that soak.py starts: one that records debug mode's output, trainers, and members of the crowd."""

import hashlib
import json
import logging
import sys
import time
from itertools import count
from pathlib import Path

import numpy as np

import feedline as fl
from feedline import Dataset

EPOCHS = 3  # they are read round and round
STEP_SECONDS = 0.004
STEPS_TO_A_CHECKPOINT = 7


def pipelines() -> dict:
    def image(n, rng):
        time.sleep(0.0005)
        return rng.integers(0, 255, (96, 96, 3), np.uint8), n

    def tokens(n):
        time.sleep(0.0002)
        if n % 97 == 0:
            raise ValueError("corrupt")
        return np.arange(n % 61 + 1, dtype=np.int32) + int(n)

    def documents(start=0):
        return Dataset.range(start, start + 1500).shuffle(seed=1).map(tokens).ignore_errors()

    def images():
        return Dataset.range(1000).shuffle(seed=0).random_map(image)

    def lanes():
        return Dataset.range(30).interleave(lambda n: Dataset.range(50 * n + 1, 50 * n + 40).map(tokens), 4)

    return {
        "images": lambda: images().batch(16),
        "packed": lambda: (
            documents().filter(lambda t: len(t) > 5).pack(128).shuffle(40, seed=2).distribute(1, 2).batch(4)
        ),
        "buckets": lambda: documents().bucket_by_sequence_length(len, [20, 40], [16, 8, 4]),
        "mixture": lambda: Dataset.sample_from_datasets([documents(), lanes()], [2, 1], seed=3).padded_batch(
            16
        ),
        "scan": lambda: documents().scan(0, lambda total, t: (total + len(t), total)).batch(16),
        "cached": lambda: images().take(300).cache().shuffle(50, seed=4).repeat(2).batch(8),
        "shared": lambda: images().filter(lambda _, n: n % 5).share("soak").batch(16),
        "shared too": lambda: images().filter(lambda _, n: n % 5).share("soak").shuffle(30, seed=5).batch(8),
    }


PIPELINES = pipelines()


def digests(iterator: fl.Iterator):
    """Yield a hash of each element, or the text of its error."""
    while True:
        try:
            element = next(iterator)
        except StopIteration:
            return
        except fl.ElementError as error:
            yield str(error).splitlines()[0]
            continue
        leaves = (
            element.values()
            if isinstance(element, dict)
            else element
            if type(element) is tuple
            else [element]
        )
        yield hashlib.sha1(
            b"".join(repr((a.dtype, a.shape)).encode() + a.tobytes() for a in leaves)
        ).hexdigest()


def record(folder: str) -> None:
    fl.enable_debug_mode()
    for name, make in PIPELINES.items():
        dataset = make()
        Path(folder, f"{name}.json").write_text(
            json.dumps([list(digests(iter(dataset))) for _ in range(EPOCHS)])
        )


def train(name: str, folder: str, progress_file: str) -> None:
    logging.getLogger("feedline").setLevel(logging.ERROR)
    expected, path = json.loads(Path(folder, f"{name}.json").read_text()), Path(progress_file)
    saved = json.loads(path.read_text()) if path.exists() else {"checked": 0, "step": 0, "state": None}
    dataset, checked, step = PIPELINES[name](), saved["checked"], saved["step"]
    iterator = dataset.iterator(state=saved["state"])
    while True:
        wanted = expected[iterator.epoch]
        for found in digests(iterator):
            if wanted[step : step + 1] != [found]:
                raise SystemExit(f"WRONG: {name}, epoch {iterator.epoch}, step {step}: {found}")
            checked, step = checked + 1, step + 1
            if checked % STEPS_TO_A_CHECKPOINT == 0:
                partial = path.with_suffix(".partial")
                partial.write_text(
                    json.dumps({"checked": checked, "step": step, "state": iterator.state_dict()})
                )
                partial.replace(path)
            time.sleep(STEP_SECONDS)
        if step != len(wanted):
            raise SystemExit(
                f"WRONG: {name}, epoch {iterator.epoch} ended after {step} of {len(wanted)} steps"
            )
        dataset.set_epoch((iterator.epoch + 1) % EPOCHS)
        iterator, step = iter(dataset), 0


def crowd() -> None:
    dataset = Dataset.counter().map(lambda n: time.sleep(0.002) or n)
    dataset.peek()
    print(flush=True)
    end = float(input())
    with iter(dataset) as iterator:
        for number, element in zip(count(), iterator):
            if element != number:
                raise SystemExit(f"WRONG: element {number} is {element}")
            if time.time() > end:
                print(number)
                return


if __name__ == "__main__":
    {"record": record, "train": train, "crowd": crowd}[sys.argv[1]](*sys.argv[2:])
