"""Stacking a few elements at a time gives what stacking all at once does, errors too."""

from collections import namedtuple

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline_protocol.elements.collate import LARGE, Stacker, stack
from feedline_protocol.elements.structure import map_leaves

Pair = namedtuple("Pair", "left right")

LEAVES = [
    lambda n: np.full(LARGE, n, np.uint8),
    lambda n: np.full(LARGE, n, np.float32),
    lambda n: np.full(LARGE, n, ">f4"),
    lambda n: np.full(LARGE, n % 2, bool),
    lambda n: (np.arange(2 * LARGE, dtype=np.int32).reshape(2, -1) + n).T,
    lambda n: np.full(LARGE, "text"),
    lambda n: torch.full((LARGE,), n, dtype=torch.float32),
    lambda n: torch.full((LARGE,), n, dtype=torch.bfloat16),
    lambda n: torch.full((LARGE,), n, dtype=torch.int16),
    lambda n: np.full(3, n),
    lambda n: n,
    str,
    lambda n: None,
]
FORMS = [
    lambda a, b: a,
    lambda a, b: (a, b),
    Pair,
    lambda a, b: {"a": a, "b": b},
    lambda a, b: {"b": b, "a": a},
    lambda a, b: {"a": [a, b], "b": ()},
]
recipes = st.tuples(st.sampled_from(FORMS), st.sampled_from(LEAVES), st.sampled_from(LEAVES))


def described(leaf):
    if isinstance(leaf, torch.Tensor):
        return f"{leaf.dtype} {leaf.shape} {hash(leaf.double().numpy().tobytes())}"
    content = repr(leaf.reshape(-1)[::997].tolist()) if leaf.dtype == object else hash(leaf.tobytes())
    return f"{leaf.dtype} {leaf.shape} {content}"


def outcome(make):
    try:
        return repr(map_leaves(described, make()))
    except ValueError as error:
        return str(error)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(recipes, recipes, st.integers(0, 2), st.sets(st.integers(0, 5), max_size=2), st.integers(1, 6))
def test_any_slices_give_the_same_batch(usual, other, changed, odd_ones, length):
    odd = (*usual[:changed], other[changed], *usual[changed + 1 :])
    elements = [form(a(n), b(n)) for n in range(6) for form, a, b in [odd if n in odd_ones else usual]]
    stacker = Stacker(6, np.empty)
    for start in range(0, 6, length):
        stacker.add(elements[start : start + length])
    assert outcome(stacker.result) == outcome(lambda: stack(elements))


def test_large_leaves_are_copied_once_as_they_arrive():
    made = []

    def allocate(shape, dtype):
        made.append(np.zeros(shape, dtype))
        return made[-1]

    stacker = Stacker(2, allocate)
    stacker.add([{"image": np.ones(LARGE), "label": 4}])
    assert made[0].sum(axis=1).tolist() == [LARGE, 0]
    stacker.add([{"label": 5, "image": np.ones(LARGE)}])
    batch = stacker.result()
    assert batch["image"] is made[0] and batch["image"].all() and batch["label"].tolist() == [4, 5]
