"""A daemon's status as the lines that `feedline top` shows."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

from rich.text import Text

from feedline_server.cli.sizes import format_size
from feedline_server.cli.terminal import count, one_line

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
    marks = Text.assemble(*(_MARKS[worker["state"]] for worker in workers))
    legend = "  ".join(f"{mark} {states[state]} {state}" for state, (mark, _) in _MARKS.items())
    room = max(8, width - _MARGIN)
    rows = [marks[start : start + room] for start in range(0, len(marks), room)]
    if len(marks) + len(legend) + 5 <= room:
        rows = [Text.assemble("[", marks, "]   ", legend)]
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
