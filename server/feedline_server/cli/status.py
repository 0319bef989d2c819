"""The daemon's status, for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from feedline_server.cli.terminal import count, format_size, one_line, printable, say

_WORKER_COLUMNS = {"pid": "worker", "state": "state", "job": "job"}
_JOB_COLUMNS = {
    "id": "job",
    "client_pid": "client",
    "epoch": "epoch",
    "delivered": "delivered",
    "prefetch": "prefetch",
    "pipeline": "pipeline",
}


def show_status(status: Mapping[str, Any]) -> None:
    memory = status["memory"]
    extras = "".join(f", {format_size(memory[key])} {key}" for key in ("inputs", "spilled") if memory[key])
    say(f"Feedline {status['version']} at {status['address']}, pid {status['pid']}")
    say(f"Memory: {format_size(memory['used'])} of {format_size(memory['budget'])}{extras}")
    say(f"Pipelines: {', '.join(status['pipelines']) or 'none'}")
    _table("Workers", _WORKER_COLUMNS, status["workers"])
    _table("Jobs", _JOB_COLUMNS, status["jobs"])
    for job in status["jobs"]:
        say(f"Job {job['id']}: {one_line(job['verdict'])}")
    for job in status["shared"]:
        say(f"Job {job['id']} is shared by {count(job['readers'], 'reader')}: {one_line(job['name'])}")


def _table(title: str, columns: Mapping[str, str], rows: Sequence[Mapping[str, object]]) -> None:
    say(f"{title}: {len(rows) or 'none'}")
    if not rows:
        return
    table = Table(box=None, padding=(0, 0, 0, 2))
    for heading in columns.values():
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if row[key] is None else printable(str(row[key]))) for key in columns))
    Console().print(table)
