"""One worker's process: its interpreter, its control socket and its output."""

import asyncio
import codecs
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from feedline_engine.process.modules import stamp
from feedline_protocol.messages import python_version
from feedline_server.commands import Event, FromWorker, Launch, WorkerLost, WorkerWrote
from feedline_server.coordinator.launching import VERSION_VARIABLE
from feedline_server.daemon.sockets import Link

_TIMEOUT = 2.0


def resolve(launch: Launch) -> tuple[str, dict[str, str]]:
    """Return an interpreter and its variables. Raises ValueError if none here can run the trainer's bytecode."""
    variables = dict(launch.variables)
    wanted = variables.pop(VERSION_VARIABLE)
    present = os.access(launch.python, os.X_OK)
    found = _version_of(launch.python, stamp(launch.python)) if present else None
    # One that does not answer may need the trainer's variables. If it fails with them too, it says why.
    if present and found in (wanted, None):
        return launch.python, variables
    if python_version() == wanted:
        variables.pop("PYTHONHOME", None)  # it describes the other interpreter
        if home := os.environ.get("PYTHONHOME"):
            variables["PYTHONHOME"] = home
        return sys.executable, variables
    raise ValueError(
        f"The trainer runs {wanted}. Where the daemon runs, {launch.python} "
        f"{f'is {found}' if present else 'does not exist'}, and the daemon's own Python is {python_version()}. "
        "Run both from one image, or give the daemon the trainer's version of Python."
    )


@lru_cache(maxsize=64)
def _version_of(python: str, _stamp: tuple[int, int]) -> str | None:
    if os.path.realpath(python) == os.path.realpath(sys.executable):
        return python_version()
    try:
        answer = subprocess.run(
            [python, "-I", "-S", "-c", "import sys; print(sys.implementation.cache_tag)"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.decode(errors="replace").strip().rpartition("\n")[2] or None


_EXIT_POLL_SECONDS = 0.005
_EXIT_POLLS = 200


class WorkerProcess:
    def __init__(
        self, number: int, alias: int, launch: Launch, endpoint: str, report: Callable[[Event], None]
    ) -> None:
        """`alias` is the number that the worker goes by on the data socket."""
        self._number, self._report = number, report
        self._loop = asyncio.get_running_loop()
        python, variables = resolve(launch)
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = map(str, (alias, theirs.fileno(), os.getpid(), endpoint))
            cluster = (launch.cluster.address, launch.cluster.runtime_env) if launch.cluster else ()
            module = "feedline_server.ray_executor" if cluster else "feedline_server.worker"
            self._process = subprocess.Popen(
                [python, "-P", "-m", module, *arguments, *cluster],
                env=variables,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C in a terminal is not for workers
            )
        self.pid = self._process.pid
        self.link = Link(
            ours, lambda message, request: report(FromWorker(number, message, request)), self._await_exit
        )
        assert self._process.stdout and self._process.stderr
        self._pipes = {1: self._process.stdout, 2: self._process.stderr}
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in self._pipes}
        for stream, pipe in self._pipes.items():
            os.set_blocking(pipe.fileno(), False)
            self._loop.add_reader(pipe.fileno(), self._read, stream)
        self._unread = select.poll()
        for descriptor in (ours.fileno(), *(pipe.fileno() for pipe in self._pipes.values())):
            self._unread.register(descriptor, select.POLLIN)
        self._reported = False

    def catch_up(self) -> None:
        """Report what the worker has written to its pipes and its control socket so far."""
        if self._unread.poll(0):
            while self.link.read():
                pass
            for stream in list(self._pipes):
                self._read(stream)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # with whatever a user's function started

    def dump_stack(self) -> None:
        self._process.send_signal(signal.SIGUSR1)

    def reap(self) -> None:
        self._process.wait()

    def check(self) -> bool:
        """Report the worker's death, if it has died. A child that it forked may hold its socket open."""
        if not self._reported and self._process.poll() is not None:
            self._reported = True
            self.kill()
            self.catch_up()
            self.link.close()
            for stream in list(self._pipes):
                self._close_pipe(stream)
            self._report(WorkerLost(self._number, self._process.returncode))
        return self._reported

    def _await_exit(self, polls: int = _EXIT_POLLS) -> None:
        if not self.check():
            if not polls:
                self.kill()
            self._loop.call_later(_EXIT_POLL_SECONDS, self._await_exit, polls - 1)

    def _read(self, stream: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(self._pipes[stream].fileno(), 1 << 16):
                self._report(WorkerWrote(self._number, stream, self._decoders[stream].decode(data)))
            else:
                self._close_pipe(stream)

    def _close_pipe(self, stream: int) -> None:
        pipe = self._pipes.pop(stream)
        self._loop.remove_reader(pipe.fileno())
        pipe.close()
