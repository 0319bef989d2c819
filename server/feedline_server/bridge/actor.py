"""A worker in a Ray actor."""

import faulthandler
import hashlib
import json
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from feedline_protocol.layout.writing import Buffer
from feedline_protocol.runtime import enter_worker
from feedline_protocol.transport import messages as m
from feedline_protocol.transport import wire
from feedline_server.bridge.journal import Journal
from feedline_server.bridge.storage import ActorStorage
from feedline_server.worker.endings import show_stack_at_exit
from feedline_server.worker.worker import Worker

#: What faulthandler calls each signal that it reports.
FATAL = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}


class Answer(NamedTuple):
    message: bytes
    wrote: bool  # a block or a piece, which is the call's second result
    journal: list[bytes]
    digests: dict[str, bytes]  # of the user's modules that it has newly imported


def digests_of(paths: Iterable[str]) -> dict[str, bytes]:
    digests = {}
    for path in paths:
        with suppress(OSError):
            digests[path] = hashlib.sha256(Path(path).read_bytes()).digest()
    return digests


class Actor:
    def start(self) -> tuple[int, str]:
        """Return its pid, and the folder of its journal."""
        self._journal, self._storage = Journal(), ActorStorage()
        sys.stdout, sys.stderr = (
            open(stream, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            for stream in (1, 2)
        )
        # Ray turns SIGTERM into SystemExit, which would pass for an element's failure.
        faulthandler.disable()
        for number in (signal.SIGTERM, *FATAL.values()):
            signal.signal(number, signal.SIG_DFL)
        faulthandler.enable()
        show_stack_at_exit(lambda status: self._journal.notify(m.Exited(status)))  # Ray does not say how
        enter_worker({})
        self._worker = Worker(self._journal, self._storage)
        self._imported: set[str] = set()
        return os.getpid(), self._journal.folder

    def run(
        self, messages: list[bytes], parcels: dict[int, Any], pieces: dict[int, Any]
    ) -> tuple[Answer, Buffer | None]:
        """Handle the messages, of which only the last may be a task."""
        storage, answer = self._storage, None
        storage.parcels |= parcels
        storage.begin_task(pieces)
        for message in map(wire.decode, messages):
            if isinstance(message, m.Adopt):
                message.environment.variables = dict(os.environ) | message.environment.variables
                cluster = message.environment.cluster
                was_sent = cluster and "working_dir" in json.loads(cluster.runtime_env)
                if was_sent and not os.path.isdir(message.environment.folder):
                    message.environment.folder = os.getcwd()  # Ray has put its copy of the folder here.
            answer = self._worker.handle(message)
        written, digests = None, {}
        if isinstance(answer, m.Abandoned):
            answer.lost = tuple(storage.lost)
        elif isinstance(answer, m.Done):
            written = None if storage.written is None else storage.written[: answer.size]
            digests = digests_of(answer.sources.keys() - self._imported)
            self._imported |= answer.sources.keys()
        storage.begin_task({})  # or an idle actor would keep its last pieces alive
        return Answer(
            wire.encode(answer or m.Accepted()), written is not None, self._journal.take(), digests
        ), written
