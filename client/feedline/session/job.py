"""One epoch of one pipeline that runs on a daemon."""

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
from feedline.session.inbox import Inbox, Unpacked
from feedline.session.snapshot import Snapshot
from feedline_engine.operators.trainers import split_in
from feedline_engine.operators.tuning import prefetch_bound
from feedline_engine.plan import Node
from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_protocol.errors import DaemonError, DaemonGone
from feedline_protocol.messages import ProgressEvents


class RemoteJob:
    """The `Feed` of an iterator whose plan runs on a daemon."""

    def __init__(
        self,
        connection: Connection,
        snapshot: Snapshot,
        plan: Node,
        epoch: int,
        position: int,
        operator_states: dict[str, Any],
        next_epoch_delay: float | None,
    ) -> None:
        self._connection, self._plan = connection, plan  # The plan's payloads must outlive the job.
        with connection.uploader.lock:
            skeleton, environment = snapshot.upload(connection.uploader, plan), snapshot.environment
            request = m.Open(skeleton, epoch, environment, position, operator_states, next_epoch_delay)
            request.context, request.module_texts = snapshot.context_id, snapshot.texts_id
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
