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
        elif isinstance(part, tuple | list | Dataset | fl.Ragged):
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


def tokens(*element):
    return np.arange(number(*element) % 13) + 1


def inner(*element):
    n = number(*element)
    return Dataset.range(n, n + n % 5).map(fail_sometimes).shuffle(3)


def endless_inner(*element):
    return Dataset.counter(number(*element)).random_map(draw_noise)


def then(fn, method, *arguments, **keywords):
    """A step that needs one kind of element maps to that kind first."""
    return calls(method, *arguments, **keywords).map(
        lambda step: ("apply", (lambda ds: build(ds.map(fn), [step]),), {})
    )


def joined(how):
    """A step that joins the dataset with a reordered or filtered copy of itself."""
    others = st.sampled_from(
        [lambda ds: ds.skip(2), lambda ds: ds.filter(is_odd), lambda ds: ds.shuffle(5, 1)]
    )
    return others.map(lambda other: ("apply", (lambda ds: how(ds, other(ds)),), {}))


def is_odd(*element):
    return number(*element) % 2


def sampled(dataset, replacement):
    count = dataset.cardinality()
    return dataset.sample(np.arange(count) % 3 + 1, replacement=replacement) if count > 0 else dataset


def part_by_position(dataset):
    try:
        return dataset.split([0.7, 0.3], seed=1)[0]
    except fl.PipelineError:  # it has no length, or repeats elements
        return dataset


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
    sizes.map(lambda n: Dataset.from_generator(lambda: ((i, "g") for i in range(n)))),
    sizes.map(lambda n: Dataset.counter(5, -2).take(n)),
    sizes.map(lambda n: Dataset.random(seed=n).take(n)),
]
parallel_calls = st.sampled_from([None, None, 1, 2, fl.AUTOTUNE])
#: Each operator has a line here: its method's name, and a strategy for each argument.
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
    calls("filter", st.sampled_from([is_odd, fail_sometimes, lambda *_: False])),
    calls("flat_map", st.just(inner)),
    calls("interleave", st.just(inner), small, small, parallel_calls),
    calls("apply", st.just(lambda ds: ds.interleave(endless_inner, 3, 2).take(70))),
    calls("map", st.just(lambda rows: [fail_sometimes(row) + len(rows) for row in rows]), batch_size=small),
    calls("map_all_components", st.just(number)),
    calls("enumerate", small),
    calls("scan", st.just(1), st.just(lambda state, element: (fail_sometimes(state, element),) * 2)),
    calls("take_while", st.just(lambda *e: number(*e) % 29)),
    calls("ignore_errors", limit=st.none() | small, replace=st.booleans()),
    calls("rejection_resample", st.just(is_odd), st.just([0.2, 0.8]), seed=seeds),
    calls("window", small, small, small, st.booleans()),
    calls(
        "group_by_window",
        st.just(lambda *e: number(*e) % 3),
        st.just(lambda _, w: w.map(number).batch(9)),
        small,
    ),
    calls("cache"),
    calls("apply", st.sampled_from([lambda ds: sampled(ds, True), lambda ds: sampled(ds, False)])),
    calls("apply", st.sampled_from([part_by_position, lambda ds: ds.split([0.4, 0.6], key=number)[1]])),
    calls("optimize", st.sampled_from([[], ["map_fusion"]])),
    then(number, "unique"),
    then(tokens, "map", st.sampled_from([fl.ops.add(1), fl.ops.cast("float32")])),
    then(lambda *e: np.int64(number(*e)), "filter", st.just(fl.ops.less(500))),
    then(tokens, "unbatch"),
    then(tokens, "rebatch", small | st.just([1, 4]), st.booleans()),
    then(tokens, "padded_batch", small),
    then(tokens, "ragged_batch", small),
    then(tokens, "bucket_by_sequence_length", st.just(len), st.just([3, 8]), st.just([4, 3, 2])),
    then(tokens, "batch_by_tokens", st.integers(10, 40)),
    then(
        tokens, "pack", st.integers(1, 20), st.sampled_from(["split", "truncate", "drop"]), st.none() | small
    ),
    joined(Dataset.zip),
    joined(Dataset.concatenate),
    joined(lambda *both: Dataset.sample_from_datasets(both, [1, 3])),
    joined(lambda *both: Dataset.sample_from_datasets(both, stop_on_empty_dataset=True, seed=1)),
    joined(
        lambda *both: Dataset.choose_from_datasets(
            both, Dataset.range(80).map(lambda n: n * n % 7 % 3), False
        )
    ),
]


def build(source, steps):
    for method, arguments, keywords in steps:
        source = getattr(source, method)(*arguments, **keywords)
    return source


pipelines = st.builds(build, st.one_of(SOURCES), st.lists(st.one_of(STEPS), min_size=1, max_size=7))
