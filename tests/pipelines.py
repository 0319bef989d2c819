"""Random pipelines. Every step takes any element, so any sequence of steps is a pipeline."""

import zlib

import numpy as np
from hypothesis import strategies as st

import feedline as fl
from feedline import Dataset

small = st.integers(1, 7)
seeds = st.none() | st.integers(0, 3)


def number(*element):
    """A small number that depends on all of an element."""
    total = 0
    for part in element:
        if isinstance(part, dict):
            total += number(*part.values())
        elif isinstance(part, tuple | list | Dataset):
            total += number(*part)
        elif isinstance(part, str | bytes):
            total += zlib.crc32(repr(part).encode())
        elif isinstance(part, np.ndarray) and part.dtype == object:
            total += number(*part.flat)
        elif part is not None:
            total += int(np.sum(part))
        total = total * 31 % 1009
    return total


def fail_sometimes(*element):
    if number(*element) % 11 == 0:
        raise ValueError("unlucky")
    return number(*element)


FUNCTIONS = [
    number,
    fail_sometimes,
    lambda *e: np.arange(number(*e) % 5, dtype=np.int32),
    lambda *e: {"text": f"é{number(*e)}\0", "pair": [float(number(*e)), None]},
    lambda *e: (np.full((70, 70), number(*e), np.float32), b"\0" * (number(*e) % 3)),
    lambda *e: number(*e) if number(*e) % 2 else number(*e) / 2,
]


def draw_noise(*arguments):
    *element, rng = arguments
    return number(*element), rng.integers(1000, size=2)


def calls(method, *arguments, **keywords):
    return st.tuples(st.just(method), st.tuples(*arguments), st.fixed_dictionaries(keywords))


sizes = st.integers(0, 60) | st.just(1500)
SOURCES = [
    sizes.map(Dataset.range),
    sizes.map(lambda n: Dataset.from_sequence([f"item {i}" for i in range(n)])),
    sizes.map(lambda n: Dataset.from_factory(lambda: range(0, 3 * n, 3))),
    sizes.map(
        lambda n: Dataset.from_tensor_slices({"x": np.arange(2.0 * n).reshape(n, 2), "y": np.arange(n)})
    ),
    small.map(lambda n: Dataset.from_tensors((np.arange(n), "one")).repeat(n)),
]
parallel_calls = st.sampled_from([None, None, 1, 2, fl.AUTOTUNE])
STEPS = [
    calls("map", st.sampled_from(FUNCTIONS), parallel_calls),
    calls("random_map", st.just(draw_noise), parallel_calls, seed=seeds),
    calls("batch", small, st.booleans()),
    calls("batch", small, st.booleans(), parallel_calls, collate_fn=st.just(lambda rows: number(*rows))),
    calls("shuffle", st.sampled_from([1, 3, 40, 5000]), seeds, st.booleans()),
    calls("shuffle", st.none(), seeds),
    small.flatmap(lambda n: calls("shard", st.just(n), st.integers(0, n - 1))),
    calls("skip", small),
    calls("take", st.integers(0, 70)),
    calls("repeat", st.integers(0, 3)),
    calls("apply", st.just(lambda ds: ds.repeat().take(90))),
    calls("prefetch", st.sampled_from([1, 50, fl.AUTOTUNE])),
    calls("with_options", st.builds(fl.Options, seed=seeds)),
]


def build(source, steps):
    for method, arguments, keywords in steps:
        source = getattr(source, method)(*arguments, **keywords)
    return source


pipelines = st.builds(build, st.one_of(SOURCES), st.lists(st.one_of(STEPS), min_size=1, max_size=7))
