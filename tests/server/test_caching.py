"""cache() in the daemon's memory."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.compare import in_debug_mode, on_daemon, plain
from support.service import Calls, start_trainer, wait_until

MIB = 1 << 20


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls")


def test_each_element_is_made_once_for_all_epochs_and_readers(mode, calls):
    cached = Dataset.range(300).map(calls.noting()).cache()
    assert plain(Dataset.zip(cached, cached.skip(1))) == [(n, n + 1) for n in range(299)]
    first, second = plain(cached.shuffle(seed=0)), plain(cached.shuffle(seed=0))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(300))
    assert calls.seen() == Counter(range(300))


def test_a_partial_epoch_is_kept_and_never_taken_for_the_whole(mode, calls):
    cached = Dataset.range(3000).filter(lambda n: n % 2).map(calls.noting()).cache()
    assert plain(cached.take(10)) == list(range(1, 20, 2))
    assert plain(cached) == list(range(1, 3000, 2))
    assert all(calls.seen()[n] == 1 for n in range(1, 20, 2))


def test_writes_to_its_elements_harm_nothing(mode):
    def spoil(small, large):
        small += 1
        large += 1
        return small, large

    cached = Dataset.range(20).map(lambda n: (np.full(3, n), np.full(9000, n))).cache()
    for _ in range(2):
        for n, (small, large) in enumerate(cached):
            assert (small == n).all() and (large == n).all()
            spoil(small, large)
        assert [large[0] for _, large in cached.map(spoil)] == list(range(1, 21))
        assert len(list(cached.filter(lambda *row: bool(spoil(*row))))) == 20


def test_it_spills_past_the_budget_and_goes_with_its_dataset(start_daemon, calls):
    daemon = start_daemon(memory=16 * MIB)
    cached = Dataset.range(500).map(calls.noting()).map(lambda n: np.full(12_500, n)).cache()
    for epoch in range(2):
        rows = [(row[0], row[-1]) for row in cached.shuffle(seed=0)]
        assert rows == [(n, n) for n in Dataset.range(500).shuffle(seed=0).iterator(epoch)]
        memory = daemon.status()["memory"]
        assert memory["used"] <= 16 * MIB
        assert memory["spilled"] > 32 * MIB
    assert calls.seen() == Counter(range(500))
    del cached
    wait_until(lambda: daemon.rows_kept() == 0 and daemon.heap_pages() == 0)


def test_failures_and_empty_inputs_are_cached_as_in_debug_mode(daemon):
    for dataset in (Dataset.range(9).map(lambda n: 6 // (int(n) - 4)), Dataset.range(0)):
        cached = dataset.cache().repeat(2)
        assert on_daemon(cached) == in_debug_mode(cached) == 2 * in_debug_mode(dataset)


def test_a_changed_capture_fills_it_again(mode):
    scale = [1]
    cached = Dataset.range(3).map(lambda n: n * scale[0]).cache()
    assert plain(cached) == [0, 1, 2]
    scale[0] = 2
    assert plain(cached) == [0, 2, 4]


READER = """
    def make(n):
        with open({log!r}, "a") as log:
            log.write(f"{{n}}\\n")
        return np.full(5000, n)

    cached = fl.Dataset.range(2000).map(make).cache()
    iterator = iter(cached)
    print(next(iterator)[0])
    sys.stdin.readline()
    print([row[-1] for row in iterator] == list(range(1, 2000)))
    sys.stdin.readline()
"""


def read_on(trainer):
    print(file=trainer.stdin, flush=True)
    return trainer.stdout.readline()


@pytest.mark.parametrize("first_one", ["reads", "stalls", "dies"])
def test_two_processes_share_one_copy(start_daemon, calls, first_one):
    daemon = start_daemon(memory=64 * MIB)
    script = READER.format(log=str(calls.path))
    with start_trainer(script) as first:
        assert first.stdout.readline() == "0\n"
        with start_trainer(script) as second, ThreadPoolExecutor(1) as thread:
            assert second.stdout.readline() == "0\n"
            if first_one == "dies":
                first.kill()
            beside = thread.submit(read_on, first) if first_one == "reads" else None
            assert read_on(second) == "True\n"
            if first_one != "dies":
                assert (beside.result() if beside else read_on(first)) == "True\n"
                assert calls.seen() == Counter(range(2000))
            assert calls.seen()[0] == 1
            assert 80e6 < daemon.rows_kept() < 100e6
    wait_until(lambda: daemon.status()["memory"]["used"] == daemon.rows_kept() == 0)


def test_a_filler_whose_deliveries_wait_for_memory_still_fills_for_others(start_daemon):
    start_daemon(memory=16 * MIB)
    cached = Dataset.range(20_000).map(lambda n: np.full(300, n)).cache()
    greedy = cached.map(lambda row: np.zeros(5 * MIB, np.uint8))
    with iter(greedy.with_options(fl.Options(seed=0))) as stalled:
        kept = next(stalled)
        assert sum(len(batch) for batch in cached.batch(100)) == 20_000
        assert not kept.any()


@pytest.mark.parametrize("size", [10, 4000])
def test_a_function_that_writes_to_its_batch_leaves_the_cache_alone(daemon, size):
    def add_one(batch):
        batch += 1
        return batch

    dataset = fl.Dataset.from_tensor_slices(np.zeros((4000, 2))).cache().batch(size).map(add_one)
    assert [sum(batch.sum() for batch in dataset) for _ in range(4)] == [8000] * 4


def cache_in(place, dataset, tmp_path, **limit):
    return dataset.cache(tmp_path / "cache" if place == "disk" else "", **limit)


PLACES = pytest.mark.parametrize("place", ["memory", "disk"])


@PLACES
def test_a_shuffled_cache_delivers_before_it_is_full(daemon, place, gate, tmp_path):
    order = plain(Dataset.range(5000).shuffle(seed=3))
    dataset = cache_in(place, Dataset.range(5000).map(gate.pause_at(order[-1])), tmp_path).shuffle(seed=3)
    with iter(dataset) as elements:
        first = [next(elements) for _ in range(10)]
        gate.open()
        assert [*first, *elements] == order


@PLACES
@pytest.mark.parametrize("source", ["range", "text"])
def test_each_position_is_made_once_in_whatever_order_it_is_read(daemon, place, source, calls, tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"{n}\n" for n in range(400)))
    numbers = Dataset.range(400) if source == "range" else fl.read_text(tmp_path / "lines.txt").map(int)
    cached = cache_in(place, numbers.map(calls.noting()), tmp_path)
    assert len(plain(cached.shuffle(seed=1).take(30))) == 30
    assert calls.seen().total() <= 60
    draws = cached.shuffle(seed=0).repeat(3).random_map(lambda n, rng: n + rng.random()).batch(7)
    got = plain(draws)
    assert plain(cached) == list(range(400))
    assert calls.seen().total() < 430
    fl.enable_debug_mode()
    try:
        assert plain(draws.iterator(0)) == got
    finally:
        fl.enable_debug_mode(False)


def test_a_rank_fills_its_disk_with_what_it_reads(daemon, calls, tmp_path):
    def rank(number):
        cached = Dataset.range(600).map(note).cache(tmp_path / "cache")
        return cached.shuffle(seed=0).distribute(rank=number, world_size=3)

    note = calls.noting()
    own = plain(rank(1))
    assert calls.seen() == Counter(own)
    assert sorted([*plain(rank(0)), *plain(rank(1)), *plain(rank(2))]) == list(range(600))
    assert calls.seen() == Counter(range(600))
    assert "reads" in rank(0).explain()
    assert plain(rank(1)) == own


@PLACES
@pytest.mark.parametrize("shape", ["shuffled", "in order", "filtered"])
def test_half_the_room_saves_half_the_work(mode, place, shape, calls, tmp_path):
    numbers = Dataset.range(400).filter(lambda n: True) if shape == "filtered" else Dataset.range(400)
    rows = numbers.map(calls.noting()).map(lambda n: np.full(12_500, n))
    cached = cache_in(place, rows, tmp_path, max_bytes="20MB")
    dataset = (cached.shuffle(seed=0) if shape == "shuffled" else cached).map(lambda row: row[-1])
    for epoch in range(3):
        before = calls.seen().total()
        assert sorted(plain(dataset.iterator(epoch))) == list(range(400))
    assert 195 <= calls.seen().total() - before <= 260
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.chunk")) <= 20e6


def test_a_lost_scattered_chunk_is_made_again(daemon, calls, tmp_path):
    dataset = Dataset.range(300).map(calls.noting()).cache(tmp_path / "cache").shuffle(seed=0)
    first = plain(dataset.iterator(0))
    lost = max(tmp_path.rglob("at-*.chunk"), key=lambda path: path.stat().st_size)
    count = int(lost.name.split("-")[3]) - 1
    lost.write_bytes(lost.read_bytes()[:-1])
    assert plain(dataset.iterator(0)) == first
    assert calls.seen().total() == 300 + count


@PLACES
def test_readers_in_different_orders_outlive_each_other(daemon, place, tmp_path):
    cached = cache_in(place, Dataset.range(3000).map(lambda n: np.full(100, n)), tmp_path)
    with iter(cached.shuffle(seed=1).batch(50)) as leaves, iter(cached.shuffle(seed=2).batch(50)) as stays:
        seen = [next(stays)]
        next(leaves)
        leaves.close()
        assert sorted(np.concatenate([*seen, *stays])[:, 0]) == list(range(3000))
