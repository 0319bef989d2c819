"""What an actor prints and announces. It goes to files on its node, so that a crash loses none of it."""

import os
import shutil
import signal
import tempfile
from contextlib import suppress

from feedline_protocol import codec
from feedline_protocol.messages import Message

NOTICES, STDOUT, STDERR = STREAMS = range(3)


def _open(folder: str) -> list[int]:
    flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
    return [os.open(os.path.join(folder, str(stream)), flags, 0o600) for stream in STREAMS]


def _read(descriptor: int, offset: int) -> bytes:
    size = os.fstat(descriptor).st_size - offset
    return os.pread(descriptor, size, offset) if size > 0 else b""


class ActorLog:
    """The actor's side of its log. It takes over the process's stdout and stderr."""

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="feedline-actor-")
        self._files = _open(self.folder)
        for stream in (STDOUT, STDERR):
            os.dup2(self._files[stream], stream)

    def notify(self, message: Message) -> None:
        os.write(self._files[NOTICES], codec.frame(message))

    def take(self) -> list[bytes]:
        """Return all that was written since the last time."""
        written = [_read(file, 0) for file in self._files]
        for file, data in zip(self._files, written, strict=True):
            if data:
                os.ftruncate(file, 0)
        return written


class LogMonitor:
    """An actor on each node, which reads the logs of the actors that are busy or dead."""

    def __init__(self) -> None:
        self._files: dict[int, list[int]] = {}

    def watch(self, worker: int, folder: str) -> None:
        self._files[worker] = _open(folder)
        shutil.rmtree(folder)

    def read(self, worker: int, offsets: list[int], last: bool) -> list[bytes]:
        written = list(map(_read, self._files[worker], offsets))
        for file in self._files.pop(worker) if last else ():
            os.close(file)
        return written

    def ask_for_stack(self, pid: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)
