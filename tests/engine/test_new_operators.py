"""A new ordering operator is one class. Debug mode, the daemon, checkpoints and reports need nothing more."""

import json
import os
from itertools import islice
from pathlib import Path

import pytest

import feedline as fl
from feedline import Dataset
from support.compare import debugging, plain
from support.service import Calls, Daemon
from support.toy_operators import ToyDraw, ToyReverse, ToySort


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory):
    """A daemon whose processes all import the toy operators as they start."""
    folder = tmp_path_factory.mktemp("startup")
    (folder / "sitecustomize.py").write_text("import support.toy_operators\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{Path(__file__).parents[1]}", prepend=os.pathsep)
        with Daemon() as daemon:
            yield daemon


def reverse(dataset, size):
    return dataset._then(ToyReverse, f"reverse({size})", None, size=size)


def draw(dataset, count):
    drawn = dataset._then(ToyDraw, "draw", None, count_each=count, seed=1)
    return drawn.random_map(lambda n, rng: (n, rng.integers(1 << 40)), seed=1)


def sort(dataset):
    return dataset._then(ToySort, "sort", None)


def unindexed(count):
    return Dataset.range(count).filter(lambda n: True)


@pytest.mark.parametrize("numbers", [Dataset.range, unindexed])
def test_output(mode, numbers):
    assert plain(reverse(numbers(8), 3)) == [2, 1, 0, 5, 4, 3, 7, 6]
    assert plain(reverse(numbers(4), None)) == plain(reverse(numbers(4), 10**12)) == [3, 2, 1, 0]
    assert plain(reverse(numbers(0), 3)) == plain(reverse(numbers(0), None)) == []
    assert plain(reverse(numbers(3).repeat(), 2).take(6)) == [1, 0, 0, 2, 2, 1]
    assert plain(sort(reverse(numbers(7), None))) == [2, 3, 4, 5, 6, 0, 1]


def test_a_span_may_be_longer_than_one_pull(daemon):
    numbers = Dataset.range(600_000).shuffle(1).batch(1)
    assert plain(reverse(numbers, 500_000).take(2)) == [[499_999], [499_998]]


def test_an_indexed_input_stays_indexed(mode):
    dataset = reverse(Dataset.range(10**12), 10)
    assert len(dataset) == 10**12
    assert plain(dataset.skip(10**11).take(2)) == [10**11 + 9, 10**11 + 8]
    with pytest.raises(fl.PipelineError, match="endless"):
        reverse(Dataset.counter(), None).cardinality()


def test_repeated_elements_draw_apart_and_alike_with_or_without_an_index(mode):
    drawn = plain(draw(Dataset.range(10), 6).repeat(2))
    assert plain(draw(unindexed(10), 6).repeat(2)) == drawn
    assert len({noise for _, noise in drawn}) == 36


RESUMED = {
    "indexed": reverse(Dataset.range(11), 4),
    "after a filter": reverse(unindexed(11), 4),
    "one span": reverse(unindexed(6), None),
    "one huge span": reverse(unindexed(6), 10**12),
    "between shuffles": reverse(unindexed(14).shuffle(3, seed=0), 3).shuffle(4, seed=0),
    "repeated": reverse(unindexed(5), 2).repeat(2).batch(2),
    "more outputs": draw(unindexed(9), 5).shuffle(3, seed=0),
    "fewer outputs": draw(unindexed(18), 1).shuffle(2, seed=0),
    "by value": sort(unindexed(12).shuffle(6, seed=0)).shuffle(2, seed=0),
}


@pytest.mark.parametrize("dataset", RESUMED.values(), ids=RESUMED)
def test_resuming_at_every_step(mode, dataset):
    with debugging():
        expected = plain(dataset.iterator(0))
    state = None
    with debugging(mode == "debug"):
        for step in range(len(expected) + 1):
            with dataset.iterator(0, state) as iterator:
                first = plain(islice(iterator, 1))
                state = json.loads(json.dumps(iterator.state_dict()))
                assert first + plain(iterator) == expected[step:]


def test_resuming_reads_only_the_open_span_again(mode, tmp_path):
    calls = Calls(tmp_path / "calls")
    dataset = reverse(Dataset.counter().filter(lambda n: True).map(calls.noting()), 10)
    with iter(dataset) as iterator:
        list(islice(iterator, 73))
        state = iterator.state_dict()
    calls.path.write_text("")
    with dataset.iterator(state=state) as iterator:
        assert plain(islice(iterator, 2)) == [76, 75]
        # The map is sure to have run only for elements that were delivered.
        assert plain(islice(iterator, 5)) == [74, 73, 72, 71, 70]
    assert min(calls.seen()) == 70


def test_reports_show_it(mode):
    assert "reorders positions" in reverse(Dataset.range(9), 3).explain()
    dataset = reverse(unindexed(9), 3)
    assert dataset.explain().splitlines()[-2].split() == ["reverse(3)", "buffers", "3", "references"]
    with iter(dataset) as iterator:
        next(iterator)
        assert iterator.stats()["operators"][-1]["name"] == "reverse(3)"
