"""Whole shuffles of files that have no index, and of filtered elements."""

import json
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from support.compare import in_debug_mode, on_daemon, plain, read_in_legs
from support.corpora import shards, tokens, write_gzipped

SHAPES = {
    "plain": lambda ds: ds.shuffle(seed=0),
    "filtered first": lambda ds: ds.filter(lambda n: n % 3).map(lambda n: -n).shuffle(seed=0),
    "in bytes": lambda ds: ds.shuffle(seed=0, buffer_bytes=3000),
    "packed": lambda ds: ds.shuffle(seed=0).repeat(2).map(tokens).pack(40).shuffle(9),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_order_is_one_in_both_modes_and_across_resumes(daemon, shape):
    dataset = SHAPES[shape](shards(30, 0, 95, 1, *[20] * 14))
    whole = in_debug_mode(dataset)
    assert on_daemon(dataset) == whole != in_debug_mode(dataset, 1)
    assert read_in_legs(dataset, [0, 1, 99, 50, 50, 7, 1000, 5]) == whole


def test_the_order_is_part_of_the_format(debug):
    dataset = shards(*[10] * 30, shuffle_buffer=20).shuffle(seed=0)
    order = plain(dataset.iterator(0))
    assert sorted(order) == list(range(300))
    assert order[::50] == [2, 117, 43, 175, 85, 33]


def test_a_block_is_bounded_in_bytes(start_daemon, tmp_path):
    daemon = start_daemon()
    rows = fl.read_jsonl(write_gzipped(tmp_path / "corpus", [40] * 60, padding=50_000))
    with iter(rows.shuffle(seed=0, buffer_bytes="8MB").prefetch(1)) as iterator:
        next(iterator)
        assert daemon.rows_kept() < 50e6  # The corpus has 120 MB.


def test_a_resume_reads_little_and_its_state_is_small(daemon, tmp_path):
    dataset = shards(*[100] * 100, shuffle_buffer=500, log=tmp_path).shuffle(seed=0).batch(10).prefetch(1)
    with dataset.iterator(0) as batches:  # `iter` would go on to open the next epoch's files.
        earlier = {str(n // 100) for batch in islice(batches, 705) for n in batch}
        state, rest = batches.state_dict(), plain(batches)
    assert len(json.dumps(state)) < 2000
    for mark in tmp_path.iterdir():
        mark.unlink()
    with dataset.iterator(state=state) as batches:
        assert next(batches).tolist() == rest[0]
        assert len(earlier & {mark.name for mark in tmp_path.iterdir()}) <= 24


def test_it_mixes_as_well_as_the_buffer_that_it_replaces(debug):
    def files_in_a_batch(**settings):
        order = np.array(plain(shards(*[100] * 100, shuffle_buffer=1000).shuffle(seed=0, **settings)))
        return np.mean([len(set(batch)) for batch in order.reshape(-1, 10) // 100])

    assert files_in_a_batch() > 0.97 * files_in_a_batch(reshuffle_each_iteration=False) > 7


def test_a_whole_shuffle_after_a_filter_has_a_small_state(daemon):
    dataset = fl.Dataset.range(30_000).filter(lambda n: n % 3).shuffle(seed=0).batch(100)
    with iter(dataset) as batches:
        next(batches)
        state, rest = batches.state_dict(), plain(batches)
    assert len(json.dumps(state)) < 2000
    assert plain(dataset.iterator(state=state)) == rest
