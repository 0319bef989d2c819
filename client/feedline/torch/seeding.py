"""Seeding the global generators for each sample, which costs more than many a sample does."""

from collections.abc import Callable
from typing import Any

from feedline.torch.generators import GLOBALS, Generator

Seed = Callable[[int], None]


class LazySeeds:
    """Seeds only the generators that a dataset has been seen to use.

    A batch that turns out to have used another is made again. So the result is as if all were always seeded.
    """

    def __init__(self) -> None:
        self._used: list[Generator] | None = None  # known once a batch has been made

    def run(self, make: Callable[[Seed | None], Any]) -> Any:
        """Return the batch that `make` gives. It is passed what seeds the generators, if any needs it."""
        if self._used is None:
            watch = _FirstUse()
            batch = make(watch.seed)
            self._used = watch.found()
            return batch
        while True:
            unused = [generator for generator in GLOBALS if generator not in self._used]
            for generator in unused:
                generator.arm()
            try:
                batch = make(_seeder(self._used) if self._used else None)
            except Exception:
                if not self._note_use(unused):
                    raise
            else:
                if not self._note_use(unused):
                    return batch

    def _note_use(self, unused: list[Generator]) -> bool:
        moved = [generator for generator in unused if generator.has_moved()]
        self._used = [*(self._used or ()), *moved]
        return bool(moved)


def _seeder(generators: list[Generator]) -> Seed:
    def seed(value: int) -> None:
        for generator in generators:
            generator.seed(value)

    return seed


class _FirstUse:
    """Seeds all generators, and notes which have moved since the last time."""

    def __init__(self) -> None:
        self._seeded: list[Any] = []
        self._moved: set[int] = set()

    def seed(self, value: int) -> None:
        self.found()
        _seeder(list(GLOBALS))(value)
        self._seeded = [generator.state() for generator in GLOBALS]

    def found(self) -> list[Generator]:
        self._moved.update(n for n, state in enumerate(self._seeded) if GLOBALS[n].state() != state)
        return [GLOBALS[n] for n in sorted(self._moved)]
