"""How many elements go into one task."""

TASK_SECONDS = 0.04  # long enough to hide a task's messages, short enough to share workers fairly
TASK_BYTES = 16 << 20
_MOST_ELEMENTS = 1 << 17
_GROWTH = 8
_WEIGHT = 0.3  # of the newest task in the averages


class TaskSizer:
    """Starts at one element, for a quick first batch, and grows tasks to some milliseconds."""

    def __init__(self) -> None:
        self.length = 1
        self.appetite = 1  # the inputs that keep a worker's threads busy
        self._elements = self._seconds = self._bytes = 0.0

    @property
    def bytes_each(self) -> float:
        return self._bytes / self._elements if self._elements else 0.0

    def record(
        self, elements: int, seconds: float, nbytes: int, goal: float, byte_limit: int, appetite: int = 1
    ) -> None:
        """`goal` is the seconds that a task should take."""
        self.appetite = appetite
        keep = 1 - _WEIGHT
        self._elements = self._elements * keep + elements
        self._seconds = self._seconds * keep + seconds
        self._bytes = self._bytes * keep + nbytes
        by_time = max(goal * self._elements / max(self._seconds, 1e-9), appetite)
        by_size = byte_limit * self._elements / max(self._bytes, 1)
        reach = max(self.length, _GROWTH * elements, appetite)
        length = max(1, int(min(by_time, by_size, reach, _MOST_ELEMENTS)))
        # A few inputs more than the threads take at once would cost a whole further wait.
        self.length = length - length % appetite if length > appetite else length
