"""The socket between a trainer and one of its workers, which carries messages and blocks' descriptors."""

import os
import socket
import weakref
from collections import deque
from contextlib import suppress

from feedline_protocol.transport import wire
from feedline_protocol.transport.control import no_descriptors
from feedline_protocol.transport.messages import Message

_READ_AT_ONCE = 1 << 16
_MOST_DESCRIPTORS = 8


class Pipe:
    """The trainer's end never blocks, so that neither side can wait for the other to read."""

    def __init__(self, link: socket.socket, blocking: bool) -> None:
        link.setblocking(blocking)
        self._link, self._received = link, bytearray()
        self._descriptors: deque[int] = deque()
        self.unsent: deque[tuple[memoryview, int | None]] = deque()
        _open.add(self)

    def fileno(self) -> int:
        return self._link.fileno()

    def send(self, message: Message, descriptor: int | None = None) -> bool:
        """`descriptor` must stay open until it has been sent. Return False if the other end has gone."""
        self.unsent.append((memoryview(wire.frame(message, descriptor is not None)), descriptor))
        return self.flush()

    def flush(self) -> bool:
        try:
            while self.unsent:
                data, descriptor = self.unsent[0]
                if descriptor is None:
                    sent = self._link.send(data, socket.MSG_NOSIGNAL)
                else:
                    sent = socket.send_fds(self._link, [data], [descriptor], socket.MSG_NOSIGNAL)
                if sent < len(data):
                    self.unsent[0] = data[sent:], None
                else:
                    self.unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()
            return False
        return True

    def receive(self) -> list[tuple[Message, int | None]]:
        """Read once, and return the whole messages so far. Raise EOFError if the other end has gone."""
        try:
            data, descriptors, flags, _ = socket.recv_fds(self._link, _READ_AT_ONCE, _MOST_DESCRIPTORS)
        except ConnectionError:
            raise EOFError from None
        if flags & socket.MSG_CTRUNC:
            raise no_descriptors()
        if not data:
            raise EOFError
        self._received += data
        self._descriptors += descriptors
        messages = []
        while framed := wire.take_frame(self._received):
            messages.append((framed[0], self._descriptors.popleft() if framed[1] else None))
        return messages

    def hang_up(self) -> None:
        """Unlike `close`, this ends the connection even if another process has inherited it."""
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        self._link.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


_open: weakref.WeakSet[Pipe] = weakref.WeakSet()


def _in_child() -> None:
    for pipe in list(_open):
        pipe.close()


os.register_at_fork(after_in_child=_in_child)
