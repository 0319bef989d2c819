"""Waiting for a lost daemon to come back."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from feedline_protocol.errors import DaemonError, DaemonGone

Result = TypeVar("Result")

_PAUSE_SECONDS = 0.1


def patiently(seconds: float, attempt: Callable[[], Result], given_up: Callable[[], bool] = bool) -> Result:
    """Try `attempt` again for as long as it finds no daemon, up to `seconds`."""
    deadline, warned = time.monotonic() + seconds, False
    while True:
        try:
            return attempt()
        except DaemonGone as error:
            if not seconds or given_up():
                raise
            if time.monotonic() > deadline:
                raise DaemonError(f"no daemon came back within reconnect={seconds:g} s: {error}") from None
            if not warned:
                logging.getLogger("feedline").warning(
                    "The daemon is gone. Waiting up to %g s for it.", seconds
                )
            warned = True
            time.sleep(_PAUSE_SECONDS)
