"""How the daemon learns that a worker has died."""

import os
import signal

import pytest

import feedline as fl


def test_a_daemon_sees_how_workers_end_though_its_starter_ignores_sigchld(start_daemon):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        start_daemon(workers=1)
    finally:
        signal.signal(signal.SIGCHLD, before)
    with pytest.raises(fl.ElementError, match="exited with code 7"):
        list(fl.Dataset.range(1).map(lambda _: os._exit(7)))
