"""A worker in a Ray actor. It reads from Ray's object store, and what it writes is its task's return value."""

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

import numpy as np
import ray

from feedline_engine.runtime import enter_worker
from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_protocol.shm.mapping import create_memory_file
from feedline_protocol.shm.segments import SegmentReader
from feedline_protocol.shm.writing import Buffer, BufferLayout
from feedline_server.memory.heap import size_class
from feedline_server.ray_executor.logs import ActorLog
from feedline_server.worker.health import show_stack_at_exit
from feedline_server.worker.storage import NoRoom, Storage
from feedline_server.worker.worker import Worker

# A captured array of up to so many bytes is copied. A larger one is read in place, and so cannot be written.
_MOST_COPIED = 64 << 20


class _OwnBlock:
    """The one block in which an actor makes all its deliveries, so that their pages are warm."""

    def __init__(self) -> None:
        self._descriptor, self._size = create_memory_file("block"), 0

    def ask_for_file(self, message: m.Message) -> tuple[m.File, int]:
        assert isinstance(message, m.Reserve)
        self._size = max(self._size, size_class(max(1, message.nbytes)))
        os.ftruncate(self._descriptor, self._size)
        return m.File(0, self._size), os.dup(self._descriptor)


class ActorStorage(Storage):
    def __init__(self) -> None:
        super().__init__(_OwnBlock())
        self.payloads: dict[int, Any] = {}
        self.begin_task({})

    def begin_task(self, references: dict[int, Any]) -> None:
        self._references = references
        self.written: Buffer | None = None
        self.lost: list[int] = []

    def reserve_block(self, nbytes: int, given: m.File | None) -> tuple[m.File, Buffer]:
        file, self.written = super().reserve_block(nbytes, given)
        return file, self.written

    def write_segment(self, segment: BufferLayout) -> None:
        self.written = segment.copy_to(np.zeros(segment.size, np.uint8))

    def payload_parts(self, payload_id: int, payload: m.PickledPayload) -> list[Buffer]:
        parts = ray.get(self.payloads[payload_id])
        return [part.copy() if part.nbytes <= _MOST_COPIED else part for part in parts]

    def forget(self, files: Iterable[int]) -> None:
        for file in files:
            self.payloads.pop(file, None)

    def _segment(self, address: int) -> SegmentReader:
        if not self._segments:  # Fetch all at once, so that they travel side by side.
            try:
                buffers = ray.get(list(self._references.values()))
            except ray.exceptions.ObjectLostError as error:
                named = [at for at, ref in self._references.items() if ref.hex() == error.object_ref_hex]
                self.lost = named or list(self._references)
                raise NoRoom from None
            self._segments = dict(zip(self._references, map(SegmentReader, buffers), strict=True))
        return self._segments[address]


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
    wrote: bool  # Whether the call's second result is a block or a segment.
    log: list[bytes]
    digests: dict[str, bytes]  # These are of the user's modules that the task has newly imported.


def digests_of(paths: Iterable[str]) -> dict[str, bytes]:
    digests = {}
    for path in paths:
        with suppress(OSError):
            digests[path] = hashlib.sha256(Path(path).read_bytes()).digest()
    return digests


class Actor:
    def start(self) -> tuple[int, str]:
        """Return its pid, and the folder of its log."""
        self._log, self._storage = ActorLog(), ActorStorage()
        sys.stdout, sys.stderr = (
            open(stream, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            for stream in (1, 2)
        )
        # Ray turns SIGTERM into SystemExit, which would pass for an element's failure.
        faulthandler.disable()
        for number in (signal.SIGTERM, *FATAL.values()):
            signal.signal(number, signal.SIG_DFL)
        faulthandler.enable()
        show_stack_at_exit(lambda status: self._log.notify(m.Exited(status)))  # Ray gives no exit status.
        enter_worker({})
        self._worker = Worker(self._log, self._storage)
        self._imported: set[str] = set()
        return os.getpid(), self._log.folder

    def run(
        self, messages: list[bytes], payloads: dict[int, Any], segments: dict[int, Any]
    ) -> tuple[Answer, Buffer | None]:
        """Handle the messages, of which only the last may be a task."""
        storage, answer = self._storage, None
        storage.payloads |= payloads
        storage.begin_task(segments)
        for message in map(codec.decode, messages):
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
        storage.begin_task({})  # Otherwise an idle actor would keep its last segments alive.
        reply = codec.encode(answer or m.Accepted())
        return Answer(reply, written is not None, self._log.take(), digests), written
