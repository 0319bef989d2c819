"""Running estimates of a job's task size, its trainer's pace and its load, with the recent past counting most."""

from math import exp, inf

# This is long enough to hide a task's messages, and short enough to share workers fairly.
TASK_SECONDS = 0.04
TASK_BYTES = 16 << 20
_MOST_ELEMENTS = 1 << 17
_GROWTH = 8
_WEIGHT = 0.3  # The newest task has this weight in the averages.
_HORIZON_SECONDS = 3.0  # Old measurements fade with this time constant.


class TaskSizer:
    """Chooses a stage's task length: one element at first, for a quick first batch, and then as many as fit."""

    def __init__(self) -> None:
        self.length = 1
        self.min_inputs = 1  # the inputs that keep a worker's threads busy
        self._elements = self._seconds = self._bytes = 0.0

    @property
    def bytes_each(self) -> float:
        return self._bytes / self._elements if self._elements else 0.0

    def record(
        self, elements: int, seconds: float, nbytes: int, goal: float, byte_limit: int, min_inputs: int = 1
    ) -> None:
        """Take in a finished task. `goal` is the seconds that one should take."""
        self.min_inputs = min_inputs
        keep = 1 - _WEIGHT
        self._elements = self._elements * keep + elements
        self._seconds = self._seconds * keep + seconds
        self._bytes = self._bytes * keep + nbytes
        by_time = max(goal * self._elements / max(self._seconds, 1e-9), min_inputs)
        by_size = byte_limit * self._elements / max(self._bytes, 1)
        reach = max(self.length, _GROWTH * elements, min_inputs)
        length = max(1, int(min(by_time, by_size, reach, _MOST_ELEMENTS)))
        # A few inputs more than the threads take at once would cost a whole further wait.
        self.length = length - length % min_inputs if length > min_inputs else length


class Pace:
    """How fast a trainer takes elements, and how much it waits."""

    def __init__(self) -> None:
        self._elements = self._working = self._waiting = 0.0
        self.waited = 0.0  # in all

    def record(self, elements: int, worked: float, waited: float) -> None:
        keep = _HORIZON_SECONDS / (_HORIZON_SECONDS + worked + waited)
        self._elements = self._elements * keep + elements
        self._working = self._working * keep + worked
        self._waiting = self._waiting * keep + waited
        self.waited += waited

    @property
    def demand(self) -> float | None:
        """The elements a second that the trainer would take if it never had to wait."""
        return self._elements / self._working if self._working else None

    @property
    def rate(self) -> float:
        return self._elements / ((self._working + self._waiting) or 1)

    def wait_share(self, waiting_now: float = 0.0) -> float:
        waiting = self._waiting + waiting_now
        return waiting / ((self._working + waiting) or 1)


class Load:
    """How many workers a job keeps busy. Time counts from its first task, to leave out the workers' start."""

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
    return 1 - exp(-last_seconds / _HORIZON_SECONDS)
