"""Mixtures whose weights are shares of length, such as of tokens.

Each input has a clock, which each of its elements moves on by its length over the input's weight. The input whose
clock is earliest goes next, so the shares are right to within one element at every moment.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from operator import index
from typing import Any

import numpy as np

from feedline_engine.kinds import Measuring
from feedline_engine.operators.joining import FIRST_TURN, Mix
from feedline_engine.plan import Node, operator
from feedline_engine.runtime import Item, Runtime
from feedline_protocol.elements.structure import call
from feedline_protocol.hashing import Indices, Pass

_TICKS = 1 << 12  # A unit of length moves the heaviest input's clock on by this much.
_MOST_TICKS = 1 << 32  # It moves no clock on by more than this.
_LONGEST = 1 << 26


@operator
class WithLength(Measuring):
    """One input of a mixture by length. The payload is the length function. In debug mode, it yields pairs."""

    calls_user = True

    def measure(self, value: Any) -> int:
        length = index(call(self.user, value))
        if not 0 <= length <= _LONGEST:
            raise ValueError(f"length_fn must return a whole number from 0 to {_LONGEST:,}, not {length}")
        return length

    def fused(self) -> Iterator[Node]:
        return iter(())

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        for item, length in self.with_measures(runtime, self.input.iterate(runtime, pass_)):
            yield item.holding((item.value, length))

    def count(self) -> int:
        return self.input.cardinality

    @property
    def ends_stage(self) -> bool:
        return True


def lengths_in(measures: Sequence[int | None]) -> Indices:
    """A failed or empty element takes one unit, so that a run of them cannot hold the other inputs back."""
    return np.array([length or 1 for length in measures], np.int64)


@operator
class MixByLength(Mix):
    @cached_property
    def _ticks(self) -> list[int]:
        most = max(self.weights)
        return [round(min(_TICKS * most / weight, _MOST_TICKS)) if weight else 0 for weight in self.weights]

    def first_clocks(self) -> list[int]:
        clocks = (self.resume_state or FIRST_TURN).clocks
        return [*clocks, *[0] * (len(self.inputs) - len(clocks))]

    def merge(
        self, clocks: list[int], lengths: list[Indices], ended: Sequence[bool]
    ) -> tuple[Indices, Indices, int | None]:
        """Order the known elements as far as no unknown one can come first.

        Returns:
            Each turn's input and time, and the input whose next element must be known to go on, if any must.
        """
        ticks = self._ticks
        live = [n for n, tick in enumerate(ticks) if tick]
        times = np.concatenate([clocks[n] + (lengths[n].cumsum() - lengths[n]) * ticks[n] for n in live])
        which = np.repeat(live, [len(lengths[n]) for n in live])
        ends = [
            (clocks[n] + int(lengths[n].sum()) * ticks[n], n)
            for n in live
            if self.stop_on_empty or not ended[n]
        ]
        order = np.argsort(times, kind="stable")
        if not ends:
            return which[order], times[order], None
        horizon, last = min(ends)
        order = order[: np.count_nonzero((times < horizon) | ((times == horizon) & (which < last)))]
        return which[order], times[order], None if ended[last] else last

    def clocks_after(self, clocks: list[int], taken: list[Indices], now: int) -> list[int]:
        """Move the clocks on by the lengths that were `taken`, and count them from the last turn's time."""
        moved = zip(clocks, taken, self._ticks, strict=True)
        return [max(0, clock + int(lengths.sum()) * tick - now) for clock, lengths, tick in moved]

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        branches = [node.iterate(runtime, pass_.within(n)) for n, node in enumerate(self.inputs)]
        for branch in (self.resume_state or FIRST_TURN).lead.tolist():
            yield from (item.holding(item.value[0]) for item in islice(branches[branch], 1))
        clocks = {n: clock for n, clock in enumerate(self.first_clocks()) if self._ticks[n]}
        while clocks:
            branch = min(clocks, key=clocks.__getitem__)
            if item := next(branches[branch], None):
                clocks[branch] += (item.value[1] or 1) * self._ticks[branch]
                runtime.meter.turns[self.id, branch] += 1
                yield item.holding(item.value[0])
            elif self.stop_on_empty:
                return
            else:
                del clocks[branch]
