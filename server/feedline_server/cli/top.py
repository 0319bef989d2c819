"""Showing a daemon's status: once for `feedline status`, and live for `feedline top`."""

import os
import re
import select
import sys
import termios
import textwrap
import tty
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

import feedline as fl
from feedline.session import loader_reports
from feedline.session.addresses import serving_address
from feedline_protocol.errors import DaemonGone
from feedline_protocol.sizes import format_size
from feedline_server.cli.terminal import count, one_line, printable, say

Status = Mapping[str, Any]

_SYMBOLS = {"busy": ("#", "green"), "idle": (".", "dim"), "starting": ("+", "yellow")}
_HEADINGS = {"pid": "worker", "id": "job", "client_pid": "client"}
_MARGIN = 8
_BAR = 24
_JOB_ROW = "{:>7} {:>7} {:>5} {:>10} {:>9} {:>5}  "
_STAGE_ROW = " {:>7} {:>7} {:>7} {:>6} {:>10}"
_STAGE_NAME = 29
_REDRAW_SECONDS = 1.0
_KEY = re.compile(rb"\x1b[\[O]\d*.|.", re.DOTALL)
_SCROLL = {b"j": 1, b"k": -1, b"\x1b[B": 1, b"\x1b[A": -1, b" ": 10, b"\x1b[6~": 10, b"\x1b[5~": -10}


def show_status(status: Status) -> None:
    say(f"Feedline {status['version']} at {status['address']}, pid {status['pid']}")
    say(f"Memory: {_memory_use(status['memory'], 'inputs', 'spilled')}")
    say(f"Pipelines: {', '.join(status['pipelines']) or 'none'}")
    _table("Workers", status["workers"], ["pid", "state", "job"])
    _table("Jobs", status["jobs"], ["id", "client_pid", "epoch", "delivered", "prefetch", "pipeline"])
    for job in status["jobs"]:
        say(f"Job {job['id']}: {one_line(job['verdict'])}")
    for job in status["shared"]:
        say(f"Job {job['id']} is shared by {count(job['readers'], 'reader')}: {one_line(job['name'])}")


def _memory_use(memory: Status, *extras: str) -> str:
    more = "".join(f", {format_size(memory[key])} {key}" for key in extras if memory[key])
    return f"{format_size(memory['used'])} of {format_size(memory['budget'])}{more}"


def _table(title: str, rows: list[Status], columns: list[str]) -> None:
    say(f"{title}: {len(rows) or 'none'}")
    if not rows:
        return
    table = Table(box=None, padding=(0, 0, 0, 2))
    for key in columns:
        table.add_column(_HEADINGS.get(key, key), overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if row[key] is None else printable(str(row[key]))) for key in columns))
    Console().print(table)


class Detail(IntEnum):
    ROWS = 0  # Each job has one line, with its bottleneck.
    VERDICTS = 1
    STAGES = 2


def heading(status: Status, width: int) -> list[Text]:
    if "pid" not in status:
        loaders = count(len(status["jobs"]), "DataLoader")
        return [Text.assemble(("Feedline", "bold"), f"  no daemon  {loaders}"), Text()]
    memory, workers, totals = status["memory"], status["workers"], status["totals"]
    states = Counter(worker["state"] for worker in workers)
    filled = min(_BAR, round(_BAR * memory["used"] / memory["budget"]))
    bar = Text.assemble("[", ("|" * filled, "cyan"), " " * (_BAR - filled), "] ")
    symbols = Text.assemble(*(_SYMBOLS[worker["state"]] for worker in workers))
    legend = "  ".join(f"{symbol} {states[state]} {state}" for state, (symbol, _) in _SYMBOLS.items())
    room = max(8, width - _MARGIN)
    rows = [symbols[start : start + room] for start in range(0, len(symbols), room)]
    if len(symbols) + len(legend) + 5 <= room:
        rows = [Text.assemble("[", symbols, "]   ", legend)]
    else:
        rows.insert(0, Text(legend))
    return [
        Text.assemble(
            (f"Feedline {status['version']}", "bold"),
            f"  pid {status['pid']}  {count(len(status['jobs']), 'job')}  {count(totals['tasks'], 'task')}",
            f"  {totals['skipped_elements']:,} skipped  {count(totals['worker_deaths'], 'death')}",
        ),
        Text.assemble(("Memory  ", "bold"), bar, _memory_use(memory, "spilled")),
        Text.assemble(("Workers ", "bold"), rows[0]),
        *(Text.assemble(" " * _MARGIN, row) for row in rows[1:]),
        Text(),
    ]


def column_titles(detail: Detail, width: int) -> Text:
    titles = _JOB_ROW.format("JOB", "CLIENT", "EPOCH", "DELIVERED", "RATE/S", "WAITS")
    return Text((titles + ("PIPELINE" if detail else "BOTTLENECK")).ljust(width), "reverse")


def body(status: Status, detail: Detail, width: int) -> list[Text]:
    """List shared computations, then jobs. With little room, the jobs that wait most come first."""
    jobs = status["jobs"] if detail else sorted(status["jobs"], key=lambda job: -round(job["wait_share"], 1))
    lines = []
    for job in status["shared"]:
        readers = count(job["readers"], "reader")
        lines.append(Text(f"{job['id']:>7}  shared by {readers}: {one_line(job['name'])}", "cyan"))
        if detail == Detail.STAGES:
            lines += _stages(job)
    for job in jobs:
        lines += _job(job, detail, width)
    return lines or [Text("No jobs. One appears here when a trainer starts to read.", "dim")]


def _job(job: Status, detail: Detail, width: int) -> Iterator[Text]:
    colour = "green" if job["bottleneck"] == "consumer" else "yellow"
    rate = format(job["rate"], ",.1f" if job["rate"] < 1000 else ",.0f")
    figures = f"{job['delivered']:,}", rate, f"{job['wait_share']:.0%}"
    row = _JOB_ROW.format(job["id"] or "-", job["client_pid"], job["epoch"], *figures)
    if not detail:
        yield Text.assemble(row, (one_line(job["bottleneck"]), colour))
        return
    yield Text(row + one_line(job["pipeline"]), "bold")
    for line in textwrap.wrap(one_line(job["verdict"]), max(20, width - _MARGIN - 1)):
        yield Text(f"{'':{_MARGIN}} {line}", colour)
    if detail == Detail.STAGES:
        yield from _stages(job)


def _stages(job: Status) -> Iterator[Text]:
    titles = _STAGE_ROW.format("workers", "task", "ready", "depth", "buffer")
    yield Text(f"{'':{_MARGIN}} {'stage':{_STAGE_NAME}}{titles}", "dim")
    for stage in job["stages"]:
        name = Text(one_line(stage["name"]))
        name.truncate(_STAGE_NAME, overflow="ellipsis", pad=True)
        sizes = (f"{stage[key]:,}" for key in ("task_elements", "ready", "depth"))
        row = _STAGE_ROW.format(f"{stage['running']}/{stage['workers']}", *sizes, format_size(stage["bytes"]))
        yield Text.assemble(" " * (_MARGIN + 1), name, row)
    yield Text()


@dataclass
class View:
    offset: int = 0
    expanded: bool = False  # Whether to show all details, even if they do not fit.

    def draw(self, status: Status, width: int, height: int) -> Text:
        top = heading(status, width)
        room = max(1, height - len(top) - 2)
        for detail in reversed(Detail):
            lines = body(status, detail, width)
            if self.expanded or len(lines) <= room:
                break
        self.offset = max(0, min(self.offset, len(lines) - room))
        shown = lines[self.offset : self.offset + room]
        keys = "q quit"
        if self.expanded or detail < Detail.STAGES:
            keys += "  d details"
        if len(shown) < len(lines):
            keys += f"  j/k scroll  lines {self.offset + 1}-{self.offset + len(shown)} of {len(lines)}"
        blank = [Text()] * (room - len(shown))
        screen = [*top, column_titles(detail, width), *shown, *blank, Text(keys, "dim")]
        for line in screen:
            line.truncate(width, overflow="ellipsis")
        return Text("\n").join(screen)

    def press(self, key: bytes) -> None:
        self.offset += _SCROLL.get(key, 0)
        if key == b"d":
            self.expanded = not self.expanded


def watch(address: str | None) -> None:
    get_status = _status_getter(address)
    console, view, status = Console(), View(), get_status()
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        detail, width = Detail.STAGES, console.width
        lines = *heading(status, width), column_titles(detail, width), *body(status, detail, width)
        say("\n".join(line.plain.rstrip() for line in lines).rstrip())
        return
    with (
        suppress(KeyboardInterrupt),
        _keyboard() as keyboard,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.update(view.draw(status, *console.size), refresh=True)
            if select.select(keyboard, [], [], _REDRAW_SECONDS)[0]:
                keys = _KEY.findall(os.read(keyboard[0], 256))
                if not keys or b"q" in keys:
                    return
                for key in keys:
                    view.press(key)
            status = get_status()


def _status_getter(address: str | None) -> Callable[[], Status]:
    """Return a function that gives the daemon's status or, if there is no daemon, that of the DataLoaders."""
    try:
        client = fl.connect(address, start=False)
    except DaemonGone:
        home = serving_address(address)
        if not loader_reports.read(home):
            raise
        return lambda: {"jobs": loader_reports.read(home), "shared": []}

    def get_status() -> Status:
        try:
            return client.status()
        except fl.DaemonError as error:
            raise fl.DaemonError(
                f"lost the daemon at {client.address}: it was stopped, or died. `feedline serve` starts one."
            ) from error

    return get_status


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Make keys readable as they are pressed. Give a list of the keyboard's descriptor, if there is one."""
    if not os.isatty(0):
        yield []
        return
    saved = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        with suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, saved)
