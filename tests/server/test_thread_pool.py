"""The threads in which a worker runs a function that waits."""

import threading
import weakref
from contextlib import closing

import numpy as np
import pytest

from feedline_server.worker.threads import ThreadPool
from support.service import wait_until


def pool_threads():
    return [thread for thread in threading.enumerate() if thread.name == "feedline-pool"]


@pytest.fixture
def pool():
    with closing(ThreadPool()) as pool:
        yield pool
    wait_until(lambda: not pool_threads())


def test_all_run_at_once_and_are_used_again(pool):
    for threads in (3, 8, 2):
        meeting, arrivals = threading.Barrier(threads, timeout=60), []
        pool.run(lambda meeting=meeting, arrivals=arrivals: arrivals.append(meeting.wait()), threads)
        assert sorted(arrivals) == list(range(threads))
    assert len(pool_threads()) == 8


def test_an_error_is_raised_only_after_all_have_ended(pool):
    turns, failed, ended = iter(range(4)), threading.Event(), []

    def work():
        if not next(turns):
            failed.set()
            raise KeyboardInterrupt
        ended.append(failed.wait(60))

    with pytest.raises(KeyboardInterrupt):
        pool.run(work, 4)
    assert ended == [True] * 3


def test_idle_threads_keep_nothing_alive(pool):
    array = np.zeros(3)
    kept = weakref.ref(array)
    pool.run(array.sum, 2)
    del array
    wait_until(lambda: kept() is None)


def test_the_work_is_done_when_the_system_allows_no_more_threads(pool, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    calls = []
    pool.run(lambda: None, 2)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    pool.run(lambda: calls.append(1), 10)
    assert len(calls) == 10 and len(pool_threads()) == 2
