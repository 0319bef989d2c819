"""How long a call may run. A worker's watchdog applies this, and the coordinator if the watchdog cannot run."""

from math import inf
from typing import Any, NamedTuple

BEAT_SECONDS = 0.5  # between a busy worker's signs of life


class Timeouts(NamedTuple):
    warning: float
    timeout: float

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Timeouts":
        return cls(float(options.get("hang_warning", 60)), float(options.get("element_timeout", inf)))
