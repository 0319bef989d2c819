"""Next-epoch prefetch."""

import gc

import numpy as np
import pytest

import feedline as fl
from support.compare import in_debug_mode, outcomes
from support.service import Calls, wait_until

COUNT = 8  # so few that prefetch holds a whole epoch


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls")


def noted(calls):
    return fl.Dataset.range(COUNT).shuffle(seed=0).map(calls.noting())


def wait_for_epochs(calls, epochs):
    """Until the last of so many has been begun."""
    wait_until(lambda: calls.seen().total() > (epochs - 1) * COUNT)


SHAPES = {
    "indexed": lambda ds: ds.random_map(lambda n, rng: rng.random(20_000) + n).batch(2),
    "filtered": lambda ds: ds.filter(lambda n: n % 3).shuffle(3).batch(2),
    "scanned": lambda ds: ds.scan(np.int64(0), lambda total, n: (total + n, total)),
    "prefetched": lambda ds: ds.batch(2).prefetch(2),
    "distributed": lambda ds: ds.filter(lambda n: n % 3).distribute(1, 2),
    "shared": lambda ds: ds.batch(2).share("next epoch"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_next_epoch_is_begun_unasked_and_then_used(daemon, calls, shape):
    dataset, epochs = SHAPES[shape](noted(calls)), []
    for epoch in range(3):
        dataset.set_epoch(epoch)
        epochs.append(outcomes(iter(dataset)))
        wait_for_epochs(calls, epoch + 2)
    assert set(calls.seen().values()) <= {3, 4}
    assert epochs == [in_debug_mode(dataset, epoch) for epoch in range(3)]


def test_an_epoch_asked_for_by_number_prefetches_no_next_one(daemon, calls):
    dataset = noted(calls)
    for epoch in (0, 5, 9):
        assert sorted(dataset.iterator(epoch)) == list(range(COUNT))
    assert calls.seen() == dict.fromkeys(range(COUNT), 3)


def test_training_and_validation_both_prefetch_their_next_epoch(daemon, tmp_path):
    counts = [Calls(tmp_path / name) for name in ("training", "validation")]
    datasets = list(map(noted, counts))
    for epoch in range(3):
        for dataset, calls in zip(datasets, counts, strict=True):
            list(dataset)
            wait_for_epochs(calls, epoch + 2)
    assert {max(calls.seen().values()) for calls in counts} == {4}


def test_a_changed_function_drops_what_was_made(daemon, calls):
    settings = {"add": 0}
    dataset = noted(calls).map(lambda n: n + settings["add"])
    list(dataset)
    wait_for_epochs(calls, 2)
    settings["add"] = 100
    assert sorted(dataset) == list(range(100, 100 + COUNT))


def test_a_changed_variable_drops_what_was_made(daemon, calls):
    added = fl.Variable("added between epochs", 0)
    dataset = noted(calls).map(lambda n: n + added.read())
    list(dataset)
    wait_for_epochs(calls, 2)
    added.assign(100)
    assert sorted(dataset) == list(range(100, 100 + COUNT))


@pytest.mark.parametrize("epoch", [0, 7])
def test_set_epoch_drops_what_was_made(daemon, calls, epoch):
    dataset = noted(calls)
    list(dataset)
    wait_for_epochs(calls, 2)
    dataset.set_epoch(epoch)
    assert outcomes(iter(dataset)) == in_debug_mode(dataset, epoch) != in_debug_mode(dataset, 1)


def test_an_error_in_the_next_epoch_waits_for_its_turn(daemon, calls):
    dataset = noted(calls).map(lambda n: 1 // int(n))
    first = outcomes(iter(dataset))
    wait_for_epochs(calls, 2)
    assert [first, outcomes(iter(dataset))] == [in_debug_mode(dataset, epoch) for epoch in range(2)]


def test_deleting_the_dataset_frees_what_was_made(start_daemon, calls):
    daemon, weights = start_daemon(), np.ones(50_000)
    dataset = noted(calls).map(lambda n: weights * n).filter(lambda row: row[0] % 3)
    assert sum(1 for _ in dataset) == 5
    wait_for_epochs(calls, 2)
    del dataset
    gc.collect()
    wait_until(lambda: not any(daemon.status()["memory"][part] for part in ("rows", "used")))
    wait_until(lambda: daemon.status()["memory"]["inputs"] < 1000)  # The process's settings stay.
