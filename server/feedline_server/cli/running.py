"""`feedline run`: reading a pipeline as fast as it delivers, saying what limits it, and writing its trace."""

import itertools
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from time import monotonic, perf_counter
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import feedline as fl
from feedline_engine.reporting.statistics import cache_advice
from feedline_server.cli.terminal import count, one_line, printable, say

_REDRAW_SECONDS = 0.1
_MOST_OPERATORS = 10
_MEASURABLE_SECONDS = 0.005
# A reader that does nothing else nearly always waits, so this sentence of a verdict would say nothing.
_TRAINERS_WAIT = re.compile(r"^The trainer waits .*?\. ")
_COLLECT_SECONDS = 0.25
_SHORTEST_WAIT = 100e-6  # A quicker `next` found its element ready.
_TRAINER, _WORKERS = 1, 2  # These are the trace's two groups of tracks.


def read_through(
    name: str, dataset: fl.Dataset, take: int | None, timing: Callable[[Iterator[Any]], Iterator[Any]] = iter
) -> None:
    length = dataset.cardinality()
    sizes = [size for size in (length, take) if size is not None and size >= 0]
    if length == fl.INFINITE_CARDINALITY and take is None:
        say(f"{name} is endless. Stop it with Ctrl-C, or pass --take.", sys.stderr)
    title, console = TextColumn("{task.description}", markup=False), Console(stderr=True)
    columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
    done = 0
    started = first = last = drawn = perf_counter()
    with dataset.iterator(0) as elements:  # `iter` would prefetch a next epoch that nobody reads.
        with progress:
            bar = progress.add_task(printable(name), total=min(sizes, default=None))
            for done, _ in enumerate(itertools.islice(timing(elements), take), 1):
                last = perf_counter()
                if done == 1:
                    first = last
                if last - drawn > _REDRAW_SECONDS:  # An update costs more than a small element.
                    progress.update(bar, completed=done)
                    drawn = last
        stats = elements.stats()
    say(f"{name}: {count(done, 'element')} in {last - started:.2f} s")
    if done > 1:
        overall, later = done / (last - started), (done - 1) / (last - first)
        say(f"Rate: {overall:,.1f} elements/s; {later:,.1f} after the first ({first - started:.2f} s)")
    _report(stats)
    if done and (advice := _cache_advice(dataset, stats)) and advice not in stats["verdict"]:
        say(one_line(f"Cache: {advice}."))


def _cache_advice(dataset: fl.Dataset, stats: Mapping[str, Any]) -> str:
    if "feedline.vision" in sys.modules:
        from feedline.vision.advice import decoding_advice

        if advice := decoding_advice(dataset, stats["operators"]):
            return advice
    return cache_advice(stats["operators"])


def _report(stats: Mapping[str, Any]) -> None:
    if stats["skipped"]:
        say(f"Skipped: {count(len(stats['skipped']), 'element')}")
    operators = stats["operators"]
    if not (busy := sum(operator["seconds"] for operator in operators)):
        return
    slowest = sorted(operators, key=lambda operator: -operator["seconds"])[:_MOST_OPERATORS]
    say(f"\n{'seconds':>9} {'share':>6} {'CPU':>5} {'elements':>12}  operator")
    for operator in slowest:
        seconds = operator["seconds"]
        cpu = f"{operator['cpu_seconds'] / seconds:.0%}" if seconds >= _MEASURABLE_SECONDS else "-"
        name = one_line(operator["name"])
        say(f"{seconds:9.2f} {seconds / busy:6.0%} {cpu:>5} {operator['elements']:12,}  {name}")
    if len(operators) > len(slowest):
        say(f"{'':37}and {len(operators) - len(slowest)} quicker")
    if stats["bottleneck"] == "consumer":
        say("\nBottleneck: none. The pipeline delivers as fast as this command can read.")
    else:
        say(f"\nBottleneck: {one_line(stats['bottleneck'])}")
        say(one_line(_TRAINERS_WAIT.sub("With no training step to wait for, ", stats["verdict"])))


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
