"""A worker's watch on itself: calls that do not return, memory that leaks, and how its process ends."""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf
from resource import RUSAGE_SELF, getrusage
from time import monotonic, sleep
from types import FrameType
from typing import Any, NoReturn

import psutil

from feedline_engine.runtime import Calls, Item, Runtime
from feedline_protocol.failure import users_frames
from feedline_protocol.messages import Alive, Calling, Stuck
from feedline_server.commands import HEARTBEAT_SECONDS, CallLimits
from feedline_server.worker import threads
from feedline_server.worker.storage import Notices

_PR_SET_PDEATHSIG = 1
_MEASURE_SECONDS = 0.05
# After so many bytes of growth, garbage is collected and the size is measured again.
_COLLECT_STEP = 64 << 20
_LOOK_SECONDS = 0.2
_IMPORTER = "<frozen importlib."


def die_with_parent() -> None:
    """Have the kernel kill this process when the daemon dies, even in the middle of a task."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def show_stack_at_exit(report: Callable[[int], None] | None = None) -> None:
    """os._exit raises no signal, so faulthandler would not say who called it. `report` gets the status."""
    leave, worker = os._exit, os.getpid()

    def _exit(status: int) -> NoReturn:
        if os.getpid() == worker:  # For a forked child, this is the normal way to end.
            faulthandler.dump_traceback(2, all_threads=False)
            if report:
                report(status & 0xFF)
        leave(status)

    os._exit = _exit


class LeakMeter:
    """Measures by how much the worker has grown, beyond what its first tasks and its largest step took."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._allowed = self._last = self._collected = self._private_bytes()
        self._measured_at, self._faults = 0.0, 0
        self._largest_step = 0  # A single jump is something being loaded, however late it comes.
        self._known: set[Hashable] = set()

    def after_task(self, kind: Hashable) -> int:
        """Return the leaked bytes. The first task of a `kind` may import libraries and load models."""
        first = kind not in self._known
        if first or (monotonic() - self._measured_at > _MEASURE_SECONDS and self._has_faulted()):
            now = self._private_bytes()
            if first:
                self._known.add(kind)
                self._allowed += max(0, now - self._last)
            elif now > self._collected + _COLLECT_STEP:
                gc.collect()
                with suppress(AttributeError):  # Only glibc has this.
                    ctypes.CDLL(None).malloc_trim(0)
                self._collected = now = self._private_bytes()
            if not first:
                self._largest_step = max(self._largest_step, now - self._last)
            self._last, self._measured_at = now, monotonic()
        return max(0, self._last - self._allowed - self._largest_step)

    def _has_faulted(self) -> bool:
        """A process grows only by page faults, and counting those costs far less than reading its size."""
        before, self._faults = self._faults, getrusage(RUSAGE_SELF).ru_minflt
        return self._faults != before

    def _private_bytes(self) -> int:
        memory = self._process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))


@dataclass
class _ThreadState:
    """What one thread was last seen doing, and since when."""

    calls: tuple[Any, ...] | None  # None between calls
    row: int
    since: float
    imported: float = -inf  # when it was last seen importing, which is not timed


@dataclass
class _Watch:
    """The watchdog's record of one task."""

    limits: CallLimits
    last_beat: float
    last_look: float
    held_since: float = inf  # Native code last kept the watchdog from running at this time.
    runtime: Runtime | None = None  # This is None until the plan is loaded.
    thread_states: dict[int, _ThreadState] = field(default_factory=dict)
    warned: set[bool] = field(default_factory=set)  # A task warns once between calls, and once in a call.


class Watchdog:
    """A thread that sends heartbeats during a task, and names a call that does not return."""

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
    def watching(self, limits: CallLimits) -> Iterator[_Watch]:
        self._watch = _Watch(limits, monotonic(), monotonic())
        try:
            yield self._watch
        finally:
            self._watch = None

    def announce(self, call: Calling) -> None:
        """Send the notice before returning. Without the lock, it might only be queued behind the thread's own."""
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
        if now - watch.last_look > 2 * HEARTBEAT_SECONDS:
            watch.held_since = watch.last_look + _LOOK_SECONDS
        watch.last_look = now
        importing = {thread for thread, frame in sys._current_frames().items() if _is_importing(frame)}
        loading = watch.runtime is None or self._main in importing
        if now - watch.last_beat >= HEARTBEAT_SECONDS:
            watch.last_beat = now
            self._control.notify(Alive(loading))
        under_way = watch.runtime.under_way.copy() if watch.runtime else {}
        busy: dict[int, Any] = {thread: calls for thread, calls in under_way.items() if calls}
        earlier, watch.thread_states = watch.thread_states, {}
        for thread, calls in (busy or {self._main: None}).items():
            row, seen = Calls(*calls).row() if calls else 0, earlier.get(thread)
            if seen is None or seen.calls is not calls or seen.row != row:
                seen = _ThreadState(calls, row, now)
            if interrupted and thread == self._main:  # Its call may have begun after the last look.
                seen.since, watch.held_since = min(seen.since, watch.held_since), inf
            watch.thread_states[thread] = seen
            if thread in importing:
                seen.imported = now
            in_call = calls is not None
            timed_out = in_call and now - max(seen.since, seen.imported) >= watch.limits.timeout
            if timed_out or (now - seen.since >= watch.limits.warning and in_call not in watch.warned):
                watch.warned.add(in_call)
                self._control.notify(Stuck(self._report(thread, seen, now - seen.since), timed_out))

    def _report(self, thread: int, seen: _ThreadState, seconds: float) -> str:
        what = f"A worker has been loading a pipeline or moving its data for {seconds:.1f} s"
        if seen.calls:
            runtime, node, _, item = Calls(*seen.calls)
            element = "an element"
            with suppress(Exception):  # The call may have returned just now.
                element = runtime.origin(item if isinstance(item, Item) else item(seen.row))
            what = f"{node.label} has been running on {element} for {seconds:.1f} s"
        stack = users_frames(traceback.extract_stack(sys._current_frames().get(thread)))
        called = takewhile(lambda frame: frame.filename != __file__, stack)  # not the signal's handler
        shown: list[traceback.FrameSummary] = []
        for frame in called:
            if frame.filename == threads.__file__:  # The frames so far are the thread pool's.
                shown.clear()
            elif not frame.filename.startswith(_IMPORTER):
                shown.append(frame)
        return f"{what}, here:\n{''.join(traceback.format_list(shown))}".rstrip()


def _is_importing(innermost: FrameType) -> bool:
    return any(frame.f_code.co_filename.startswith(_IMPORTER) for frame, _ in traceback.walk_stack(innermost))
