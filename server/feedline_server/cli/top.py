"""`feedline top`: the terminal, its keys and the redrawing."""

import os
import re
import select
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.text import Text

import feedline as fl
from feedline import loader_reports
from feedline.addresses import serving_address
from feedline_protocol.errors import DaemonGone
from feedline_server.cli.dashboard import Detail, Facts, body, column_titles, heading
from feedline_server.cli.terminal import say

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
