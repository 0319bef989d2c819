"""Shuffles, epochs and seeds."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from feedline_engine.order.permutation import permute
from support.compare import plain


def draw(_, rng):
    return int(rng.integers(1 << 60))


@pytest.mark.parametrize("size", [1, 2, 1024, 1025, 4097, 100_003])
def test_a_permutation_visits_everything_once(size):
    assert np.array_equal(np.sort(permute(np.arange(size), size, 7)), np.arange(size))


def test_small_permutations_are_equally_likely():
    counts = Counter(tuple(permute(np.arange(4), 4, salt).tolist()) for salt in range(2400))
    assert len(counts) == 24
    assert min(counts.values()) > 60


@pytest.mark.parametrize("size", [1500, 50_000])
def test_large_permutations_leave_no_trace_of_neighbours(size):
    order = permute(np.arange(size), size, 1)
    assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 4 / size**0.5
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 4 / size**0.5
    assert len(np.unique(np.diff(order) % size)) > 0.6 * size  # 1 - 1/e by chance


def test_a_billion_indices_shuffle_with_no_table(mode):
    (batch,) = Dataset.range(10**9).shuffle(seed=0).skip(10**8).batch(500).peek()
    assert len(set(batch.tolist())) == 500
    assert batch.min() < 10**8 < 9 * 10**8 < batch.max()


def test_a_buffer_reaches_only_so_far_ahead(mode):
    order = plain(Dataset.range(3000).shuffle(100, seed=0))
    assert sorted(order) == list(range(3000))
    assert 90 < max(value - position for position, value in enumerate(order)) < 100


def test_each_iteration_is_the_next_epoch(mode):
    dataset = Dataset.range(50).shuffle(seed=1)
    first, second = plain(dataset), plain(dataset)
    assert first != second
    assert dataset.peek(50) == plain(dataset.iterator(epoch=2))
    assert iter(dataset).epoch == 2
    dataset.set_epoch(1)
    assert plain(dataset) == second


def test_seed_and_epoch_are_hashed_as_a_pair(debug):
    orders = [plain(Dataset.range(50).shuffle(seed=seed).iterator(epoch)) for seed, epoch in [(0, 1), (1, 0)]]
    assert orders[0] != orders[1]


def test_repeat_reshuffles_unless_told_not_to(mode):
    again, same = (plain(Dataset.range(30).shuffle(None, 0, flag).repeat(2)) for flag in (True, False))
    assert again[:30] != again[30:]
    assert same[:30] == same[30:]


def test_no_two_elements_passes_shards_or_epochs_draw_alike(mode):
    dataset = Dataset.range(20).repeat(2).with_options(fl.Options(seed=0))
    shards = (dataset.shard(2, index).random_map(draw) for index in range(2))
    draws = [value for shard in shards for epoch in range(2) for value in shard.iterator(epoch)]
    assert len(set(draws)) == 80


def test_a_seed_comes_from_the_options_then_a_shuffle_then_chance(debug):
    def draws(shuffle_seed, seed):
        dataset = Dataset.range(5).shuffle(seed=shuffle_seed).random_map(draw)
        return sorted(dataset.with_options(fl.Options(seed=seed)))

    assert draws(1, 9) == draws(2, 9)
    assert draws(1, None) == draws(1, None) != draws(2, None)
    assert draws(None, None) != draws(None, None)


def test_global_generators_never_repeat_and_can_be_seeded(daemon):
    dataset = Dataset.range(200).map(lambda _: (random.random(), np.random.random()))
    assert len({*itertools.chain(*dataset), *itertools.chain(*dataset)}) == 800
    seeded = dataset.with_options(fl.Options(seed=3, seed_globals=True))
    on_daemon = list(seeded.iterator(0))
    fl.enable_debug_mode()
    try:
        assert list(seeded.iterator(0)) == on_daemon != list(seeded.iterator(1))
    finally:
        fl.enable_debug_mode(False)


def test_seeding_globals_leaves_the_trainers_own_generators_alone(mode):
    dataset = Dataset.range(3).map(lambda _: random.random()).with_options(fl.Options(seed_globals=True))
    before = random.getstate()
    assert len(set(dataset)) == 3
    assert random.getstate() == before
