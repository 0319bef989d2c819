"""A thread that watches a worker's calls, and names one that does not return."""

import faulthandler
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf
from time import monotonic, sleep
from types import FrameType
from typing import Any

from feedline_engine.runtime import Calls, Item, Runtime
from feedline_protocol.failure import users_frames
from feedline_protocol.messages import Alive, Calling, Stuck
from feedline_server.timeouts import BEAT_SECONDS, Timeouts
from feedline_server.worker import threads
from feedline_server.worker.storage import Notices

_LOOK_SECONDS = 0.2
_IMPORTER = "<frozen importlib."


@dataclass
class _Sighting:
    calls: tuple[Any, ...] | None  # None between calls
    row: int
    since: float
    imported: float = -inf  # when it was last seen importing, which is not timed


@dataclass
class _Watch:
    timeouts: Timeouts
    last_beat: float
    last_look: float
    held_since: float = inf  # when the watchdog was last kept from looking
    runtime: Runtime | None = None  # until the plan is loaded
    sightings: dict[int, _Sighting] = field(default_factory=dict)
    warned: set[bool] = field(default_factory=set)  # once between calls, and once in a call


class Watchdog:
    def __init__(self, control: Notices) -> None:
        self._control, self._main = control, threading.get_ident()
        self._watch: _Watch | None = None
        self._looking = threading.RLock()
        # The coordinator signals a silent worker. Some native code, such as `re`, runs handlers while it
        # holds the interpreter. For the rest there is only faulthandler's dump.
        signal.signal(signal.SIGUSR1, self._interrupted)
        faulthandler.register(signal.SIGUSR1, chain=True)
        threading.Thread(target=self._run, name="feedline-watchdog", daemon=True).start()

    @contextmanager
    def watching(self, timeouts: Timeouts) -> Iterator[_Watch]:
        self._watch = _Watch(timeouts, monotonic(), monotonic())
        try:
            yield self._watch
        finally:
            self._watch = None

    def announce(self, call: Calling) -> None:
        """This has been sent when it returns. A notice that met one of the thread's would only be queued."""
        with self._looking:
            self._control.notify(call)

    def _run(self) -> None:
        while True:
            sleep(_LOOK_SECONDS)
            if watch := self._watch:
                with self._looking:
                    self._look(watch, monotonic())

    def _interrupted(self, *_: object) -> None:
        if watch := self._watch:
            with self._looking:
                self._look(watch, monotonic(), interrupted=True)

    def _look(self, watch: _Watch, now: float, interrupted: bool = False) -> None:
        if now - watch.last_look > 2 * BEAT_SECONDS:
            watch.held_since = watch.last_look + _LOOK_SECONDS
        watch.last_look = now
        importing = {thread for thread, frame in sys._current_frames().items() if _is_importing(frame)}
        loading = watch.runtime is None or self._main in importing
        if now - watch.last_beat >= BEAT_SECONDS:
            watch.last_beat = now
            self._control.notify(Alive(loading))
        busy: dict[int, Any] = {
            thread: calls
            for thread, calls in (watch.runtime.under_way.copy() if watch.runtime else {}).items()
            if calls
        }
        earlier, watch.sightings = watch.sightings, {}
        for thread, calls in (busy or {self._main: None}).items():
            row, seen = Calls(*calls).row() if calls else 0, earlier.get(thread)
            if seen is None or seen.calls is not calls or seen.row != row:
                seen = _Sighting(calls, row, now)
            if interrupted and thread == self._main:  # its call may have begun after the last look
                seen.since, watch.held_since = min(seen.since, watch.held_since), inf
            watch.sightings[thread] = seen
            if thread in importing:
                seen.imported = now
            in_call = calls is not None
            timed_out = in_call and now - max(seen.since, seen.imported) >= watch.timeouts.timeout
            if timed_out or (now - seen.since >= watch.timeouts.warning and in_call not in watch.warned):
                watch.warned.add(in_call)
                self._control.notify(Stuck(self._report(thread, seen, now - seen.since), timed_out))

    def _report(self, thread: int, seen: _Sighting, seconds: float) -> str:
        what = f"A worker has been loading a pipeline or moving its data for {seconds:.1f} s"
        if seen.calls:
            runtime, node, _, item = Calls(*seen.calls)
            element = "an element"
            with suppress(Exception):  # the call may have returned just now
                element = runtime.origin(item if isinstance(item, Item) else item(seen.row))
            what = f"{node.label} has been running on {element} for {seconds:.1f} s"
        stack = users_frames(traceback.extract_stack(sys._current_frames().get(thread)))
        called = takewhile(lambda frame: frame.filename != __file__, stack)  # not the signal's handler
        shown: list[traceback.FrameSummary] = []
        for frame in called:
            if frame.filename == threads.__file__:  # all before it is the pool's
                shown.clear()
            elif not frame.filename.startswith(_IMPORTER):
                shown.append(frame)
        return f"{what}, here:\n{''.join(traceback.format_list(shown))}".rstrip()


def _is_importing(innermost: FrameType) -> bool:
    return any(frame.f_code.co_filename.startswith(_IMPORTER) for frame, _ in traceback.walk_stack(innermost))
