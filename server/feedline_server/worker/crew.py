"""Threads that all run one function together. A future for each would cost more than a short wait does."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

_Order = tuple[Callable[[], None], SimpleQueue[BaseException | None]]


class Crew:
    def __init__(self) -> None:
        self._orders: SimpleQueue[_Order | None] = SimpleQueue()
        self._size = 0

    def run(self, work: Callable[[], None], threads: int) -> None:
        """Call `work` so many times at once. When all have ended, raise what the first to fail raised."""
        self._grow(threads)
        endings: SimpleQueue[BaseException | None] = SimpleQueue()
        for _ in range(threads):
            self._orders.put((work, endings))
        for error in [endings.get() for _ in range(threads)]:
            if error is not None:
                raise error

    def close(self) -> None:
        for _ in range(self._size):
            self._orders.put(None)
        self._size = 0

    def _grow(self, size: int) -> None:
        while self._size < size:
            try:
                threading.Thread(target=self._serve, name="feedline-crew", daemon=True).start()
            except RuntimeError:  # a limit on processes, which counts threads: fewer can do the same work
                if not self._size:
                    raise
                return
            self._size += 1

    def _serve(self) -> None:
        while self._obey(self._orders.get()):
            pass

    @staticmethod
    def _obey(order: _Order | None) -> bool:
        """A call of its own, so that an idle thread holds nothing that the work made."""
        if order is None:
            return False
        work, endings = order
        try:
            work()
        except BaseException as error:
            endings.put(error)
        else:
            endings.put(None)
        return True
