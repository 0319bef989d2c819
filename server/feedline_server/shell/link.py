"""The answering end of a control socket. It never blocks."""

import asyncio
import os
import select
import socket
import struct
from collections import deque
from collections.abc import Callable

from feedline_protocol.errors import ProtocolError
from feedline_protocol.transport import wire
from feedline_protocol.transport.messages import Message

_MOST_UNREAD_REPLIES = 64  # a peer asks one thing at a time
# As in `socket.send_fds` and `recv_fds`, which cost several times the system call.
_DESCRIPTOR = struct.Struct("i")
_ONE_DESCRIPTOR, _RIGHTS = socket.CMSG_LEN(_DESCRIPTOR.size), (socket.SOL_SOCKET, int(socket.SCM_RIGHTS))


class Link:
    def __init__(
        self,
        connection: socket.socket,
        on_message: Callable[[Message, int], None],
        on_end: Callable[[], None],
    ) -> None:
        self._socket, self._on_message, self._on_end = connection, on_message, on_end
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._unsent: deque[tuple[bytes, int | None]] = deque()
        self.descriptors: deque[int] = deque()
        self.open = True
        connection.setblocking(False)
        self._loop.add_reader(connection.fileno(), self.read)
        self._unread = select.poll()
        self._unread.register(connection, select.POLLIN)

    def catch_up(self) -> None:
        """As `read`, but cheaper when there is nothing."""
        if self.open and self._unread.poll(0):
            self.read()

    def read(self) -> bool:
        """Handle what has arrived. Return whether there was anything."""
        if not self.open:
            return False
        try:
            data, extras, _, _ = self._socket.recvmsg(1 << 16, _ONE_DESCRIPTOR)
        except BlockingIOError:
            return False
        except OSError:
            data, extras = b"", []
        for level, kind, numbers in extras:
            if (level, kind) == _RIGHTS:
                self.descriptors += memoryview(numbers).cast("i")
        self._received += data
        try:
            while self.open and self._received and (framed := wire.take_frame(self._received)):
                self._on_message(*framed)
        except ProtocolError as error:
            self.send(wire.refusal(error), 0)
            data = b""
        if self.open and (not data or len(self.descriptors) > 1 or len(self._unsent) > _MOST_UNREAD_REPLIES):
            self.close()
            self._on_end()
        return True

    def send(self, message: Message, request: int, descriptor: int | None = None) -> None:
        data = wire.frame(message, request)
        if self.open and not self._unsent:
            sent = self._write(data, descriptor)
            data, descriptor = data[sent:], None if sent else descriptor
        if self.open and data:
            self._unsent.append((data, None if descriptor is None else os.dup(descriptor)))
            self._loop.add_writer(self._socket.fileno(), self._flush)

    def close(self) -> None:
        if self.open:
            self.open = False
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            for descriptor in (*self.descriptors, *(d for _, d in self._unsent if d is not None)):
                os.close(descriptor)

    def _flush(self) -> None:
        while self._unsent:
            data, descriptor = self._unsent[0]
            if not (sent := self._write(data, descriptor)):
                return
            self._unsent.popleft()
            if descriptor is not None:
                os.close(descriptor)
            if sent < len(data):
                self._unsent.appendleft((data[sent:], None))
        self._loop.remove_writer(self._socket.fileno())

    def _write(self, data: bytes, descriptor: int | None) -> int:
        try:
            if descriptor is None:
                return self._socket.send(data)
            return self._socket.sendmsg([data], [(*_RIGHTS, _DESCRIPTOR.pack(descriptor))])
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # the peer is gone, and `read` will see that
