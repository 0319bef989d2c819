"""Cutting a task into slices, which the evaluator takes through all operators one after another."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

from feedline_protocol.elements.columns import Values
from feedline_protocol.elements.structure import rough_size
from feedline_protocol.refs import Refs

# A slice this long hides Python's overhead, while what it makes stays in the processor's cache.
_SLICE_SECONDS = 0.003
# Slow functions push the evaluator itself out of the cache, so slices that make little may last longer.
_LIGHT_SLICE_SECONDS, _LIGHT_BYTES, _LEAST_ROW_BYTES = 0.016, 8 << 20, 64
_MOST_SLICE_OBJECTS = (
    4096  # A longer list of Python objects would leave the processor's cache between two operators.
)
_MOST_SLICE_BYTES = 128 << 20


class _SliceTooLarge(BaseException):
    """Raised when elements have grown too large for their slice. It is not an Exception, so no element fails."""


class Slicer:
    """Cuts references into slices, and learns a good length for each `purpose`, such as a stage."""

    def __init__(self) -> None:
        self._lengths: dict[object, int] = {}
        self._made_bytes = 0  # This is a total, over all slices.
        self._longest_list = 0  # This is of the slice that is being made.
        self._divisible = False  # Whether the slice that is being made can be cut again.

    def slices(
        self, refs: Refs, purpose: object, least: Callable[[Refs], int], singly: bool, first_length: int = 1
    ) -> Iterator[Refs]:
        """Cut `refs` so that the caller spends a few milliseconds on each slice."""
        start, total = 0, len(refs)
        while start < total:
            length = 1 if singly else max(self._lengths.get(purpose, first_length), least(refs))
            began, bytes_before, self._longest_list = perf_counter(), self._made_bytes, 0
            yield refs if length >= total and not start else refs[start : start + length]
            elapsed = perf_counter() - began
            is_light = self._made_bytes - bytes_before < _LIGHT_BYTES
            goal = _LIGHT_SLICE_SECONDS if is_light else _SLICE_SECONDS
            twice_would_fit = 2 * self._longest_list <= _MOST_SLICE_OBJECTS
            if elapsed < goal and start + length <= total and twice_would_fit:
                self._lengths[purpose] = length * 2
            elif elapsed > 4 * goal:
                self._lengths[purpose] = max(1, length // 2)
            start += length

    def attempt(self, make: Callable[[], Values], purpose: object, divisible: bool) -> Values | None:
        """Return a slice's values, or None if they would use too much memory and it must be cut again."""
        self._divisible, values = divisible, None
        with suppress(_SliceTooLarge):
            values = make()
        self._divisible = False
        if values is None:
            self._lengths[purpose] = 1
        return values

    def note_made(self, values: Values, nbytes: int) -> None:
        self._made_bytes += max(nbytes, _LEAST_ROW_BYTES * len(values))
        if isinstance(values, list):
            self._longest_list = max(self._longest_list, len(values))

    def watch_growth(self, made: list[Any], total: int, began: float) -> None:
        """Abort an `attempt` if the values in `made` show that the rest of `total` would be too large."""
        overdue = self._divisible and perf_counter() - began > 4 * _SLICE_SECONDS
        if overdue and (total - len(made)) * rough_size(made[-1]) > _MOST_SLICE_BYTES:
            raise _SliceTooLarge
