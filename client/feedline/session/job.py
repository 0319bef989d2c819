"""One epoch of one pipeline, running on a daemon."""

import logging
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from time import perf_counter
from typing import Any

import zmq

from feedline.feed import FellBehind
from feedline.session.connection import Connection
from feedline.session.environment import current_environment
from feedline_protocol import wire
from feedline_protocol.control import no_descriptors
from feedline_protocol.courses import News
from feedline_protocol.errors import DaemonError, DaemonGone
from feedline_protocol.layout_reading import read_column
from feedline_protocol.messages import (
    Close,
    Credit,
    Delivery,
    End,
    Inspect,
    Lapsed,
    Open,
    Opened,
    Printed,
    Refused,
    Report,
    Warned,
)
from feedline_protocol.operators.tuning import options_of, prefetch_bound
from feedline_protocol.plan import Node

_LIVENESS_MILLISECONDS = 200
_SPARE_DESCRIPTORS = 8


def _check_descriptors() -> None:
    """Without any, ZeroMQ would abort the process as it starts, or try to connect for ever."""
    with ExitStack() as stack:
        for _ in range(_SPARE_DESCRIPTORS):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))


class _Channel:
    """The part of a job that must be closed, even if its iterator is just dropped."""

    def __init__(self, connection: Connection, opened: Opened) -> None:
        self.control, self.job, self.pid = connection.control, opened.job, os.getpid()
        self.taken = 0
        try:
            _check_descriptors()
            self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        except (OSError, zmq.ZMQError) as error:
            self.control.notify(Close(self.job, 0))
            raise no_descriptors() from error
        # Credits bound the traffic, so there is no high-water mark.
        for option, value in {
            zmq.LINGER: 0,
            zmq.RCVHWM: 0,
            zmq.SNDHWM: 0,
            zmq.RCVTIMEO: _LIVENESS_MILLISECONDS,
        }.items():
            self.socket.set(option, value)
        self.socket.set(zmq.ROUTING_ID, opened.token)
        self.socket.connect(wire.data_endpoint(connection.address))

    def close(self) -> None:
        self.control.notify(Close(self.job, self.taken))
        self.socket.close()


class RemoteJob:
    def __init__(
        self,
        connection: Connection,
        plan: Node,
        epoch: int,
        position: int,
        marks: dict[str, Any],
        run_on: float | None,
    ) -> None:
        self._connection, self._plan = connection, plan  # the plan's payloads must outlive the job
        environment = current_environment(options_of(plan).get("worker_env", {}))
        request = Open(connection.shipper.ship(plan), epoch, environment, position, marks, run_on)
        opened = connection.control.ask(request, Opened)
        self.news: News = []
        self._channel = _Channel(connection, opened)
        self._finalizer = weakref.finalize(self, self._channel.close)
        self._finalizer.atexit = (
            False  # a daemon thread may be using the socket, and exiting closes it anyway
        )
        self._channel.socket.send(wire.encode(Credit(0)))
        self._last_facts: dict[str, Any] = {}
        self._fault: Refused | None = None
        self._interrupted = False
        self._bounded, self._last_run = prefetch_bound(plan) is not None, perf_counter()

    def next_run(self) -> tuple[int, Iterator[Any]] | None:
        channel = self._channel
        if channel.pid != os.getpid():
            raise DaemonError("this iterator was made before a fork. Make a new one in the child process.")
        self._connection.loans.give_back_ended()
        began, waited = perf_counter(), False
        while not self._fault:
            try:
                message = wire.decode(channel.socket.recv(0 if waited else zmq.NOBLOCK))
            except zmq.Again:
                if self._interrupted:
                    return None
                if waited and not channel.control.alive:
                    raise channel.control.lost() from None
                if self._bounded and not waited:
                    channel.socket.send(wire.encode(Credit(channel.taken, waiting=True)))
                waited = True
                continue
            match message:
                case Delivery():
                    buffer = self._connection.loans.open(message)
                    channel.taken += 1
                    worked, self._last_run = began - self._last_run, perf_counter()
                    credit = Credit(channel.taken, self._last_run - began if waited else 0.0, worked)
                    channel.socket.send(wire.encode(credit))
                    self.news += message.news
                    runs = [read_column(column, buffer, count) for count, column in message.tables]
                    return sum(count for count, _ in message.tables), chain.from_iterable(runs)
                case Printed():
                    print(
                        message.text,
                        end="",
                        file=sys.stdout if message.stream == 1 else sys.stderr,
                        flush=True,
                    )
                case Warned():
                    logging.getLogger("feedline").warning("%s", message.text)
                case End():
                    self._last_facts = message.facts
                    self.news += message.news
                    return None
                case Lapsed():
                    raise FellBehind
                case Refused():
                    self._fault = message
        raise wire.error_of(self._fault)

    def interrupt(self) -> None:
        self._interrupted = True

    def facts(self) -> dict[str, Any]:
        if self._finalizer.alive and not self._last_facts and self._channel.control.alive:
            with suppress(DaemonGone):
                return self._channel.control.ask(Inspect(self._channel.job), Report).facts
        return self._last_facts

    def close(self) -> None:
        try:
            self._last_facts = self.facts()
        finally:
            self._finalizer()
