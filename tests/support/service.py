"""Real daemons, trainers and gates for the tests."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from contextlib import suppress

import psutil

import feedline as fl
from feedline.session import addresses


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stop_daemon_at(address):
    with suppress(fl.DaemonError):
        client = fl.connect(address)
        status = client.status()
        client.stop()
        wait_until(lambda: all(is_gone(entry["pid"]) for entry in [status, *status["workers"]]))


class Daemon:
    """A daemon in the background. Closing it checks that it leaves no process, and so no memory."""

    def __init__(self, workers=2, memory=None):
        self.folder = tempfile.mkdtemp(prefix="feedline-")
        self.address = os.path.join(self.folder, "daemon.sock")
        addresses.start_daemon(self.address, workers, memory)
        self.pid = self.status()["pid"]

    def status(self):
        return fl.connect(self.address).status()

    def worker_pids(self):
        return {worker["pid"] for worker in self.status()["workers"]}

    def newest_job(self):
        """An earlier test's iterator stays open until it is collected."""
        return max(self.status()["jobs"], key=lambda job: job["id"])

    def rows_kept(self):
        """The bytes between stages and in caches, by the daemon's books."""
        memory = self.status()["memory"]
        return memory["rows"] + memory["spilled"]

    def heap_pages(self):
        """The same by the system's, in blocks of 512 bytes."""
        pages = 0
        for entry in os.scandir(f"/proc/{self.pid}/fd"):
            with suppress(FileNotFoundError):
                target = os.readlink(entry)
                if "feedline-heap" in target or (target.endswith("(deleted)") and "memfd:" not in target):
                    pages += entry.stat().st_blocks
        return pages

    def close(self):
        stop_daemon_at(self.address)
        wait_until(lambda: is_gone(self.pid))
        with open(self.address + ".log") as log:
            text = log.read()
        shutil.rmtree(self.folder)
        assert "Traceback" not in text or "as it started" in text, text

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Gate:
    """Holds whichever process reaches it until the test opens it."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self._lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR)
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def pause_at(self, *values):
        """Return an identity function that waits at the gate when it sees one of `values`."""
        folder = self.folder

        def pause(x):
            if x in values:
                (folder / f"holder-{os.getpid()}").touch()
                with open(folder / "lock") as lock:
                    fcntl.flock(lock, fcntl.LOCK_SH)
            return x

        return pause

    def holders(self):
        return {int(path.name.split("-")[1]) for path in self.folder.glob("holder-*")}

    def wait_for_holder(self, besides=()):
        return wait_until(lambda: self.holders() - set(besides)).pop()

    def open(self):
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # A forked worker has the descriptor too.
            os.close(self._lock)
            self._lock = None


class Calls:
    """Counts the calls of a function, in whichever process they are made."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def noting(self):
        """Return an identity function for integers."""
        path = str(self.path)

        def note(n):
            with open(path, "a") as log:
                log.write(f"{n}\n")
            return n

        return note

    def seen(self):
        return Counter(map(int, self.path.read_text().split()))


def start_trainer(script, prefix=(), **options):
    prelude = "import os, sys\nimport numpy as np\nimport feedline as fl\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [*prefix, sys.executable, "-u", "-c", prelude + textwrap.dedent(script)],
        text=True,
        **pipes,
        **options,
    )


def run_trainer(script, **options):
    with start_trainer(script, **options) as trainer:
        out, err = trainer.communicate(timeout=60)
    assert trainer.returncode == 0, err
    return out
