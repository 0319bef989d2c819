"""Text for the terminal. Names, paths and elements come from users' files, so they are printed as plain text."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escape the control characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoded = printable(text).encode(stream.encoding, "backslashreplace")
    print(encoded.decode(stream.encoding), file=stream, flush=True)


def say_json(value: object, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent, allow_nan=False), flush=True)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what users' code prints, from Python or C, out of a command's result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
