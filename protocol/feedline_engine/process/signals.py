"""Defers Ctrl-C and similar signals during work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic
from typing import Any

# A trainer's handlers for these often raise an exception, as Python's own for SIGINT does.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def signals_deferred(seconds: float = inf) -> Iterator[None]:
    """Run signal handlers only after the block. A signal that comes over `seconds` into it is handled at once."""
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # No other thread runs handlers.
        handlers = {each: found for each in _SIGNALS if callable(found := signal.getsignal(each))}
    pending: dict[Any, Any] = {}
    deadline = monotonic() + seconds

    def defer(number: Any, frame: Any) -> None:
        if monotonic() > deadline:
            handlers[number](number, frame)
        else:
            pending[number] = frame

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        finally:
            # If a restored handler has cut the loop short, `defer` must pass the other signals on.
            deadline = -inf
        for number, frame in pending.items():
            handlers[number](number, frame)
