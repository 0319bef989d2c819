"""Trainers that read from several threads."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from feedline import Dataset
from feedline_protocol.shm.reading import read_column
from support.service import run_trainer, wait_until


def test_threads_share_an_iterator_and_lose_nothing(mode):
    iterator = iter(Dataset.range(3000).map(lambda n: np.full(100, n)))
    with ThreadPoolExecutor(3) as pool:
        parts = list(pool.map(lambda _: [int(row[0]) for row in iterator], range(3)))
    assert sorted(n for part in parts for n in part) == list(range(3000))


def test_closing_an_iterator_frees_a_thread_that_waits_on_it(daemon, gate):
    iterator = iter(Dataset.range(1).map(gate.pause_at(0)))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, iterator)
        gate.wait_for_holder()
        iterator.close()
        assert reading.result() == []


def test_a_trainer_exits_cleanly_while_a_thread_reads(daemon):
    script = """
        import collections, threading
        iterator = iter(fl.Dataset.counter().batch(10))
        threading.Thread(target=collections.deque, args=(iterator, 0), daemon=True).start()
        print(len(next(iterator)))
    """
    assert run_trainer(script) == "10\n"


def test_dropping_a_batch_runs_no_python_code_that_could_swallow_ctrl_c(daemon):
    (batch,) = Dataset.range(100_000).batch(100_000)
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    try:
        del batch
    finally:
        sys.setprofile(None)
    assert calls == []


def test_a_delivery_that_the_inbox_thread_cannot_unpack_is_not_lost(daemon, monkeypatch):
    failed = []

    def fail_once_in_the_thread(*arguments):
        if threading.current_thread().name == "feedline-inbox" and not failed:
            failed.append(True)
            raise MemoryError("no room to unpack")
        return read_column(*arguments)

    monkeypatch.setattr("feedline.session.inbox.read_column", fail_once_in_the_thread)
    iterator, seen = iter(Dataset.range(200).map(lambda n: np.full(100_000, n)).prefetch(4)), []
    with pytest.raises(MemoryError, match="no room"):
        for row in iterator:
            seen.append(row[0])
            time.sleep(0.02)  # The thread unpacks only for a trainer that has time to spare.
    assert seen + [row[0] for row in iterator] == list(range(200))


def test_a_credit_that_is_held_back_is_sent_during_a_long_step(daemon, monkeypatch):
    monkeypatch.setattr("feedline.session.inbox._CREDIT_SECONDS", 60)
    monkeypatch.setattr("feedline.session.inbox._SHORTEST_STEP", 60)
    with Dataset.range(999).map(lambda n: np.zeros(20 << 20, np.uint8)).iterator(0) as iterator:
        wait_until(lambda: daemon.newest_job()["delivered"] >= 4)
        next(iterator), next(iterator)
        wait_until(lambda: iterator._feed._inbox._credited == 2)
