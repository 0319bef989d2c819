"""How an operator goes on from the middle of an epoch, and what it reports so that it can do so again.

`feedline_protocol.resuming` works these out. Debug mode and the planner both follow them. The inputs of an operator
on a course give only the elements that it still needs, so numbers here count those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_engine.order.index_set import IndexSet
from feedline_protocol.hashing import Indices
from feedline_protocol.messages import Address, ProgressEvents


@dataclass(frozen=True)
class ShuffleResumeState:
    order: Indices  # of its first inputs: those that come out at once, and then the buffer's slots
    lead: int
    turn: int


@dataclass(frozen=True)
class RepeatResumeState:
    first: int
    #: The plan of each pass that had begun, which may have nothing left.
    begun: dict[int, Any]
    fresh: Callable[[int], Any]


@dataclass(frozen=True)
class ExpansionResumeState:
    address: Address
    inputs: IndexSet
    parts: dict[int, IndexSet]  # the outputs that are wanted of each input that had begun
    lead: int  # outputs that have been reported before

    def report_counts(self, progress_events: ProgressEvents, first: int, counts: Indices, made: int) -> None:
        """Inputs from number `first` have given so many more outputs each, after `made` in all."""
        if made < self.lead:
            counts = np.diff(
                np.maximum(np.cumsum(counts, dtype=np.int64) + made, self.lead), prepend=self.lead
            )
        if len(fruitful := counts.nonzero()[0]):
            progress_events.append((self.address, (self.inputs.at(fruitful + first), counts[fruitful])))


@dataclass(frozen=True)
class InterleaveResumeState(ExpansionResumeState):
    lanes: list[int]  # the input of each of the `lead` outputs
    cycle: list[int | None]
    slot: int
    given: int  # of the current block

    def report_length(self, progress_events: ProgressEvents, number: int, outputs: int) -> None:
        part = self.parts.get(number)
        if part is None or part.stop is None:
            progress_events.append(
                (self.address, (self.inputs.nth(number), part.nth(outputs) if part else outputs))
            )


@dataclass(frozen=True)
class MeasureResumeState:
    address: Address
    lead: int  # inputs that have been reported before

    def report_measures(self, progress_events: ProgressEvents, first: int, measures: Sequence[Any]) -> None:
        if len(fresh := measures[max(0, self.lead - first) :]):
            progress_events.append((self.address, list(fresh)))


@dataclass(frozen=True)
class GrouperResumeState(MeasureResumeState):
    groups: list[tuple[list[int], int]]  # that were formed already
    waiting: list[int]  # the rows that the arranger held
    notes: Any  # and what else it knew


@dataclass(frozen=True)
class TurnResumeState:
    lead: Indices  # the inputs that give the first outputs
    turn: int
    step: int
    exhausted: frozenset[int]


@dataclass(frozen=True)
class RankResumeState:
    first: int  # the position of its first input
    whole_input: Any  # a plan that gives the early elements, for padding
    least: int = 0  # with fewer inputs than this, it had ended under an earlier grouping


@dataclass(frozen=True)
class ShareResumeState:
    address: Address
    origin: str  # equal for readers that begin at the same place
