"""States that were saved by an earlier release, and ranks' orders. Users resume from these, so they never change.

Add files to golden/states-v1, but rewrite none. A state holds a digest of each function here, so edit none either.
"""

import json
from pathlib import Path

import pytest

from compare import plain, plain_value
from feedline import Dataset

FOLDER = Path(__file__).parent / "golden" / "states-v1"
numbers = Dataset.range


def kept(n):
    return n % 3 != 0


def words(n):
    return [int(n)] * (int(n) % 5 + 1)


def lane(n):
    return Dataset.range(10 * n, 10 * n + n % 4 + 1)


def stream(n):
    return Dataset.range(100 * n, 100 * n + 6).shuffle(seed=7).filter(kept).repeat()


documents = numbers(30).shuffle(seed=7).filter(kept).map(words)
PIPELINES = {
    "indexed": numbers(40).shuffle(seed=7).batch(4),
    "unseeded": numbers(20).shuffle().filter(kept).shuffle(3),
    "buffer": numbers(30).filter(kept).shuffle(5, seed=7).repeat(2).take(25),
    "mixture": Dataset.sample_from_datasets(
        [numbers(4, name="few"), numbers(100, 120, name="many").filter(kept)], [1, 2], seed=7
    ).shuffle(3, seed=7),
    "interleave": numbers(8).shuffle(seed=7).interleave(lane, 3, 2).shuffle(3, seed=7),
    "buckets": documents.bucket_by_sequence_length(len, [3, 5], [3, 2, 2]),
    "pack": documents.pack(6, eos=99).shuffle(2, seed=7),
    "distribute": numbers(60).shuffle(seed=7).filter(kept).distribute(1, 2).batch(2),
    "streams": Dataset.from_streams(stream, 4).distribute(1, 2).take(12),
}


def golden(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def rest_of(iterator):
    return list(map(plain_value, iterator))


@pytest.mark.parametrize("name", PIPELINES)
def test_a_saved_state_gives_the_saved_elements(mode, name):
    saved = golden(name)
    assert rest_of(PIPELINES[name].iterator(state=saved["state"])) == saved["rest"]


@pytest.mark.parametrize("name", PIPELINES)
def test_a_state_of_another_python_gives_them_too(debug, name):
    saved = golden(name)
    assert rest_of(PIPELINES[name].iterator(state=saved["state"] | {"python": "3.0"})) == saved["rest"]


@pytest.mark.parametrize("name", sorted(set(PIPELINES) - {"unseeded"}))
def test_this_release_writes_the_same_positions(debug, name):
    saved = golden(name)["state"]
    with PIPELINES[name].iterator(saved["epoch"]) as iterator:
        for _ in range(saved["position"]):
            next(iterator)
        state = iterator.state_dict()
    for field in ("feedline_state", "position", "over", "marks", "salts", "ranks"):
        assert state.get(field) == saved.get(field)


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
