"""Holding back Ctrl-C during work that must not be left half done."""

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
    """Run the handlers of signals only after the block. One that comes later than `seconds` into it runs at once."""
    is_main = threading.current_thread() is threading.main_thread()  # No other thread runs handlers.
    handlers = {each: found for each in _SIGNALS if is_main and callable(found := signal.getsignal(each))}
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
            deadline = (
                -inf
            )  # If a restored handler has cut the loop short, `defer` passes the other signals on.
        for number, frame in pending.items():
            handlers[number](number, frame)
