"""The threads in which a worker runs a function that waits."""

import threading
import weakref
from contextlib import closing

import numpy as np
import pytest

from feedline_server.worker.crew import Crew
from service import wait_until


def members():
    return [thread for thread in threading.enumerate() if thread.name == "feedline-crew"]


@pytest.fixture
def crew():
    with closing(Crew()) as crew:
        yield crew
    wait_until(lambda: not members())


def test_all_run_at_once_and_are_used_again(crew):
    for threads in (3, 8, 2):
        meeting, arrivals = threading.Barrier(threads, timeout=60), []
        crew.run(lambda meeting=meeting, arrivals=arrivals: arrivals.append(meeting.wait()), threads)
        assert sorted(arrivals) == list(range(threads))
    assert len(members()) == 8


def test_an_error_is_raised_only_after_all_have_ended(crew):
    turns, failed, ended = iter(range(4)), threading.Event(), []

    def work():
        if not next(turns):
            failed.set()
            raise KeyboardInterrupt
        ended.append(failed.wait(60))

    with pytest.raises(KeyboardInterrupt):
        crew.run(work, 4)
    assert ended == [True] * 3


def test_idle_threads_keep_nothing_alive(crew):
    array = np.zeros(3)
    kept = weakref.ref(array)
    crew.run(array.sum, 2)
    del array
    wait_until(lambda: kept() is None)


def test_the_work_is_done_when_the_system_allows_no_more_threads(crew, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    calls = []
    crew.run(lambda: None, 2)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    crew.run(lambda: calls.append(1), 10)
    assert len(calls) == 10 and len(members()) == 2
