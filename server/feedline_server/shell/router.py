"""The daemon's end of the data socket. It never blocks."""

import logging
from collections.abc import Iterator

import zmq

from feedline_protocol.errors import ProtocolError
from feedline_protocol.transport import wire
from feedline_protocol.transport.messages import Message
from feedline_server.shell.tokens import Tokens

log = logging.getLogger("feedline")

_FRAMES_PER_TURN = 256
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # enums are slow
_SNDMORE, _NOBLOCK = int(zmq.SNDMORE), int(zmq.NOBLOCK)


class Router:
    def __init__(self, socket: "zmq.Socket[bytes]", tokens: Tokens) -> None:
        self._socket, self._tokens = socket, tokens
        self._sender: bytes | None = None
        self._unsent: list[tuple[bytes, bytes]] = []
        self.descriptor = socket.fileno()

    def receive(self) -> Iterator[tuple[bytes, Message]]:
        """Yield a turn's worth of what has arrived, with each sender's routing id.

        A message is the frame after a sealed id. That spares asking ZeroMQ where each one ends, and a
        stranger's bytes are never decoded.
        """
        for _ in range(_FRAMES_PER_TURN):
            try:
                frame = self._socket.recv(_NOBLOCK)
            except zmq.Again:
                return
            sender, self._sender = self._sender, self._tokens.unseal(frame)
            if sender and not self._sender:
                try:
                    message = wire.decode(frame)
                except ProtocolError as error:
                    log.warning("Ignored a message: %r", str(error))
                else:
                    yield sender, message

    def send(self, routing_id: bytes, message: Message) -> None:
        """It goes at the next `flush`, so that ZeroMQ's thread is woken once for many."""
        self._unsent.append((self._tokens.seal(routing_id), wire.encode(message)))

    def flush(self) -> bool:
        """Return whether more has arrived. The descriptor may not say so: sending can swallow its edge."""
        for sealed, data in self._unsent:
            self._socket.send(sealed, _SNDMORE)
            self._socket.send(data)
        self._unsent.clear()
        return bool(int(self._socket.getsockopt(_EVENTS)) & _POLLIN)
