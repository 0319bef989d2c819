"""The processes that soak.py starts: one that records debug mode's output, trainers, and members of the crowd."""

import hashlib
import json
import logging
import os
import pickle
import signal
import sys
import time
import traceback
from itertools import count
from pathlib import Path

import numpy as np

import feedline as fl
from feedline import Dataset

EPOCHS = 3  # they are read round and round
SHARDS = 12  # of the remote files
STEP_SECONDS = 0.004
STEPS_TO_A_CHECKPOINT = 7


class Loader:
    """`fl.torch.DataLoader`, behind as much of a Dataset's and an Iterator's methods as a trainer here uses."""

    def __init__(self) -> None:
        from torch.utils.data import DistributedSampler

        import feedline.torch

        rows = [np.full(4096, n) for n in range(500)]
        self.epoch, self._sampler = 0, DistributedSampler(rows, 1, 0)
        self._loader = feedline.torch.DataLoader(rows, 8, sampler=self._sampler, num_workers=2)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._sampler.set_epoch(epoch)

    def iterator(self, state: dict | None = None) -> "Loader":
        if state:
            self.set_epoch(state["epoch"])
            self._loader.load_state_dict(pickle.loads(bytes.fromhex(state["loader"])))
        self._batches = iter(self._loader)
        return self

    def state_dict(self) -> dict:
        return {"epoch": self.epoch, "loader": pickle.dumps(self._loader.state_dict()).hex()}

    def __next__(self) -> np.ndarray:
        return next(self._batches).numpy()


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

    def remote():
        lines = fl.read_text(f"{os.environ['SOAK_URL']}/{{0..{SHARDS - 1}}}.txt.gz")
        return lines.shuffle(seed=6).map(int)

    return {
        "remote": lambda: remote().batch(32),
        "streams": lambda: documents().repeat().pack(128).distribute(1, 2, streams=4).batch(4).take(60),
        "loader": Loader,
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
        except KeyboardInterrupt:
            continue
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
        dataset, epochs = make(), []
        for epoch in range(EPOCHS):
            dataset.set_epoch(epoch)
            epochs.append(list(digests(dataset.iterator())))
        Path(folder, f"{name}.json").write_text(json.dumps(epochs))


def interrupt_next(_, frame) -> None:
    """Act on a Ctrl-C only within `next`. Elsewhere it would upset the trainer's own count."""
    if any(each.f_code is fl.Iterator.__next__.__code__ for each, _ in traceback.walk_stack(frame)):
        raise KeyboardInterrupt


def train(name: str, folder: str, progress_file: str) -> None:
    logging.getLogger("feedline").setLevel(logging.ERROR)
    signal.signal(signal.SIGINT, interrupt_next)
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
        iterator, step = dataset.iterator(), 0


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
