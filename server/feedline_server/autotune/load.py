"""How many workers a job keeps busy, with the recent past counting most."""

from math import exp, inf

_MEMORY_SECONDS = 3.0


class Load:
    """Time counts from the start of the first task, so that the wait for workers to start is left out."""

    def __init__(self) -> None:
        self._busy = self._last = 0.0
        self._began = inf

    def record(self, now: float, seconds: float) -> None:
        """A task of so many seconds has just ended."""
        self._busy = self._faded(now) + _weight(seconds)
        self._began, self._last = min(self._began, now - seconds), now

    def workers(self, now: float) -> float:
        return self._faded(now) / _weight(now - self._began) if now > self._began else 0.0

    def _faded(self, now: float) -> float:
        return self._busy * (1 - _weight(max(0, now - self._last)))


def _weight(last_seconds: float) -> float:
    return 1 - exp(-last_seconds / _MEMORY_SECONDS)
