import gc
import multiprocessing
import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import feedline as fl
from support.service import Daemon, Gate, stop_daemon_at

pytest.register_assert_rewrite("support.compare")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell starts background jobs with Ctrl-C ignored, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The loaders' tests use closures as datasets, which need the start method that was the default before Python 3.14.
multiprocessing.set_start_method("fork", force=True)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each collection of garbage would walk all the tests and their libraries.


@pytest.fixture(scope="session", autouse=True)
def private_folders():
    """Keep the tests away from the user's own daemon and cache."""
    folder = tempfile.mkdtemp(prefix="feedline-")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_RUNTIME_DIR", folder)
        patch.setenv("XDG_CACHE_HOME", folder)
        patch.setenv("FEEDLINE_ADDRESS", os.path.join(folder, "nobody.sock"))
        yield folder
    shutil.rmtree(folder)


@pytest.fixture
def debug():
    fl.enable_debug_mode()
    yield
    fl.enable_debug_mode(False)


@pytest.fixture(scope="session")
def shared_daemon(private_folders):
    with Daemon(workers=2) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon, monkeypatch):
    monkeypatch.setenv("FEEDLINE_ADDRESS", shared_daemon.address)
    return shared_daemon


@pytest.fixture(params=["debug", "daemon"])
def mode(request):
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def start_daemon(monkeypatch):
    """Start a daemon of the test's own, and make it the one that datasets use."""
    daemons = []

    def start(**settings):
        daemons.append(Daemon(**settings))
        monkeypatch.setenv("FEEDLINE_ADDRESS", daemons[-1].address)
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.close()


@pytest.fixture
def address():
    folder = tempfile.mkdtemp(prefix="feedline-")
    yield os.path.join(folder, "daemon.sock")
    stop_daemon_at(os.path.join(folder, "daemon.sock"))
    shutil.rmtree(folder)


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
