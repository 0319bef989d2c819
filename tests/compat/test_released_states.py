"""Iterator states that an earlier release saved, and ranks' orders. Users resume from these, so they never change."""

import json
from pathlib import Path

import numpy as np
import pytest
from released_states import PIPELINES, kept, numbers, stream

from feedline import Dataset
from support.compare import plain, plain_value

FOLDER = Path(__file__).parent / "stored" / "states"


def golden(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def rest_of(iterator):
    return json.loads(json.dumps(list(map(plain_value, iterator))))


def comparable(name, elements):
    """That release padded labels as it did tokens. Only the labels of real tokens are promised."""
    if "labels" not in name:
        return elements
    tokens = [np.array(element["input_ids"]) for element in elements]
    real = [(each != 0) & (each != 99) for each in tokens]
    return [
        element | {"labels": np.array(element["labels"])[chosen].tolist()}
        for element, chosen in zip(elements, real, strict=True)
    ]


@pytest.mark.parametrize("name", PIPELINES)
def test_a_saved_state_gives_the_saved_elements(mode, name):
    saved, dataset = golden(name), PIPELINES[name]()
    assert comparable(name, rest_of(dataset.iterator(state=saved["state"]))) == comparable(
        name, saved["rest"]
    )
    if "next_epoch" in saved:
        assert comparable(name, rest_of(dataset)) == comparable(name, saved["next_epoch"])


@pytest.mark.parametrize("name", PIPELINES)
def test_a_state_of_another_python_gives_them_too(debug, name):
    saved = golden(name)
    rest = rest_of(PIPELINES[name]().iterator(state=saved["state"] | {"python": "3.0"}))
    assert comparable(name, rest) == comparable(name, saved["rest"])


@pytest.mark.parametrize("name", [name for name in PIPELINES if not name.startswith("unseeded")])
def test_this_release_writes_the_same_positions(debug, name):
    saved = golden(name)["state"]
    with PIPELINES[name]().iterator(saved["epoch"]) as iterator:
        for _ in range(saved["position"]):
            next(iterator)
        state = iterator.state_dict()
    for field in ("position", "over", "marks", "salts", "ranks"):
        # A shuffled cache is read by position, so it has no marks.
        assert state.get(field) == ({} if (name, field) == ("ops", "marks") else saved.get(field))


def test_a_saved_state_of_to_torch_resumes(debug):
    saved, tensors = golden("to-torch"), PIPELINES["indexed"]().to_torch()
    tensors.load_state_dict(saved["state"])
    assert rest_of(tensors) == saved["rest"]
    assert rest_of(tensors) == saved["next_epoch"]


def test_a_saved_state_restores_other_numbers_of_ranks(debug):
    saved, whole = golden("distribute"), numbers(60).shuffle(seed=7).filter(kept)
    rest = rest_of(whole.distribute(0, 1).iterator(state=saved["state"]))
    assert rest == rest_of(whole.iterator(1))[20:]
    assert rest[1::2] == [n for batch in saved["rest"] for n in batch]


SHARES = {
    "drop": lambda rank: numbers(10).shuffle(seed=7).distribute(rank, 3),
    "pad": lambda rank: numbers(10).shuffle(seed=7).distribute(rank, 3, "pad"),
    "mask": lambda rank: numbers(4).distribute(rank, 3, "mask"),
    "filtered": lambda rank: numbers(16).shuffle(seed=7).filter(kept).distribute(rank, 3),
    "own streams": lambda rank: Dataset.from_streams(stream, 6).distribute(rank, 3).take(5),
    "all streams": lambda rank: Dataset.from_streams(stream, 2).distribute(rank, 3).take(5),
}
# What ranks 0, 1 and 2 get in epoch 0.
ORDERS = {
    "drop": [[0, 6, 1], [7, 4, 3], [2, 5, 8]],
    "pad": [[0, 6, 1, 9], [7, 4, 3, 0], [2, 5, 8, 7]],
    "mask": [[(0, True), (3, True)], [(1, True), (0, False)], [(2, True), (1, False)]],
    "filtered": [[14, 13, 5], [7, 2, 1], [11, 4, 10]],
    "own streams": [[2, 305, 5, 302, 1], [104, 401, 103, 404, 100], [203, 502, 200, 500, 205]],
    "all streams": [[2, 103, 4, 101, 2], [104, 1, 101, 4, 100], [5, 100, 5, 103, 1]],
}


@pytest.mark.parametrize("name", SHARES)
def test_each_ranks_order(mode, name):
    assert [plain(SHARES[name](rank)) for rank in range(3)] == ORDERS[name]
