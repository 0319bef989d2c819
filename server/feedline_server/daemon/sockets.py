"""The daemon's ends of the control and data sockets. They never block."""

import asyncio
import hashlib
import logging
import os
import secrets
import selectors
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

import zmq
import zmq.backend

from feedline_protocol import codec
from feedline_protocol.errors import ProtocolError
from feedline_protocol.messages import Message
from feedline_server.commands import FromIterator, FromWorker

log = logging.getLogger("feedline")

_MOST_UNREAD_REPLIES = 64  # a peer asks one thing at a time
# Descriptors are packed here, since `socket.send_fds` and `recv_fds` cost several times the system call.
_DESCRIPTOR = struct.Struct("i")
_ONE_DESCRIPTOR, _RIGHTS = socket.CMSG_LEN(_DESCRIPTOR.size), (socket.SOL_SOCKET, int(socket.SCM_RIGHTS))
_READ_BYTES, _READS_TO_CATCH_UP = 1 << 16, 4  # Together, these empty a full socket.
_SECRET_BYTES = 12
_LONGEST_TOKEN = 64
_FRAMES_PER_TURN = 256
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # enums are slow
_SNDMORE, _NOBLOCK = int(zmq.SNDMORE), int(zmq.NOBLOCK)


class Readers:
    """The descriptors that the event loop reads, besides the data socket. One system call checks them all."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._loop = asyncio.get_running_loop()

    def add(self, descriptor: int, read: Callable[[], object]) -> None:
        self._loop.add_reader(descriptor, read)
        self._selector.register(descriptor, selectors.EVENT_READ, read)

    def remove(self, descriptor: int) -> None:
        self._loop.remove_reader(descriptor)
        self._selector.unregister(descriptor)

    def catch_up(self) -> None:
        """Read what has arrived so far, without waiting for the event loop to notice it."""
        for _ in range(_READS_TO_CATCH_UP):
            if not (ready := self._selector.select(0)):
                return
            for key, _ in ready:
                key.data()


class Link:
    """One peer's control socket. It carries descriptors, which asyncio's streams cannot."""

    def __init__(
        self,
        connection: socket.socket,
        readers: Readers,
        on_message: Callable[[Message, int], None],
        on_end: Callable[[], None],
    ) -> None:
        self._socket, self._on_message, self._on_end = connection, on_message, on_end
        self._loop, self._readers = asyncio.get_running_loop(), readers
        self._received = bytearray()
        self._unsent: deque[tuple[bytes, int | None]] = deque()
        self.descriptors: deque[int] = deque()
        self.open = True
        connection.setblocking(False)
        readers.add(connection.fileno(), self.read)

    def read(self) -> bool:
        """Handle what has arrived. Return whether there was anything."""
        if not self.open:
            return False
        try:
            data, extras, _, _ = self._socket.recvmsg(_READ_BYTES, _ONE_DESCRIPTOR)
        except BlockingIOError:
            return False
        except OSError:
            data, extras = b"", []
        for level, kind, numbers in extras:
            if (level, kind) == _RIGHTS:
                self.descriptors += memoryview(numbers).cast("i")
        self._received += data
        try:
            while self.open and self._received and (framed := codec.take_frame(self._received)):
                self._on_message(*framed)
        except ProtocolError as error:
            self.send(codec.refusal(error), 0)
            data = b""
        if self.open and (not data or len(self.descriptors) > 1 or len(self._unsent) > _MOST_UNREAD_REPLIES):
            self.close()
            self._on_end()
        return True

    def send(self, message: Message, request: int, descriptor: int | None = None) -> None:
        data = codec.frame(message, request)
        if self.open and not self._unsent:
            sent = self._write(data, descriptor)
            if sent:  # The descriptor went with the first byte.
                data, descriptor = data[sent:], None
        if self.open and data:
            self._unsent.append((data, None if descriptor is None else os.dup(descriptor)))
            self._loop.add_writer(self._socket.fileno(), self._flush)

    def close(self) -> None:
        if self.open:
            self.open = False
            self._readers.remove(self._socket.fileno())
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
            return len(data)  # The peer is gone, and `read` will see that.


class Tokens:
    """Turns the coordinator's ids, a letter and a number, into ids of the same form that nobody can guess.

    No two daemons agree on them, so an iterator that outlives its daemon cannot take a new job's deliveries.
    """

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)
        self.seal = lru_cache(4096)(self._seal)
        self._checked = lru_cache(4096)(self._check)

    def _seal(self, plain: bytes) -> bytes:
        secret = hashlib.blake2b(plain, key=self._key, digest_size=_SECRET_BYTES).digest()
        return b"%b%d" % (plain[:1], int(plain[1:]) << 8 * _SECRET_BYTES | int.from_bytes(secret, "little"))

    def unseal(self, sealed: bytes) -> bytes | None:
        return self._checked(sealed) if len(sealed) <= _LONGEST_TOKEN and sealed[1:].isdigit() else None

    def _check(self, sealed: bytes) -> bytes | None:
        plain = b"%b%d" % (sealed[:1], int(sealed[1:]) >> 8 * _SECRET_BYTES)
        return plain if secrets.compare_digest(self.seal(plain), sealed) else None


class Router:
    """The data socket, which all workers and iterators share."""

    def __init__(self, socket: "zmq.Socket[bytes]", tokens: Tokens) -> None:
        self._socket, self._tokens = socket, tokens
        self._sender: bytes | None = None
        self._unsent: list[tuple[bytes, bytes]] = []
        self.descriptor = socket.fileno()

    def receive(self) -> tuple[list[FromIterator], list[FromWorker]]:
        """Return a turn's worth of what has arrived.

        A message is the frame after a sealed id. That spares asking ZeroMQ where each one ends, and a
        stranger's bytes are never decoded.
        """
        frames = []
        with suppress(zmq.Again):
            for _ in range(_FRAMES_PER_TURN):
                frames.append(self._socket.recv(_NOBLOCK))
        from_iterators, from_workers = [], []
        for frame in frames:
            sender, self._sender = self._sender, self._tokens.unseal(frame)
            if not sender or self._sender:
                continue
            try:
                message = codec.decode(frame)
            except ProtocolError as error:
                log.warning("Ignored a message: %r", str(error))
                continue
            if sender.startswith(b"w"):
                from_workers.append(FromWorker(int(sender[1:]), message))
            else:
                from_iterators.append(FromIterator(sender, message))
        return from_iterators, from_workers

    def send(self, routing_id: bytes, message: Message) -> None:
        """Queue a message for the next `flush`, so that ZeroMQ's thread is woken once for many."""
        self._unsent.append((self._tokens.seal(routing_id), codec.encode(message)))

    def flush(self) -> bool:
        """Send, and return whether more has arrived. The descriptor may not say so: sending can swallow its edge."""
        send = partial(zmq.backend.Socket.send, self._socket)  # The wrapper costs five times the call.
        for sealed, data in self._unsent:
            send(sealed, _SNDMORE)
            send(data)
        self._unsent.clear()
        return bool(int(self._socket.getsockopt(_EVENTS)) & _POLLIN)
