"""`feedline run`: read a pipeline as fast as it delivers, and say what limits it."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import feedline as fl
from feedline_server.cli.terminal import count, printable, say

_REDRAW_SECONDS = 0.1


def read_through(name: str, dataset: fl.Dataset, take: int | None) -> None:
    total = min(
        (size for size in (dataset.cardinality(), take) if size is not None and size >= 0), default=None
    )
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    progress = Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    done = 0
    started = first = last = drawn = time.perf_counter()
    with iter(dataset) as elements:
        with progress:
            bar = progress.add_task(printable(name), total=total)
            for done, _ in enumerate(itertools.islice(elements, take), 1):
                last = time.perf_counter()
                if done == 1:
                    first = last
                if last - drawn > _REDRAW_SECONDS:  # an update costs more than a small element
                    progress.update(bar, completed=done)
                    drawn = last
        stats = elements.stats()
    say(f"{name}: {count(done, 'element')} in {last - started:.2f} s")
    if done > 1:
        overall, later = done / (last - started), (done - 1) / (last - first)
        say(f"Rate: {overall:,.1f} elements/s; {later:,.1f} after the first ({first - started:.2f} s)")
    _report(stats)


def _report(stats: Mapping[str, Any]) -> None:
    say(f"Bottleneck: {stats['bottleneck']}")
    operators = stats["operators"]
    busy = sum(operator["seconds"] for operator in operators)
    for operator in operators if busy else ():
        say(f"  {operator['seconds']:8.2f} s  {operator['seconds'] / busy:4.0%}  {operator['name']}")
    if stats["skipped"]:
        say(f"Skipped: {count(len(stats['skipped']), 'element')}")
