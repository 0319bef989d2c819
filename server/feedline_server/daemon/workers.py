"""The daemon's ends of its workers: local processes, and Ray actors behind a Ray driver."""

import asyncio
import codecs
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

from feedline_engine.process.modules import stamp
from feedline_protocol import messages as m
from feedline_server import commands as c
from feedline_server.coordinator.launching import VERSION_VARIABLE
from feedline_server.daemon.sockets import Link, Readers

_VERSION_TIMEOUT = 2.0
_EXIT_POLL_SECONDS = 0.005
_EXIT_POLLS = 200


def _interpreter_for(launch: c.Launch) -> tuple[str, dict[str, str]]:
    """Return an interpreter and its variables. Raises ValueError if none here can run the trainer's bytecode."""
    variables = dict(launch.variables)
    wanted = variables.pop(VERSION_VARIABLE)
    present = os.access(launch.python, os.X_OK)
    found = _version_of(launch.python, stamp(launch.python)) if present else None
    # One that does not answer may need the trainer's variables. If it fails with them too, it says why.
    if present and found in (wanted, None):
        return launch.python, variables
    if m.python_version() == wanted:
        variables.pop("PYTHONHOME", None)  # It describes the other interpreter.
        if home := os.environ.get("PYTHONHOME"):
            variables["PYTHONHOME"] = home
        return sys.executable, variables
    problem = f"is {found}" if present else "does not exist"
    raise ValueError(
        f"The trainer runs {wanted}. Where the daemon runs, {launch.python} "
        f"{problem}, and the daemon's own Python is {m.python_version()}. "
        "Run both from one image, or give the daemon the trainer's version of Python."
    )


@lru_cache(maxsize=64)
def _version_of(python: str, _stamp: tuple[int, int]) -> str | None:
    if os.path.realpath(python) == os.path.realpath(sys.executable):
        return m.python_version()
    try:
        answer = subprocess.run(
            [python, "-I", "-S", "-c", "import sys; print(sys.implementation.cache_tag)"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_VERSION_TIMEOUT,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.decode(errors="replace").strip().rpartition("\n")[2] or None


def has_dead_child() -> bool:
    """Whether any child process waits to be reaped. This is one system call, however many workers there are."""
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False


class WorkerProcess:
    """The process of a local worker or of a Ray driver, with its control socket and its output."""

    def __init__(
        self,
        number: int,
        alias: int,
        launch: c.Launch,
        endpoint: str,
        readers: Readers,
        report: Callable[[c.Event], None],
    ) -> None:
        """`alias` is the number that the worker goes by on the data socket."""
        self._number, self._readers, self._report = number, readers, report
        self._loop = asyncio.get_running_loop()
        python, variables = _interpreter_for(launch)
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
                start_new_session=True,  # Ctrl-C in a terminal is not for workers.
            )
        self.pid = self._process.pid
        self.link = Link(
            ours,
            readers,
            lambda message, request: report(c.FromWorker(number, message, request)),
            self._await_exit,
        )
        assert self._process.stdout and self._process.stderr
        self._pipes = {1: self._process.stdout, 2: self._process.stderr}
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in self._pipes}
        for stream, pipe in self._pipes.items():
            os.set_blocking(pipe.fileno(), False)
            readers.add(pipe.fileno(), partial(self._read, stream))
        self._reported = False

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # The group has whatever a user's function started.

    def dump_stack(self) -> None:
        os.kill(self.pid, signal.SIGUSR1)  # `send_signal` would reap a dead worker, which `check` must do.

    def reap(self) -> None:
        self._process.wait()

    def check(self) -> bool:
        """Report the worker's death, if it has died. A child that it forked may hold its socket open."""
        if not self._reported and self._process.poll() is not None:
            self._reported = True
            self.kill()
            while self.link.read():
                pass
            self.link.close()
            for stream in list(self._pipes):
                self._read(stream)
            for stream in list(self._pipes):
                self._close_pipe(stream)
            self._report(c.WorkerLost(self._number, self._process.returncode))
        return self._reported

    def _await_exit(self, polls: int = _EXIT_POLLS) -> None:
        if not self.check():
            if not polls:
                self.kill()
            self._loop.call_later(_EXIT_POLL_SECONDS, self._await_exit, polls - 1)

    def _read(self, stream: int) -> None:
        if stream not in self._pipes:  # The worker's death was seen first, in the same turn.
            return
        with suppress(BlockingIOError):
            if data := os.read(self._pipes[stream].fileno(), 1 << 16):
                self._report(c.WorkerWrote(self._number, stream, self._decoders[stream].decode(data)))
            else:
                self._close_pipe(stream)

    def _close_pipe(self, stream: int) -> None:
        pipe = self._pipes.pop(stream)
        self._readers.remove(pipe.fileno())
        pipe.close()


class Actors:
    """Makes Ray actors look like local workers, by routing their commands and events through their Ray driver."""

    def __init__(self, report: Callable[[c.Event], None]) -> None:
        self._report = report
        self.drivers: set[int] = set()
        self._driver_of: dict[int, int] = {}

    def open_driver(self, driver: int) -> Callable[[c.Event], None]:
        """Return the function to which a Ray driver's process reports its events."""
        self.drivers.add(driver)
        return partial(self._handle, driver)

    def redirect(self, command: c.Command) -> c.Command:
        """Turn a command for an actor into one for its Ray driver."""
        match command:
            case c.Send(to, message) if to.startswith(b"w") and int(to[1:]) in self._driver_of:
                return self._relayed(int(to[1:]), message)
            case c.Reply(peer) if peer in self._driver_of:
                return replace(command, peer=self._driver_of[peer])
            case c.SpawnActor(worker, driver):
                self._driver_of[worker] = driver
                return self._relayed(worker, m.StartActor())
            case c.Kill(worker) if worker in self._driver_of:
                return self._relayed(worker, m.StopActor())
            case c.DumpStack(worker) if worker in self._driver_of:
                return self._relayed(worker, m.ShowStack())
        return command

    def _relayed(self, worker: int, message: m.Message) -> c.Send:
        return c.Send(c.worker_routing_id(self._driver_of[worker]), m.Relayed(worker, message))

    def _handle(self, driver: int, event: c.Event) -> None:
        match event:
            case c.FromWorker(_, m.Relayed(worker, m.Hello(pid))):
                self._report(c.WorkerStarted(worker, pid))
            case c.FromWorker(_, m.Relayed(worker, m.Printed(stream, text))):
                self._report(c.WorkerWrote(worker, stream, text))
            case c.FromWorker(_, m.Relayed(worker, m.Exited(status))):
                del self._driver_of[worker]
                self._report(c.WorkerLost(worker, status))
            case c.FromWorker(_, m.Relayed(worker, message), request):
                self._report(c.FromWorker(worker, message, request))
            case c.WorkerLost():
                self.drivers.remove(driver)
                self._driver_of = {actor: own for actor, own in self._driver_of.items() if own != driver}
                self._report(event)
            case _:
                self._report(event)
