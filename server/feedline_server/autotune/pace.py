"""How fast a trainer goes and how much it waits, with the recent past counting most."""

_MEMORY_SECONDS = 3.0


class Pace:
    def __init__(self) -> None:
        self._elements = self._working = self._waiting = 0.0
        self.waited = 0.0  # in all

    def record(self, elements: int, worked: float, waited: float) -> None:
        keep = _MEMORY_SECONDS / (_MEMORY_SECONDS + worked + waited)
        self._elements = self._elements * keep + elements
        self._working = self._working * keep + worked
        self._waiting = self._waiting * keep + waited
        self.waited += waited

    @property
    def appetite(self) -> float | None:
        """The elements a second that it would take if it never had to wait."""
        return self._elements / self._working if self._working else None

    @property
    def rate(self) -> float:
        return self._elements / ((self._working + self._waiting) or 1)

    def wait_share(self, waiting_now: float = 0.0) -> float:
        waiting = self._waiting + waiting_now
        return waiting / ((self._working + waiting) or 1)
