"""`feedline top`: a daemon's status as lines, the keys and the redrawing."""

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
from rich.text import Text

import feedline as fl
from feedline.session import loader_reports
from feedline.session.addresses import serving_address
from feedline_protocol.errors import DaemonGone
from feedline_server.cli.terminal import count, format_size, one_line, say

Facts = Mapping[str, Any]

_MARKS = {"busy": ("#", "green"), "idle": (".", "dim"), "starting": ("+", "yellow")}
_MARGIN = 8
_BAR = 24
_JOB_ROW = "{:>7} {:>7} {:>5} {:>10} {:>9} {:>5}  "
_STAGE_ROW = " {:>7} {:>7} {:>7} {:>6} {:>10}"
_STAGE_NAME = 29


class Detail(IntEnum):
    ROWS = 0  # a line for each job, with its bottleneck
    VERDICTS = 1
    STAGES = 2


def heading(status: Facts, width: int) -> list[Text]:
    if "pid" not in status:
        return [
            Text.assemble(("Feedline", "bold"), f"  no daemon  {count(len(status['jobs']), 'DataLoader')}"),
            Text(),
        ]
    memory, workers, totals = status["memory"], status["workers"], status["totals"]
    states = Counter(worker["state"] for worker in workers)
    filled = min(_BAR, round(_BAR * memory["used"] / memory["budget"]))
    bar = Text.assemble("[", ("|" * filled, "cyan"), " " * (_BAR - filled), "] ")
    spilled = f", {format_size(memory['spilled'])} spilled" if memory["spilled"] else ""
    operator_states = Text.assemble(*(_MARKS[worker["state"]] for worker in workers))
    legend = "  ".join(f"{mark} {states[state]} {state}" for state, (mark, _) in _MARKS.items())
    room = max(8, width - _MARGIN)
    rows = [operator_states[start : start + room] for start in range(0, len(operator_states), room)]
    if len(operator_states) + len(legend) + 5 <= room:
        rows = [Text.assemble("[", operator_states, "]   ", legend)]
    else:
        rows.insert(0, Text(legend))
    return [
        Text.assemble(
            (f"Feedline {status['version']}", "bold"),
            f"  pid {status['pid']}  {count(len(status['jobs']), 'job')}  {count(totals['tasks'], 'task')}",
            f"  {totals['skipped_elements']:,} skipped  {count(totals['worker_deaths'], 'death')}",
        ),
        Text.assemble(
            ("Memory  ", "bold"),
            bar,
            f"{format_size(memory['used'])} of {format_size(memory['budget'])}{spilled}",
        ),
        Text.assemble(("Workers ", "bold"), rows[0]),
        *(Text.assemble(" " * _MARGIN, row) for row in rows[1:]),
        Text(),
    ]


def column_titles(detail: Detail, width: int) -> Text:
    titles = _JOB_ROW.format("JOB", "CLIENT", "EPOCH", "DELIVERED", "RATE/S", "WAITS")
    return Text((titles + ("PIPELINE" if detail else "BOTTLENECK")).ljust(width), "reverse")


def body(status: Facts, detail: Detail, width: int) -> list[Text]:
    """Shared computations, then jobs. Where there is little room, those that wait most come first."""
    jobs = status["jobs"] if detail else sorted(status["jobs"], key=lambda job: -round(job["wait_share"], 1))
    lines = []
    for job in status["shared"]:
        readers = count(job["readers"], "reader")
        lines.append(Text(f"{job['id']:>7}  shared by {readers}: {one_line(job['name'])}", "cyan"))
        lines += _stages(job) if detail == Detail.STAGES else ()
    for job in jobs:
        lines += _job(job, detail, width)
    return lines or [Text("No jobs. One appears here when a trainer starts to read.", "dim")]


def _job(job: Facts, detail: Detail, width: int) -> Iterator[Text]:
    colour = "green" if job["bottleneck"] == "consumer" else "yellow"
    rate = f"{job['rate']:,.{int(job['rate'] < 1000)}f}"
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


def _stages(job: Facts) -> Iterator[Text]:
    titles = _STAGE_ROW.format("workers", "task", "ready", "depth", "buffer")
    yield Text(f"{'':{_MARGIN}} {'stage':{_STAGE_NAME}}{titles}", "dim")
    for stage in job["stages"]:
        name = Text(one_line(stage["name"]))
        name.truncate(_STAGE_NAME, overflow="ellipsis", pad=True)
        sizes = (f"{stage[key]:,}" for key in ("task_elements", "ready", "depth"))
        row = _STAGE_ROW.format(f"{stage['running']}/{stage['workers']}", *sizes, format_size(stage["bytes"]))
        yield Text.assemble(" " * (_MARGIN + 1), name, row)
    yield Text()


_REDRAW_SECONDS = 1.0
_KEY = re.compile(rb"\x1b[\[O]\d*.|.", re.DOTALL)
_SCROLL = {b"j": 1, b"k": -1, b"\x1b[B": 1, b"\x1b[A": -1, b" ": 10, b"\x1b[6~": 10, b"\x1b[5~": -10}


@dataclass
class View:
    offset: int = 0
    expanded: bool = False  # all details, even if they do not fit

    def draw(self, status: Facts, width: int, height: int) -> Text:
        top = heading(status, width)
        room = max(1, height - len(top) - 2)
        for detail in reversed(Detail):
            lines = body(status, detail, width)
            if self.expanded or len(lines) <= room:
                break
        self.offset = max(0, min(self.offset, len(lines) - room))
        shown = lines[self.offset : self.offset + room]
        keys = "q quit" + "  d details" * (self.expanded or detail < Detail.STAGES)
        if len(shown) < len(lines):
            keys += f"  j/k scroll  lines {self.offset + 1}-{self.offset + len(shown)} of {len(lines)}"
        blank = [Text()] * (room - len(shown))
        screen = [*top, column_titles(detail, width), *shown, *blank, Text(keys, "dim")]
        for line in screen:
            line.truncate(width, overflow="ellipsis")
        return Text("\n").join(screen)

    def press(self, key: bytes) -> None:
        self.offset += _SCROLL.get(key, 0)
        self.expanded ^= key == b"d"


def watch(address: str | None) -> None:
    look = _viewer(address)
    console, view, status = Console(), View(), look()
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
            status = look()


def _viewer(address: str | None) -> Callable[[], Facts]:
    """Return a function that gives the daemon's status or, if there is no daemon, that of the DataLoaders."""
    try:
        client = fl.connect(address, start=False)
    except DaemonGone:
        if not loader_reports.read(home := serving_address(address)):
            raise
        return lambda: {"jobs": loader_reports.read(home), "shared": []}

    def look() -> Facts:
        try:
            return client.status()
        except fl.DaemonError as error:
            raise fl.DaemonError(
                f"lost the daemon at {client.address}: it was stopped, or died. `feedline serve` starts one."
            ) from error

    return look


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """The descriptors from which keys come as they are pressed: one, or none."""
    if not os.isatty(0):
        yield []
        return
    saved = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        with suppress(termios.error):  # the terminal may have hung up
            termios.tcsetattr(0, termios.TCSADRAIN, saved)
