"""One epoch of one pipeline that runs on a daemon, and its data socket: deliveries come in, and credits go out."""

import logging
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from time import perf_counter, sleep
from typing import Any, NamedTuple

import zmq

from feedline.feed import JobEvicted
from feedline.session.connection import Connection
from feedline.session.environment import current_environment
from feedline_engine.operators.trainers import split_in
from feedline_engine.operators.tuning import prefetch_bound
from feedline_engine.plan import Node
from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_protocol.control import no_descriptors
from feedline_protocol.errors import DaemonError, DaemonGone, FeedlineError
from feedline_protocol.messages import Credit, Delivery, Message, ProgressEvents
from feedline_protocol.shm.reading import read_column

_LIVENESS_MILLISECONDS = 200
_SPARE_DESCRIPTORS = 8
_SHORTEST_STEP, _LONGEST_PAUSE = 0.002, 0.025  # seconds
_POLLS_PER_STEP = 3
_MOST_EAGER_ELEMENTS = 16  # The thread builds the elements of a delivery that has no more than these.
_CREDIT_SECONDS = 0.002  # A trainer that has more deliveries may hold a credit back for so long.
_POLLIN = int(zmq.POLLIN)  # Enums are slow.


class Unpacked(NamedTuple):
    length: int
    elements: Iterator[Any]
    progress_events: ProgressEvents


class RemoteJob:
    """The `Feed` of an iterator whose plan runs on a daemon."""

    def __init__(
        self,
        connection: Connection,
        plan: Node,
        epoch: int,
        position: int,
        operator_states: dict[str, Any],
        next_epoch_delay: float | None,
    ) -> None:
        self._connection, self._plan = connection, plan  # The plan's payloads must outlive the job.
        with connection.uploader.lock:
            skeleton = connection.uploader.upload_plan(plan)
            context_id, context = connection.uploader.upload_context(plan) or (None, None)
            environment = current_environment(plan, context)
            request = m.Open(
                skeleton, epoch, environment, position, operator_states, next_epoch_delay, context_id
            )
            opened = connection.control.ask(request, m.Opened)
        self.progress_events: ProgressEvents = []
        self._bounded, self._pid = prefetch_bound(plan) is not None, os.getpid()
        self._inbox = Inbox(connection, opened, split_in(plan) is not None, self._bounded)
        self._finalizer = weakref.finalize(self, self._inbox.close)
        self._finalizer.atexit = False  # The inbox's thread may be using the socket, and exiting closes it.
        self._last_stats: dict[str, Any] = {}
        self._refusal: m.Refused | None = None
        self._interrupted = False
        #: False while a Ctrl-C could lose elements, so that the iterator reopens the job.
        self.can_retry = True
        self._last_run = perf_counter()

    def next_elements(self) -> tuple[int, Iterator[Any]] | None:
        inbox, began, waited = self._inbox, perf_counter(), False
        if self._pid != os.getpid():
            raise DaemonError("this iterator was made before a fork. Make a new one in the child process.")
        self.can_retry = False
        while not self._refusal:
            ready = inbox.ahead and type(inbox.ahead[0]) is Unpacked
            message = inbox.ahead.popleft() if ready else inbox.receive()
            if type(message) is Unpacked:
                worked, self._last_run = began - self._last_run, perf_counter()
                inbox.note_taken(self._last_run - began if waited else 0.0, worked)
                self.progress_events += message.progress_events
                return message.length, message.elements
            match message:
                case None if self._interrupted:
                    return None
                case None:
                    if self._bounded and not waited:
                        inbox.report_waiting()
                    self.can_retry = waited = True
                    if not inbox.wait() and not inbox.control.alive:
                        raise inbox.control.lost()
                    self.can_retry = False
                case m.Printed():
                    stream = sys.stdout if message.stream == 1 else sys.stderr
                    print(message.text, end="", file=stream, flush=True)
                case m.Warned():
                    logging.getLogger("feedline").warning("%s", message.text)
                case m.End():
                    self._last_stats = message.stats
                    self.progress_events += message.progress_events
                    return None
                case m.Evicted():
                    raise JobEvicted
                case m.Refused():
                    self._refusal = message
        self.can_retry = True
        raise codec.error_of(self._refusal)

    def interrupt(self) -> None:
        self._interrupted = True

    def stats(self) -> dict[str, Any]:
        if self._finalizer.alive and not self._last_stats and self._inbox.control.alive:
            with suppress(DaemonGone):
                return self._inbox.control.ask(m.Inspect(self._inbox.job), m.Report).stats
        return self._last_stats

    def close(self) -> None:
        try:
            self._last_stats = self.stats()
        finally:
            self._finalizer()


class Inbox:
    """A job's data socket.

    When the trainer has time between batches, a thread uses that time to send credits and unpack the next delivery.
    A trainer that is short of data does this work itself, which saves a switch between threads.
    """

    def __init__(self, connection: Connection, opened: m.Opened, splits: bool, bounded: bool) -> None:
        """If the job `splits`, or is `bounded` by `prefetch`, the daemon must hear of each delivery at once."""
        self._threaded, self._joins_credits = not splits, not splits and not bounded
        self.control, self.job, self._leases = connection.control, opened.job, connection.leases
        self._socket = _connect(connection, opened)
        self._lock = threading.Lock()  # It guards the socket.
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
            if not self._thread:
                self._thread = threading.Thread(target=self._run_thread, name="feedline-inbox", daemon=True)
                self._thread.start()
        else:
            self._pause = None if waited else self._pause
            # A trainer that is going quickly through a backlog sends one credit for many deliveries.
            is_quick = self._frames and self._joins_credits and perf_counter() < self._credit_due
            if not is_quick:
                with self._lock:
                    self._send_credits()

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
