"""A job's data socket in the trainer: deliveries come in, and credits go out."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from time import perf_counter, sleep
from typing import Any, NamedTuple

import zmq

from feedline.session.connection import Connection
from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_protocol.control import no_descriptors
from feedline_protocol.errors import FeedlineError
from feedline_protocol.locks import Lock
from feedline_protocol.messages import Credit, Delivery, Message, ProgressEvents
from feedline_protocol.shm.reading import read_column

_LIVENESS_MILLISECONDS = 200
_SPARE_DESCRIPTORS = 8
_SHORTEST_STEP, _LONGEST_PAUSE = 0.002, 0.025  # seconds
_POLLS_PER_STEP = 3
_MOST_EAGER_ELEMENTS = 16  # The thread builds the elements of a delivery that has no more than these.
_CREDIT_SECONDS = 0.0005  # A trainer that has more deliveries may hold a credit back for so long.
_POLLIN = int(zmq.POLLIN)  # Enums are slow.


class Unpacked(NamedTuple):
    length: int
    elements: Iterator[Any]
    progress_events: ProgressEvents


class Inbox:
    """Receives and unpacks a job's messages.

    When the trainer has time between batches, a thread uses that time to send credits and unpack the next delivery.
    A trainer that is short of data does this work itself, which saves a switch between threads.
    """

    def __init__(self, connection: Connection, opened: m.Opened, splits: bool, bounded: bool) -> None:
        """If the job `splits`, or is `bounded` by `prefetch`, the daemon must hear of each delivery at once."""
        self._threaded, self._joins_credits = not splits, not splits and not bounded
        self.control, self.job, self._leases = connection.control, opened.job, connection.leases
        self._socket = _connect(connection, opened)
        self._lock = Lock()  # It guards the socket.
        self._pid = os.getpid()
        self._closed = self._is_socket_closed = self._interrupted = False
        #: At most one message that the thread has received, and then any error. Only the trainer takes from this.
        self.ahead: deque[Unpacked | Message | Exception] = deque()
        self._frames: deque[bytes] = deque()  # These are received, and come after `ahead`.
        self._credit_due = 0.0
        #: For each delivery that was taken, the seconds that the trainer waited and worked.
        self._unsent_credits: deque[tuple[float, float]] = deque()
        self._unpacked = self._credited = 0
        self._pause: float | None = None  # The thread's period, while the trainer has time to spare.
        self._thread: threading.Thread | None = None
        self._socket.send(codec.encode(Credit(0)))

    def receive(self) -> Unpacked | Message | None:
        """Return the next message, or None if none has come."""
        with self._lock:
            try:
                message = self.ahead.popleft() if self.ahead else self._read()
                if isinstance(message, Exception):
                    raise message
                if not self._frames:
                    self._send_credits()
                return self._unpack(message) if isinstance(message, Delivery) else message
            except BaseException:
                # A delivery may be lost, and the thread must not count a later one in its place.
                self._interrupted = True
                raise

    def wait(self) -> bool:
        """Wait briefly, and return whether a message has come. This takes none, so a Ctrl-C here loses none."""
        with self._lock:
            return bool(
                self.ahead or self._frames or zmq.zmq_poll([(self._socket, _POLLIN)], _LIVENESS_MILLISECONDS)
            )

    def note_taken(self, waited: float, worked: float) -> None:
        self._unsent_credits.append((waited, worked))
        if not waited and worked > _SHORTEST_STEP and self._threaded:
            self._pause = min(worked / _POLLS_PER_STEP, _LONGEST_PAUSE)
            self._start_thread()
            return
        if waited:
            self._pause = None
        # A trainer that is going quickly through a backlog sends one credit for many deliveries.
        if self._frames and self._joins_credits and not waited and perf_counter() < self._credit_due:
            self._start_thread()  # The thread sends that credit if the trainer's next step is long.
        else:
            with self._lock:
                self._send_credits()

    def _start_thread(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(target=self._run_thread, name="feedline-inbox", daemon=True)
            self._thread.start()

    def report_waiting(self) -> None:
        with self._lock:
            self._socket.send(codec.encode(Credit(self._credited, waiting=True)))

    def close(self) -> None:
        """As a finaliser, this may run in the inbox's own thread, which then closes the socket as it ends."""
        self._closed = True
        if os.getpid() == self._pid and self._thread is not threading.current_thread():
            self._close_socket()

    def _close_socket(self) -> None:
        with self._lock:
            if not self._is_socket_closed:
                # This is set first: the daemon refuses a second Close, even if a Ctrl-C cut the first short.
                self._is_socket_closed = True
                self.control.notify(m.Close(self.job, self._unpacked))
                self._socket.close()
                self.ahead.clear()
                self._frames.clear()

    def _run_thread(self) -> None:
        while not self._closed:
            sleep(self._pause or _LONGEST_PAUSE)
            has_work = self._unsent_credits or (self._pause and not self.ahead)
            if has_work and self._lock.acquire(blocking=False):
                try:
                    if not self._closed and not self._interrupted:
                        self._prefetch()
                except Exception as error:  # A delivery may be lost, so the trainer must reopen the job.
                    self._interrupted = True
                    self.ahead.append(error)
                finally:
                    self._lock.release()
        self._close_socket()

    def _prefetch(self) -> None:
        self._send_credits()
        if self.ahead:
            return
        message: Unpacked | Message | None = self._read()
        if isinstance(message, Delivery):
            with suppress(FeedlineError):  # The trainer will try again, and see the error.
                message = self._unpack(message)
        if isinstance(message, Unpacked) and message.length <= _MOST_EAGER_ELEMENTS:
            message = message._replace(elements=_draining(deque(message.elements)))
        if message is not None:
            self.ahead.append(message)

    def _read(self) -> Message | None:
        if not self._frames:
            self._credit_due = perf_counter() + _CREDIT_SECONDS
            while zmq.zmq_poll([(self._socket, _POLLIN)], 0):
                self._frames.append(self._socket.recv())
        return codec.decode(self._frames.popleft()) if self._frames else None

    def _unpack(self, delivery: Delivery) -> Unpacked:
        # Count first: after a Ctrl-C, the daemon must not take back a block that this process will release.
        self._unpacked += 1
        try:
            buffer = self._leases.open(delivery)
        except FeedlineError:
            self._unpacked -= 1
            raise
        runs = [read_column(column, buffer, count) for count, column in delivery.tables]
        length = sum(count for count, _ in delivery.tables)
        return Unpacked(length, chain.from_iterable(runs), delivery.progress_events)

    def _send_credits(self) -> None:
        self._leases.release_ended()
        waited = worked = 0.0
        if taken := len(self._unsent_credits):
            for _ in range(taken):
                its_wait, its_work = self._unsent_credits.popleft()
                waited, worked = waited + its_wait, worked + its_work
            self._credited += taken
            self._socket.send(codec.encode(Credit(self._credited, waited, worked)))
            self._credit_due = perf_counter() + _CREDIT_SECONDS


def _draining(elements: deque[Any]) -> Iterator[Any]:
    """Return an iterator that drops each element as it gives it, so that the element's lease can end."""
    return map(deque.popleft, [elements] * len(elements))


def _connect(connection: Connection, opened: m.Opened) -> "zmq.Socket[bytes]":
    try:
        with ExitStack() as stack:  # Without spare descriptors, ZeroMQ would abort or retry for ever.
            for _ in range(_SPARE_DESCRIPTORS):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    except (OSError, zmq.ZMQError) as error:
        connection.control.notify(m.Close(opened.job, 0))
        raise no_descriptors() from error
    # Credits bound the traffic, so there is no high-water mark.
    for option in (zmq.LINGER, zmq.RCVHWM, zmq.SNDHWM):
        socket.set(option, 0)
    socket.set(zmq.ROUTING_ID, opened.token)
    socket.connect(codec.data_endpoint(connection.address))
    return socket
