"""Stages whose order depends on values: they use every worker, survive deaths, and give their memory back."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset
from support.compare import in_debug_mode, on_daemon, plain
from support.service import Calls, wait_until

MIB = 1 << 20


def tokens(n):
    return np.arange(n % 7 + 1) + n


def add_up(total, n):
    return total + n, total + n


def text_like(first=lambda n: n, second=lambda n: n):
    kept = Dataset.range(400).filter(lambda n: first(n) % 3)
    return kept.map(lambda n: tokens(second(n))).shuffle(10, seed=0).padded_batch(4)


def singly(dataset):
    """Tasks of one element, so that one of them cannot take all that a cursor has made."""
    return dataset.prefetch(3)


PARALLEL = {
    "filter": lambda pause: text_like(first=pause),
    "map after a filter": lambda pause: text_like(second=pause),
    "map after a generator": lambda pause: singly(Dataset.from_generator(lambda: range(-20, 400)).map(pause)),
    "map before a scan": lambda pause: Dataset.range(400).map(pause).scan(0, add_up),
    "map after a scan": lambda pause: singly(Dataset.range(-20, 400).scan(0, lambda s, n: (s, n)).map(pause)),
}


@pytest.mark.parametrize("make", PARALLEL.values(), ids=PARALLEL)
def test_every_worker_takes_part(start_daemon, gate, make):
    daemon = start_daemon(workers=3)
    dataset = make(gate.pause_at(*range(400)))
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(on_daemon, dataset)
        try:
            wait_until(lambda: len(gate.holders()) == 3)
            assert gate.holders() == daemon.worker_pids()
        finally:
            gate.open()
        assert reading.result() == in_debug_mode(dataset)


def large(n):
    return np.full(50_000, n)


def long_inner(pause):
    """Its rows are large, so that the inner dataset is read in several tasks."""
    return lambda n: Dataset.range(1000 * n, 1000 * n + 300).map(lambda i: large(pause(i)))


def corner(row):
    return row[-1]


INTERRUPTED = {
    "filter": lambda pause, _: text_like(first=pause),
    "flat_map": lambda pause, _: Dataset.range(2).flat_map(long_inner(pause)).map(corner),
    "interleave": lambda pause, _: Dataset.range(3).interleave(long_inner(pause), 2, 3).map(corner),
    "generator": lambda pause, _: Dataset.from_generator(lambda: map(pause, range(400))).batch(7),
    "scan": lambda pause, _: Dataset.range(400).filter(bool).scan(0, lambda s, n: add_up(s, pause(n))),
    "after a scan": lambda pause, _: Dataset.range(400).scan(0, lambda s, n: (s + 1, s)).map(pause),
    "bucket": lambda pause, _: Dataset.range(400).map(pause).map(tokens).batch_by_tokens(20),
    "cache": lambda pause, _: Dataset.range(400).map(pause).cache().shuffle(seed=0).repeat(2),
    "disk cache": lambda pause, folder: Dataset.range(400).map(pause).cache(folder).repeat(2),
}


@pytest.mark.parametrize("make", INTERRUPTED.values(), ids=INTERRUPTED)
def test_a_killed_worker_changes_nothing(daemon, gate, tmp_path, make):
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(on_daemon, make(gate.pause_at(250), tmp_path / "killed"))
        try:
            victim = gate.wait_for_holder()
            os.kill(victim, signal.SIGKILL)
            gate.wait_for_holder(besides=[victim])
        finally:
            gate.open()
        assert reading.result() == in_debug_mode(make(lambda n: n, tmp_path / "calm"))


def test_cursors_survive_the_death_of_idle_workers(daemon):
    dataset = Dataset.from_generator(count).scan(0, add_up).interleave(Dataset.counter, 2, 1).map(large)
    with iter(dataset.map(lambda row: row[::2])) as iterator:
        firsts = [next(iterator)[0] for _ in range(10)]
        for pid in daemon.worker_pids():
            os.kill(pid, signal.SIGKILL)
        firsts += [next(iterator)[0] for _ in range(2990)]
    assert firsts == [n // 2 + n % 2 for n in range(3000)]


def test_a_shuffle_buffer_of_twice_the_budget_spills_and_all_is_given_back(start_daemon):
    daemon = start_daemon(memory=64 * MIB)
    rows = Dataset.range(3000).map(lambda n: np.full(16_384, n)).filter(lambda row: row[0] % 4)
    order, spilled = [], 0
    for batch in rows.shuffle(1024, seed=0).batch(16):
        assert (batch == batch[:, :1]).all()
        order += batch[:, 0].tolist()
        memory = daemon.status()["memory"]
        assert memory["used"] <= 64 * MIB
        spilled = max(spilled, memory["spilled"])
    assert order == plain(Dataset.range(3000).filter(lambda n: n % 4).shuffle(1024, seed=0))
    assert spilled > 64 * MIB
    wait_until(lambda: daemon.rows_kept() == 0 and daemon.heap_pages() == 0)


ABANDONED = [
    lambda ds: ds.shuffle(50).batch(2),
    lambda ds: ds.scan(0, lambda s, row: (s, row)).window(3, 1).flat_map(lambda window: window),
    lambda ds: ds.interleave(lambda row: Dataset.from_tensors(row).repeat(), 3),
    lambda ds: Dataset.sample_from_datasets([ds.shuffle(9), ds.batch_by_tokens(9000).unbatch()]),
    lambda ds: Dataset.zip(ds.take(2).repeat(), ds.pack(3000)),
]


def test_a_closed_job_keeps_no_rows(start_daemon):
    daemon = start_daemon()
    rows = Dataset.counter().map(lambda n: np.full(2000, n)).filter(lambda row: row[0] % 2)
    for make in ABANDONED:
        with iter(make(rows)) as iterator:
            for _ in range(30):
                next(iterator)
        wait_until(lambda: daemon.rows_kept() == 0)


def test_a_generator_is_closed_once_no_one_reads_it(daemon, tmp_path):
    def endless():
        try:
            yield from count()
        finally:
            (tmp_path / "closed").touch()

    with iter(Dataset.from_generator(endless).take(5).concatenate(Dataset.counter())) as iterator:
        assert [next(iterator) for _ in range(6)] == [0, 1, 2, 3, 4, 0]
        wait_until((tmp_path / "closed").exists)


def test_unordered_mode_does_not_change_where_take_while_stops(daemon, gate):
    passed = gate.folder / "passed"

    def note(n):
        if n == 6:
            passed.touch()
        return n

    dataset = Dataset.range(100).map(gate.pause_at(0)).map(note).take_while(lambda n: n < 5)
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(plain, dataset.with_options(fl.Options(deterministic=False)))
        try:
            wait_until(passed.exists)
        finally:
            gate.open()
        assert sorted(reading.result()) == [0, 1, 2, 3, 4]


def test_overlapping_windows_make_each_element_once(daemon, tmp_path):
    calls = Calls(tmp_path / "calls")
    windows = Dataset.range(50).map(calls.noting()).window(3, shift=1).map(list).prefetch()
    assert list(windows.iterator(0)) == [list(range(n, min(n + 3, 50))) for n in range(50)]
    assert set(calls.seen().values()) == {1}
    assert "Stage 2" in windows.explain()
