"""The pipelines of the stored iterator states. A state holds a digest of each function here, so edit none."""

import random
from pathlib import Path

import numpy as np

import feedline as fl
from feedline import Dataset

PROJECT = Path(__file__).parent / "project"
numbers = Dataset.range


def kept(n):
    return n % 3 != 0


def words(n):
    return [int(n)] * (int(n) % 5 + 1)


def lane(n):
    return Dataset.range(10 * n, 10 * n + n % 4 + 1)


def stream(n):
    return Dataset.range(100 * n, 100 * n + 6).shuffle(seed=7).filter(kept).repeat()


def documents():
    return numbers(30).shuffle(seed=7).filter(kept).map(words)


def labelled(n):
    tokens = np.arange(1, n % 4 + 2)
    return {"input_ids": tokens, "labels": tokens + 10}


def unlabelled(n):
    return {"input_ids": np.arange(1, n % 4 + 2)}


def jittered(n, rng):
    return int(n), int(rng.integers(1000))


def drawing(n):
    return int(n), random.randrange(1000), int(np.random.randint(1000))


def added(total, n):
    return total + int(n), total + int(n)


def counted():
    yield from range(12)


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, n):
        self.calls += 1
        return int(n), self.calls


def large_array():
    return np.arange(400_000, dtype=np.int32).reshape(10, -1)


def row_sum(row):
    return int(row.sum())


#: Each makes its dataset anew, since resuming changes a dataset's epoch and drawn seeds.
PIPELINES = {
    "indexed": lambda: numbers(40).shuffle(seed=7).batch(4),
    "unseeded": lambda: numbers(20).shuffle().filter(kept).shuffle(3),
    "buffer": lambda: numbers(30).filter(kept).shuffle(5, seed=7).repeat(2).take(25),
    "mixture": lambda: Dataset.sample_from_datasets(
        [numbers(4, name="few"), numbers(100, 120, name="many").filter(kept)], [1, 2], seed=7
    ).shuffle(3, seed=7),
    "interleave": lambda: numbers(8).shuffle(seed=7).interleave(lane, 3, 2).shuffle(3, seed=7),
    "buckets": lambda: documents().bucket_by_sequence_length(len, [3, 5], [3, 2, 2]),
    "pack": lambda: documents().pack(6, eos=99).shuffle(2, seed=7),
    "distribute": lambda: numbers(60).shuffle(seed=7).filter(kept).distribute(1, 2).batch(2),
    "streams": lambda: Dataset.from_streams(stream, 4).distribute(1, 2).take(12),
    "unseeded-random-map": lambda: numbers(12).shuffle().random_map(jittered),
    "unseeded-zip": lambda: Dataset.zip(numbers(9).shuffle(), numbers(9).shuffle()),
    "unseeded-take": lambda: numbers(20).shuffle().take(8),
    "take": lambda: numbers(20).shuffle(seed=7).take(8),
    "skip": lambda: numbers(20).shuffle(seed=7).skip(8),
    "skip-fixed-order": lambda: numbers(20).shuffle(seed=7, reshuffle_each_iteration=False).skip(8),
    "distribute-padded": lambda: numbers(25).shuffle(seed=7).distribute(2, 3, "pad").random_map(jittered),
    "seed-option": lambda: numbers(12).shuffle().random_map(jittered).with_options(fl.Options(seed=3)),
    "seed-globals": lambda: numbers(9).map(drawing).with_options(fl.Options(seed=3, seed_globals=True)),
    "unseeded-globals": lambda: numbers(9).map(drawing).with_options(fl.Options(seed_globals=True)),
    "sequential": lambda: numbers(9).shuffle(seed=7).map(Counting(), num_parallel_calls=1),
    "scan": lambda: numbers(9).shuffle(seed=7).scan(0, added),
    "generator": lambda: Dataset.from_generator(counted).batch(2),
    "pack-labels": lambda: numbers(20).shuffle(seed=7).map(labelled).pack(6, "truncate"),
    "pack-labels-eos": lambda: numbers(20).map(labelled).pack(7, eos=99),
    "padded-labels": lambda: numbers(16).shuffle(seed=7).map(labelled).padded_batch(3),
    "tokens": lambda: numbers(20).shuffle(seed=7).map(unlabelled).batch_by_tokens(8),
    "concatenate": lambda: numbers(5).concatenate(numbers(10, 15)).shuffle(seed=7),
    "large-slices": lambda: Dataset.from_tensor_slices(large_array()).shuffle(seed=7).map(row_sum),
    "large-sequence": lambda: Dataset.from_sequence(large_array()).shuffle(seed=7).map(row_sum),
    "long-list": lambda: Dataset.from_sequence([f"name {n}" for n in range(5000)]).shuffle(seed=7).take(8),
    "text": lambda: fl.read_text(PROJECT / "lines.txt").shuffle(seed=7).repeat(3),
    "ops": lambda: numbers(9).map(fl.ops.cast("float32")).map(fl.ops.sqrt()).cache().shuffle(seed=7),
    "yaml": lambda: fl.from_yaml(PROJECT / "shuffled.yaml"),
}
