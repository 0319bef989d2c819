"""A job's data socket: messages in, credits out.

When the trainer has time between batches, a thread uses it to unpack the next delivery and send what is owed.
`next` then only takes what lies ready. A trainer that is short of data does that work itself, with no hand-over.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any, NamedTuple

import zmq

from feedline.session.connection import Connection
from feedline_protocol import codec
from feedline_protocol.control import no_descriptors
from feedline_protocol.errors import FeedlineError
from feedline_protocol.messages import Close, Credit, Delivery, Message, Opened, ProgressEvents
from feedline_protocol.shm.reading import read_column

_LIVENESS_MILLISECONDS = 200
_SPARE_DESCRIPTORS = 8
_SHORTEST_STEP, _LONGEST_PAUSE = 0.002, 0.025  # seconds
_LOOKS_IN_A_STEP = 3
_FEW = 16  # elements that are worth making before they are asked for
_NOBLOCK, _EVENTS, _POLLIN = int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)  # enums are slow


class Unpacked(NamedTuple):
    length: int
    elements: Iterator[Any]
    progress_events: ProgressEvents


class Inbox:
    def __init__(self, connection: Connection, opened: Opened) -> None:
        self.control, self.job, self._leases = connection.control, opened.job, connection.leases
        self._socket = _connect(connection, opened)
        self._lock = threading.Lock()  # for the socket
        self._pid = os.getpid()
        self._closed = self._was_shut = self._interrupted = False
        #: At most one message that the thread has received. Only the trainer takes from this.
        self.ahead: deque[Unpacked | Message] = deque()
        #: For each delivery taken: seconds waited, and worked.
        self._owed: deque[tuple[float, float]] = deque()
        self._unpacked = self._credited = 0
        self._pause: float | None = None  # between the thread's looks, while the trainer has time to spare
        self._thread: threading.Thread | None = None
        self._socket.send(codec.encode(Credit(0)))

    def receive(self) -> Unpacked | Message | None:
        """Return the next message, or None if none has come."""
        with self._lock:
            try:
                self._pay()
                message = self.ahead.popleft() if self.ahead else self._read()
                return self._unpack(message) if isinstance(message, Delivery) else message
            except BaseException:
                # A delivery may be lost, and the thread must not count a later one in its place.
                self._interrupted = True
                raise

    def wait(self) -> bool:
        """Wait a short while for a message, and say if one has come. It takes none, so a Ctrl-C here loses none."""
        with self._lock:
            return bool(self.ahead or zmq.zmq_poll([(self._socket, _POLLIN)], _LIVENESS_MILLISECONDS))

    def note_taken(self, waited: float, worked: float) -> None:
        self._owed.append((waited, worked))
        if not waited and worked > _SHORTEST_STEP:
            self._pause = min(worked / _LOOKS_IN_A_STEP, _LONGEST_PAUSE)
            if not self._thread:
                self._thread = threading.Thread(target=self._help, name="feedline-inbox", daemon=True)
                self._thread.start()
        else:
            self._pause = None if waited else self._pause
            with self._lock:
                self._pay()

    def say_waiting(self) -> None:
        with self._lock:
            self._socket.send(codec.encode(Credit(self._credited, waiting=True)))

    def close(self) -> None:
        """As a finaliser this may run in the inbox's own thread, which then closes the socket as it ends."""
        self._closed = True
        if os.getpid() == self._pid and self._thread is not threading.current_thread():
            self._shut()

    def _shut(self) -> None:
        with self._lock:
            if not self._was_shut:
                self._was_shut = (
                    True  # The daemon refuses a second Close, even if a Ctrl-C cut the first short.
                )
                self.control.notify(Close(self.job, self._unpacked))
                self._socket.close()
                self.ahead.clear()

    def _help(self) -> None:
        while not self._closed:
            time.sleep(self._pause or _LONGEST_PAUSE)
            if (self._owed or (self._pause and not self.ahead)) and self._lock.acquire(blocking=False):
                try:
                    if not self._closed and not self._interrupted:
                        self._get_ahead()
                finally:
                    self._lock.release()
        self._shut()

    def _get_ahead(self) -> None:
        self._pay()
        if self.ahead or not int(self._socket.getsockopt(_EVENTS)) & _POLLIN:
            return
        message: Unpacked | Message | None = self._read()
        if isinstance(message, Delivery):
            with suppress(FeedlineError):  # the trainer will try again, and see the error
                message = self._unpack(message)
        if isinstance(message, Unpacked) and message.length <= _FEW:
            message = message._replace(elements=_draining(deque(message.elements)))
        if message is not None:
            self.ahead.append(message)

    def _read(self) -> Message | None:
        try:
            return codec.decode(self._socket.recv(_NOBLOCK))
        except zmq.Again:
            return None

    def _unpack(self, delivery: Delivery) -> Unpacked:
        # It is counted first: after a Ctrl-C, the daemon must not take back a block that this process will release.
        self._unpacked += 1
        try:
            buffer = self._leases.open(delivery)
        except FeedlineError:
            self._unpacked -= 1
            raise
        runs = [read_column(column, buffer, count) for count, column in delivery.tables]
        return Unpacked(
            sum(count for count, _ in delivery.tables), chain.from_iterable(runs), delivery.progress_events
        )

    def _pay(self) -> None:
        self._leases.give_back_ended()
        while self._owed:
            self._credited += 1
            self._socket.send(codec.encode(Credit(self._credited, *self._owed.popleft())))


def _draining(elements: deque[Any]) -> Iterator[Any]:
    """An iterator that does not keep what it has given."""
    return map(deque.popleft, [elements] * len(elements))


def _connect(connection: Connection, opened: Opened) -> "zmq.Socket[bytes]":
    try:
        with ExitStack() as stack:  # with no descriptors, ZeroMQ would abort the process or try for ever
            for _ in range(_SPARE_DESCRIPTORS):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    except (OSError, zmq.ZMQError) as error:
        connection.control.notify(Close(opened.job, 0))
        raise no_descriptors() from error
    # Credits bound the traffic, so there is no high-water mark.
    options = {zmq.LINGER: 0, zmq.RCVHWM: 0, zmq.SNDHWM: 0}
    for option, value in options.items():
        socket.set(option, value)
    socket.set(zmq.ROUTING_ID, opened.token)
    socket.connect(codec.data_endpoint(connection.address))
    return socket
