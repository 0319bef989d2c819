"""One epoch of one pipeline, running on a daemon."""

import logging
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

from feedline.feed import JobEvicted
from feedline.session.connection import Connection
from feedline.session.environment import current_environment
from feedline.session.inbox import Inbox, Unpacked
from feedline_engine.operators.tuning import prefetch_bound
from feedline_engine.plan import Node
from feedline_protocol import codec
from feedline_protocol.errors import DaemonError, DaemonGone
from feedline_protocol.messages import (
    End,
    Evicted,
    Inspect,
    Open,
    Opened,
    Printed,
    ProgressEvents,
    Refused,
    Report,
    Warned,
)


class RemoteJob:
    def __init__(
        self,
        connection: Connection,
        plan: Node,
        epoch: int,
        position: int,
        operator_states: dict[str, Any],
        next_epoch_delay: float | None,
    ) -> None:
        self._connection, self._plan = connection, plan  # the plan's payloads must outlive the job
        with connection.shipper.lock:
            skeleton = connection.shipper.ship(plan)
            payload, context = connection.shipper.ship_context(plan) or (None, None)
            request = Open(
                skeleton,
                epoch,
                current_environment(plan, context),
                position,
                operator_states,
                next_epoch_delay,
                payload,
            )
            opened = connection.control.ask(request, Opened)
        self.progress_events: ProgressEvents = []
        self._inbox, self._pid = Inbox(connection, opened), os.getpid()
        self._finalizer = weakref.finalize(self, self._inbox.close)
        self._finalizer.atexit = False  # a daemon thread may be using the socket, and exiting closes it
        self._last_facts: dict[str, Any] = {}
        self._fault: Refused | None = None
        self._interrupted, self.intact = False, True
        self._bounded, self._last_run = prefetch_bound(plan) is not None, perf_counter()

    def next_run(self) -> tuple[int, Iterator[Any]] | None:
        inbox, began, waited = self._inbox, perf_counter(), False
        if self._pid != os.getpid():
            raise DaemonError("this iterator was made before a fork. Make a new one in the child process.")
        self.intact = False
        while not self._fault:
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
                        inbox.say_waiting()
                    self.intact = waited = True
                    if not inbox.wait() and not inbox.control.alive:
                        raise inbox.control.lost()
                    self.intact = False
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
                    self.progress_events += message.progress_events
                    return None
                case Evicted():
                    raise JobEvicted
                case Refused():
                    self._fault = message
        self.intact = True
        raise codec.error_of(self._fault)

    def interrupt(self) -> None:
        self._interrupted = True

    def facts(self) -> dict[str, Any]:
        if self._finalizer.alive and not self._last_facts and self._inbox.control.alive:
            with suppress(DaemonGone):
                return self._inbox.control.ask(Inspect(self._inbox.job), Report).facts
        return self._last_facts

    def close(self) -> None:
        try:
            self._last_facts = self.facts()
        finally:
            self._finalizer()
