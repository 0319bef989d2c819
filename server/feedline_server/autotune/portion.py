"""How many elements a reader of a split may claim ahead: about what it uses in a moment."""

_MOMENT = 0.01  # seconds


class Portion:
    TASKS = 2

    def __init__(self) -> None:
        self.length = 1
        self._last_taken = 0.0

    def record_taken(self, now: float) -> None:
        elapsed, self._last_taken = now - self._last_taken, now
        if elapsed < _MOMENT / 2:
            self.length = min(1 << 20, self.length + 1 + self.length // 4)
        elif elapsed > 2 * _MOMENT:
            self.length = max(1, self.length // 2)
