"""`feedline run`: reading a pipeline as fast as it delivers, and saying what limits it."""

import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any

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
    done, interruption = 0, None
    started = first = last = drawn = perf_counter()

    # This loop has its own function, since newer Pythons would let a Ctrl-C at its last jump pass a `try` around it.
    def read(elements: Iterator[Any]) -> None:
        nonlocal done, first, last, drawn
        bar = progress.add_task(printable(name), total=min(sizes, default=None))
        for _ in itertools.islice(elements, take):
            last = perf_counter()
            if not done:
                first = last
            done += 1
            if last - drawn > _REDRAW_SECONDS:  # An update costs more than a small element.
                progress.update(bar, completed=done)
                drawn = last

    with dataset.iterator(0) as elements:  # `iter` would prefetch a next epoch that nobody reads.
        try:
            with progress:
                read(timing(elements))
        except KeyboardInterrupt as error:  # This is the usual end of an endless pipeline.
            if not done:
                raise
            interruption = error
        stats = elements.stats()
    say(f"{name}: {count(done, 'element')} in {last - started:.2f} s")
    if done > 1:
        overall, later = done / (last - started), (done - 1) / (last - first)
        say(f"Rate: {overall:,.1f} elements/s; {later:,.1f} after the first ({first - started:.2f} s)")
    _report(stats)
    if done and (advice := _cache_advice(dataset, stats)) and advice not in stats["verdict"]:
        say(one_line(f"Cache: {advice}."))
    if interruption:
        raise interruption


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
        # An operator that only chooses positions, such as a shuffle of indexed records, never handles an element.
        elements = f"{operator['elements']:,}" if seconds else "-"
        say(f"{seconds:9.2f} {seconds / busy:6.0%} {cpu:>5} {elements:>12}  {one_line(operator['name'])}")
    if len(operators) > len(slowest):
        say(f"{'':37}and {len(operators) - len(slowest)} quicker")
    if stats["bottleneck"] == "consumer":
        say("\nBottleneck: none. The pipeline delivers as fast as this command can read.")
    else:
        say(f"\nBottleneck: {one_line(stats['bottleneck'])}")
        say(one_line(_TRAINERS_WAIT.sub("With no training step to wait for, ", stats["verdict"])))
