"""The client end of a daemon's control socket, which trainers and workers use."""

import contextlib
import os
import resource
import select
import socket
import stat
import struct
from collections import deque
from functools import partial
from itertools import count
from typing import TypeVar

from feedline_protocol import codec
from feedline_protocol.errors import DaemonError, DaemonGone, ProtocolError
from feedline_protocol.locks import Lock
from feedline_protocol.messages import File, Message, Refused

Reply = TypeVar("Reply", bound=Message)


def peer_uid(link: socket.socket) -> int:
    if hasattr(socket, "SO_PEERCRED"):
        return int(struct.unpack("3I", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1])
    return int(struct.unpack_from("2I", link.getsockopt(0, socket.LOCAL_PEERCRED, 76))[1])  # type: ignore[attr-defined]


def no_descriptors() -> DaemonError:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return DaemonError(
        f"this process has used all {limit} of its file descriptors. Each open iterator needs two: "
        "close some, or raise `ulimit -n`."
    )


class Control:
    """Sends requests one at a time and waits for each reply. Notices get no reply, so finalisers may send them."""

    def __init__(self, link: socket.socket, peer: str) -> None:
        self._link, self._peer = link, peer
        self._requests = count(1)
        self._request_lock, self._send_lock = Lock(), Lock()
        self._try_send_lock = partial(self._send_lock.acquire, blocking=False)
        self._notices: deque[bytes] = deque()
        self._received = bytearray()
        self._descriptors: deque[int] = deque()

    @property
    def alive(self) -> bool:
        if self._link.fileno() < 0:
            return False
        poller = select.poll()
        poller.register(self._link, select.POLLHUP)
        return not poller.poll(0)

    def lost(self) -> DaemonError:
        return DaemonGone(
            f"lost {self._peer}: it was stopped or killed. Start it again and resume from the iterator's "
            "state_dict()."
        )

    def close(self) -> None:
        self._link.close()

    def notify(self, message: Message) -> None:
        self._notices.append(codec.frame(message))
        self._flush()

    def ask(self, message: Message, expected: type[Reply], descriptor: int | None = None) -> Reply:
        reply, _ = self._exchange(message, descriptor)
        if not isinstance(reply, expected):
            raise ProtocolError(f"{self._peer} answered {type(message).__name__} with {reply!r:.100}")
        return reply

    def ask_for_file(self, message: Message) -> tuple[File, int]:
        """Return the reply and a descriptor, which the caller must close."""
        reply, descriptor = self._exchange(message, None)
        assert isinstance(reply, File) and descriptor is not None
        return reply, descriptor

    def _flush(self) -> None:
        # A finaliser can run while this thread holds the lock, so the lock's holder sends everyone's notices.
        # The `for` statement takes the lock, since a Ctrl-C just after a plain call would leave it held.
        for _ in iter(self._try_send_lock, False) if self._notices else ():
            try:
                while self._notices:
                    with contextlib.suppress(OSError):  # The next request will report a lost daemon.
                        self._link.sendall(self._notices.popleft(), socket.MSG_NOSIGNAL)
            finally:
                self._send_lock.release()
            if not self._notices:
                break

    def _exchange(self, message: Message, descriptor: int | None) -> tuple[Message, int | None]:
        with self._request_lock:
            request = next(self._requests)
            data = codec.frame(message, request)
            # Sending may fail, but a daemon that refuses this process has said why before it hung up.
            with self._send_lock, contextlib.suppress(OSError):
                sent = 0 if descriptor is None else socket.send_fds(self._link, [data[:1]], [descriptor])
                self._link.sendall(data[sent:], socket.MSG_NOSIGNAL)
            self._flush()
            return self._reply_to(request)

    def _reply_to(self, request: int) -> tuple[Message, int | None]:
        while True:
            reply, answered = self._receive()
            if isinstance(reply, Refused) and answered in (request, 0):
                raise codec.error_of(reply)
            if answered == request:
                received = self._descriptors.pop() if isinstance(reply, File) else None
                while self._descriptors:  # The rest belong to requests that Ctrl-C interrupted.
                    os.close(self._descriptors.pop())
                return reply, received

    def _receive(self) -> tuple[Message, int]:
        while (framed := codec.take_frame(self._received)) is None:
            try:
                data, descriptors, flags, _ = socket.recv_fds(self._link, 1 << 16, 4)
            except TimeoutError:
                raise DaemonError(
                    f"{self._peer} does not answer. It may be suspended: resume or kill it."
                ) from None
            except OSError:
                raise self.lost() from None
            if not data:
                raise self.lost()
            if flags & socket.MSG_CTRUNC:
                self.close()
                raise no_descriptors()
            self._received += data
            self._descriptors += descriptors
        return framed


def check_folder(address: str) -> None:
    """Raise DaemonError if another user could replace the socket at `address` with their own."""
    folder = os.path.dirname(address)
    try:
        status = os.stat(folder)
    except OSError:
        return
    open_to_others = status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX
    if status.st_uid not in (os.getuid(), 0) or open_to_others:
        raise DaemonError(
            f"{folder} belongs to user {status.st_uid} and has mode {stat.S_IMODE(status.st_mode):o}, so a "
            "socket there cannot be trusted. Use a folder that you own, with mode 700."
        )
