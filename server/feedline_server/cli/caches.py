"""`feedline cache`: listing and pruning caches on disk."""

import os
import time

from feedline.storage import usage
from feedline_protocol.errors import PipelineError
from feedline_protocol.sizes import format_size
from feedline_server.cli.terminal import one_line, say, say_json

_DAY = 24 * 60 * 60


def show(folders: list[str], as_json: bool) -> None:
    entries = _entries(folders)
    if as_json:
        return say_json(list(map(vars, entries)))
    if not entries:
        return say(
            "There are no caches there. Name the folder that cache() was given, or none."
            if folders
            else "There are no caches on disk."
        )
    say(f"{'Kind':<9}{'Size':>10}  {'Last use':<18}Folder")
    for entry in entries:
        used = "in use" if entry.in_use else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_use))
        say(f"{entry.kind:<9}{format_size(entry.bytes):>10}  {used:<18}{one_line(entry.path)}")


def prune(folders: list[str], days: float) -> None:
    before, freed = time.time() - days * _DAY, 0
    for entry in _entries(folders):
        if entry.in_use:
            say(f"Kept {one_line(entry.path)}, which is in use")
        freed += usage.prune(entry, before)
    say(f"Freed {format_size(freed)}")


def _entries(folders: list[str]) -> list[usage.Entry]:
    for folder in folders:
        if not os.path.isdir(folder):
            raise PipelineError(f"{folder} is not a folder. Name the one that cache() was given, or none.")
    return usage.entries(folders)
