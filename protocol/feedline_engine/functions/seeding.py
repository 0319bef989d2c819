"""Seeds the random generators for each call of a function that draws, at no cost to one that does not.

A function's first call is seeded, and shows whether it draws. If it does not, a worker calls it unseeded from then
on, and checks once for many calls that no generator has moved. If one has, the task runs again with every call seeded.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from feedline_protocol import generators
from feedline_protocol.generators import Saved, global_generators
from feedline_protocol.hashing import mix


class RunAgain(BaseException):
    """A function broke an assumption of a fast path, so the task must discard its results and start again.

    It is not an Exception, so that no handler takes it for one element's failure.
    """


@dataclass(eq=False)
class Draws:
    """The draws of a series of calls that share one seed, such as the steps of a Python generator."""

    key: int  # This is the key of the element that the series begins with.
    saved: Saved | None = None  # The generators' states are kept here while other calls use them.


class Seeder:
    """Seeds, saves and restores the generators. An inner dataset's operators use their outermost operator's id."""

    def __init__(self, held: Mapping[int, Sequence[tuple[Any, int]]], by_array: bool) -> None:
        """`held` has the generators that each operator's function holds, each with its salt."""
        self._held, self._by_array = held, by_array
        self._all_held = [generator for salted in held.values() for generator, _ in salted]
        self._draws: dict[Hashable, bool] = {}  # This says whether each function called so far has drawn.
        self._may_skip = self._in_worker = False
        self._original: Saved | None = None
        self._unseeded_from: list[Any] | None = None
        self._series: Draws | None = None

    @contextmanager
    def session(self, in_worker: bool, may_skip: bool) -> Iterator[None]:
        """Enclose a run of calls, and afterwards leave the generators as they were.

        Args:
            in_worker: Whether to note which functions draw. The trainer seeds every call.
            may_skip: Whether those that have not drawn may go unseeded. The caller must handle RunAgain.
        """
        self._in_worker, self._may_skip = in_worker, may_skip
        try:
            yield
        finally:
            self._unseeded_from = None
            self.check()
            generators.restore(self._original or [])
            self._original = None

    def skips(self, function: Hashable) -> bool:
        """Whether a function may be called unseeded now. If so, its calls are watched."""
        if not self._may_skip or self._draws.get(function, True):
            return False
        if self._unseeded_from is None:
            self.check()
            self._unseeded_from = self._draw_tokens()
        return True

    def call(self, function: Hashable, node: int, seed: int, make: Callable[[], Any]) -> Any:
        """Return `make()`, with the generators seeded."""
        self._take_over()
        self._seed(node, seed)
        if self._draws.get(function) or not self._in_worker:
            return make()
        before = self._draw_tokens()
        try:
            return make()
        finally:
            self._draws[function] = self._draw_tokens() != before

    def resume(self, node: int, seed: int, series: Draws) -> None:
        """Let the generators go on where the series' last call left them."""
        if self._series is not series:
            self._take_over()
            self._series = series
            if series.saved is None:
                self._seed(node, seed)
            else:
                generators.restore(series.saved)

    def check(self) -> None:
        """End the present use of the generators. Raise RunAgain if an unseeded call has drawn."""
        if self._series:
            self._series.saved, self._series = self._save(), None
        before, self._unseeded_from = self._unseeded_from, None
        if before is not None and self._draw_tokens() != before:
            raise RunAgain

    def _take_over(self) -> None:
        self.check()
        if self._original is None:  # Nothing in a worker reads the global generators unseeded.
            self._original = generators.save(self._all_held) if self._in_worker else self._save()

    def _seed(self, node: int, seed: int) -> None:
        for generator in global_generators():
            generators.seed(generator, seed, self._by_array)
        for generator, salt in self._held.get(node, ()):
            generators.seed(generator, mix(seed, salt))

    def _save(self) -> Saved:
        return generators.save([*global_generators(), *self._all_held])

    def _draw_tokens(self) -> list[Any]:
        return list(map(generators.draw_token, (*global_generators(), *self._all_held)))
