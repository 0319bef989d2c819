"""How many elements to make at once."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

from feedline_protocol.columns import Values
from feedline_protocol.refs import Refs
from feedline_protocol.structure import rough_size

# A slice this long hides Python's overhead, while what it makes stays in the processor's cache.
_SLICE_SECONDS = 0.003
# Slow functions push the evaluator itself out of the cache, so slices that make little may last longer.
_LIGHT_SLICE_SECONDS, _LIGHT_BYTES, _LEAST_ROW_BYTES = 0.012, 1 << 20, 64
_MOST_SLICE_BYTES = 128 << 20


class _Swollen(BaseException):
    """Elements have grown since the slice was cut. This is no Exception, so that it fails no element."""


class Slicer:
    """Learns a length of slice for each purpose."""

    def __init__(self) -> None:
        self._lengths: dict[object, int] = {}
        self._made_bytes = 0
        self._divisible = False  # whether the slice that is being made can be cut again

    def slices(
        self, refs: Refs, purpose: object, least: Callable[[Refs], int], singly: bool, first_length: int = 1
    ) -> Iterator[Refs]:
        """Cut `refs` so that the caller spends a few milliseconds on each slice."""
        start, total = 0, len(refs)
        while start < total:
            length = 1 if singly else max(self._lengths.get(purpose, first_length), least(refs))
            began, made = perf_counter(), self._made_bytes
            yield refs if length >= total and not start else refs[start : start + length]
            elapsed = perf_counter() - began
            goal = _LIGHT_SLICE_SECONDS if self._made_bytes - made < _LIGHT_BYTES else _SLICE_SECONDS
            if elapsed < goal and start + length <= total:
                self._lengths[purpose] = length * 2
            elif elapsed > 4 * goal:
                self._lengths[purpose] = max(1, length // 2)
            start += length

    def attempt(self, make: Callable[[], Values], purpose: object, divisible: bool) -> Values | None:
        """Return a slice's values, or None if they would flood this process and it must be cut again."""
        self._divisible, values = divisible, None
        with suppress(_Swollen):
            values = make()
        self._divisible = False
        if values is None:
            self._lengths[purpose] = 1
        return values

    def note_made(self, rows: int, nbytes: int) -> None:
        self._made_bytes += max(nbytes, _LEAST_ROW_BYTES * rows)

    def watch_growth(self, made: list[Any], total: int, began: float) -> None:
        """Break off an `attempt` that has made so many of `total` values, if the rest would be too large."""
        overdue = self._divisible and perf_counter() - began > 4 * _SLICE_SECONDS
        if overdue and (total - len(made)) * rough_size(made[-1]) > _MOST_SLICE_BYTES:
            raise _Swollen
