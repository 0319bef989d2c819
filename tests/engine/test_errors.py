"""Errors say where, what was seen and what to do, and keep their place."""

import os
import signal
import sys
import threading

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.compare import outcomes


def reject_five(n):
    if n == 5:
        raise KeyError("five")
    return n


def test_an_error_comes_in_its_place_and_fails_its_batch(mode):
    iterator = iter(Dataset.range(9).map(reject_five, name="strict").batch(3))
    assert next(iterator).tolist() == [0, 1, 2]
    with pytest.raises(fl.ElementError) as caught:
        next(iterator)
    assert next(iterator).tolist() == [6, 7, 8]
    for part in ("map(reject_five) 'strict' at test_errors.py:", "index 5", 'raise KeyError("five")'):
        assert part in str(caught.value)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("error", [StopIteration, SystemExit])
def test_exceptions_that_end_loops_fail_only_their_element(mode, error):
    class Items:
        def __len__(self):
            return 300

        def __getitem__(self, index):
            if index == 200:
                raise error
            return index

    for dataset in (Dataset.from_sequence(Items()), Dataset.range(300).map(Items().__getitem__)):
        kinds = [kind for kind, *_ in outcomes(iter(dataset))]
        assert (len(kinds), kinds.index("error"), kinds.count("error")) == (300, 200, 1)


def test_a_list_of_paths_names_the_path(mode):
    with pytest.raises(fl.ElementError, match=r"index 1 \('b.jpg'\)"):
        list(Dataset.from_sequence(["a.jpg", "b.jpg"]).map(lambda path: {"a.jpg": 1}[path]))


def test_unlike_shapes_are_named(mode):
    dataset = Dataset.range(4).map(lambda n: {"image": np.zeros((100, 100 + n // 3))}).batch(4)
    with pytest.raises(
        fl.ElementError, match=r"\['image'\] has shape \(100, 100\) in sample 0 but \(100, 101\) in sample 3"
    ):
        dataset.peek()


def test_an_exception_that_cannot_travel_keeps_its_text(daemon):
    def fail(_):
        raise ValueError("held", threading.Lock())

    with pytest.raises(fl.ElementError, match=r"ValueError.*held") as caught:
        Dataset.range(1).map(fail).peek()
    assert caught.value.__cause__ is None


def test_a_function_that_cannot_travel_is_named(daemon):
    lock = threading.Lock()
    with pytest.raises(fl.PipelineError, match=r"map\(<lambda>\) at test_errors.py.*from_factory"):
        iter(Dataset.range(1).map(lambda _: lock.locked()))


def test_a_function_that_workers_cannot_import_fails_at_once(daemon, monkeypatch):
    module = type(sys)("only_here")
    exec("def double(x): return 2 * x", vars(module))
    monkeypatch.setitem(sys.modules, "only_here", module)
    with pytest.raises(fl.PipelineError, match="No module named 'only_here'"):
        Dataset.range(1).map(module.double).peek()


@pytest.mark.parametrize("calls", [None, 1])
def test_an_element_that_kills_workers_is_named(start_daemon, calls):
    start_daemon()
    dataset = Dataset.range(12).map(lambda n: os.kill(os.getpid(), signal.SIGSEGV) if n == 7 else n, calls)
    iterator = iter(dataset.batch(3))
    assert [next(iterator).tolist() for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(fl.ElementError, match=r"(?s)index 7.*SIGSEGV.*test_errors.py"):
        next(iterator)
    assert next(iterator).tolist() == [9, 10, 11]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Dataset.range(3).batch(0), "batch_size must be at least 1, not 0"),
        (lambda: Dataset.range(3).batch(2.5), "must be a whole number, not 2.5"),
        (lambda: Dataset.range(3).shard(2, 2), "index must be at most 1"),
        (lambda: Dataset.range(3).map(3), "must be a function"),
        (lambda: Dataset.range(3).repeat().shuffle(), "Shuffle before repeat"),
        (lambda: Dataset.from_tensor_slices(([1, 2], [1])), r"same first dimension.*\(2,\), \(1,\)"),
        (lambda: Dataset.from_tensor_slices([[1, 2], [1]]), "Use from_sequence"),
        (lambda: Dataset.from_sequence(iter([])), "must have __len__ and __getitem__"),
        (lambda: fl.Options(sead=1), "Did you mean 'seed'"),
    ],
)
def test_bad_arguments_are_refused_as_the_plan_is_built(build, message):
    with pytest.raises(fl.PipelineError, match=message):
        build()


def test_an_absent_daemon_is_named(monkeypatch, address):
    monkeypatch.setenv("FEEDLINE_ADDRESS", address)
    with pytest.raises(fl.DaemonError, match=f"no daemon answers at {address}"):
        iter(Dataset.range(1))
