"""`feedline run --trace`: a timeline of the run, for Perfetto."""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any, Self

import feedline as fl
from feedline_server.cli.terminal import count, say

_COLLECT_SECONDS = 0.25
_SHORTEST_WAIT = 100e-6  # A quicker `next` found its element ready.
_TRAINER, _WORKERS = 1, 2  # These are the trace's two groups of tracks.


class TraceFile:
    """A Chrome trace of this process's waits and its daemon's tasks.

    It is written as the run goes, so it takes little memory, and it is valid even if the run fails.
    """

    def __init__(self, path: str) -> None:
        self._path, self._client = path, fl.connect()
        self._lock, self._ending = threading.Lock(), threading.Event()
        self._collector = threading.Thread(target=self._keep_collecting, daemon=True)
        self._workers: set[int] = set()
        self._tasks = self._dropped = 0
        self._write_error: OSError | None = None
        self._origin = monotonic()  # The daemon uses the same clock.

    def __enter__(self) -> Self:
        self._client.trace()
        try:
            self._file = open(self._path, "w")
        except OSError as error:
            raise self._unwritable(error) from None
        self._file.write('{"traceEvents": [\n' + json.dumps(_name("process", _TRAINER, 0, "trainer")))
        self._write(_name("thread", _TRAINER, os.getpid(), "waits"))
        self._write(_name("process", _WORKERS, 0, "workers"))
        self._collector.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._ending.set()
        self._collector.join(_COLLECT_SECONDS * 8 if failure else None)
        with self._lock:
            try:
                with self._file:
                    self._file.write(f'\n], "otherData": {{"dropped_tasks": {self._dropped}}}}}\n')
            except OSError as error:
                self._write_error = error
        if failure:
            return
        if self._write_error:
            raise self._unwritable(self._write_error)
        missing = f", without {self._dropped:,} that came too fast" if self._dropped else ""
        say(f"Saved a trace of {count(self._tasks, 'task')} to {self._path}{missing}. Perfetto opens it.")

    def timing(self, elements: Iterator[Any]) -> Iterator[Any]:
        began = monotonic()
        for number, element in enumerate(elements):
            if (ended := monotonic()) - began > _SHORTEST_WAIT:
                self._span(_TRAINER, os.getpid(), "wait", began, ended, {"element": number})
            yield element
            began = monotonic()

    def _keep_collecting(self) -> None:
        last = False
        with suppress(fl.DaemonError):  # The main thread gets the same error, and reports it.
            while not last:
                last = self._ending.wait(_COLLECT_SECONDS)
                collected = self._client.trace()
                self._dropped += collected["dropped"]
                for task in collected["tasks"]:
                    self._add(task)

    def _add(self, task: Mapping[str, Any]) -> None:
        worker, began, ended = task["worker"], task["began"], task["ended"]
        if worker not in self._workers:
            self._workers.add(worker)
            self._write(_name("thread", _WORKERS, worker, "worker"))
        self._tasks += 1
        details = {key: task[key] for key in ("job", "elements", "outcome")}
        self._span(_WORKERS, worker, f"task: {task['stage']}", began, ended, details)
        # Fused operators take turns within a task. Each one's total is drawn as one slice.
        for name, seconds, cpu_seconds, nbytes, elements in task["operators"]:
            details = {"elements": elements, "seconds": seconds, "cpu_seconds": cpu_seconds, "bytes": nbytes}
            until = min(ended, began + max(0, seconds))
            self._span(_WORKERS, worker, name, began, until, details)
            began = until

    def _span(self, group: int, track: int, name: str, began: float, ended: float, details: object) -> None:
        # Times are whole microseconds, so that no rounding makes a slice stick out of its task.
        start, end = (int((moment - self._origin) * 1e6) for moment in (began, ended))
        place = {"pid": group, "tid": track, "ts": start, "dur": end - start}
        self._write({"ph": "X", "name": name, **place, "args": details})

    def _write(self, event: object) -> None:
        with self._lock:
            try:
                if not self._write_error and not self._file.closed:
                    self._file.write(",\n" + json.dumps(event))
            except OSError as error:
                self._write_error = error

    def _unwritable(self, error: OSError) -> fl.FeedlineError:
        return fl.FeedlineError(
            f"cannot write the trace to {self._path}: {error.strerror}. Give --trace another path."
        )


def _name(kind: str, group: int, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{kind}_name", "pid": group, "tid": track, "args": {"name": name}}
