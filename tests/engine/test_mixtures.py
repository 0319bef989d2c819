"""Mixtures by length, their statistics, and their read-ahead."""

from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.compare import in_debug_mode, on_daemon, plain, read_in_legs
from support.corpora import shards, tokens
from support.service import wait_until


def corpus(number, length, size=200):
    lengths = Dataset.range(size, name=f"corpus {number}").shuffle(seed=number).repeat()
    return lengths.map(lambda n: np.full(length + n % length, number))


def test_weights_are_shares_of_length(mode):
    mixture = Dataset.sample_from_datasets(
        [corpus(0, 3), corpus(1, 10), corpus(2, 50)], [0.6, 0.3, 0.1], length_fn=len
    )
    with iter(mixture) as iterator:
        documents = list(islice(iterator, 2000))
        sources = iterator.stats()["sources"]
    counts = np.bincount(np.concatenate(documents))
    assert counts / counts.sum() == pytest.approx([0.6, 0.3, 0.1], abs=0.01)
    for number, (name, source) in enumerate(sources.items()):
        taken = sum(document[0] == number for document in documents)
        assert (name, source) == (
            f"corpus {number}",
            {"documents": taken, "tokens": counts[number], "passes": taken / 200},
        )


@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.parametrize("count", [3, 12])
@pytest.mark.parametrize("length_fn", [len, None])
def test_both_modes_and_resumes_agree(daemon, stop, count, length_fn):
    inputs = [shards(9 * n + 20, 4).map(lambda x: tokens(x + 0 // (x - 5))).filter(len) for n in range(count)]
    weights = np.arange(count) % 4 + 1
    mixture = Dataset.sample_from_datasets(inputs, weights, 0, stop, length_fn=length_fn).shuffle(5, seed=0)
    whole = in_debug_mode(mixture)
    assert on_daemon(mixture) == whole
    assert read_in_legs(mixture, [1, 7, 20, 30, 50, 2000]) == whole


def test_new_weights_and_a_new_source_take_effect_at_once(mode):
    inputs = [corpus(0, 3), corpus(1, 10), corpus(2, 5)]
    with iter(Dataset.sample_from_datasets(inputs[:2], [9, 1], length_fn=len)) as iterator:
        list(islice(iterator, 300))
        state = iterator.state_dict()
    changed = Dataset.sample_from_datasets(inputs, [0, 1, 3], length_fn=len)
    with changed.iterator(state=state, strict=False) as iterator:
        counts = np.bincount(np.concatenate(list(islice(iterator, 300))))
    assert counts / counts.sum() == pytest.approx([0, 0.25, 0.75], abs=0.01)


@pytest.mark.parametrize(("overflow", "lost"), [("truncate", [2, 7, 0, 0]), ("drop", [0, 0, 2, 15])])
def test_what_packing_loses_is_counted(mode, overflow, lost):
    with iter(Dataset.from_sequence([[1] * n for n in (2, 9, 4, 1, 6)]).pack(4, overflow)) as iterator:
        plain(iterator)
        assert list(iterator.stats()["packing"].values()) == lost


def test_tokens_are_counted_where_they_are_packed(mode):
    inputs = [Dataset.range(5, name="a").map(tokens), Dataset.range(9, name="b").map(tokens)]
    with iter(Dataset.sample_from_datasets(inputs, seed=0).pack(16)) as iterator:
        plain(iterator)
        assert iterator.stats()["sources"]["b"] == {
            "documents": 9,
            "tokens": sum(len(tokens(n)) for n in range(9)),
            "passes": 1,
        }


def test_many_inputs_share_one_read_ahead(start_daemon):
    daemon = start_daemon(memory=128 << 20)
    part = Dataset.range(10**6).map(lambda n: np.full(2048, n)).filter(lambda row: True)
    with iter(Dataset.sample_from_datasets([part] * 60, seed=0).batch(32).prefetch(2)) as iterator:
        list(islice(iterator, 60))
        wait_until(lambda: all(worker["state"] == "idle" for worker in daemon.status()["workers"]))
        assert daemon.status()["memory"]["spilled"] == 0


def test_a_bad_length_fails_its_element(debug):
    mixture = Dataset.sample_from_datasets([Dataset.range(3)], length_fn=lambda n: n - 1)
    with pytest.raises(fl.ElementError, match="length_fn must return a whole number"):
        next(iter(mixture))
