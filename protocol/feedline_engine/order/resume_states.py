"""A resume state tells an operator how to start in the middle of an epoch, and where to report its progress.

`feedline_engine.resume` computes them, and both debug mode and the planner follow them. A resumed operator's input
gives only the elements that are still needed, so the numbers here count those. An `address` names the operator in
the tree of operator states. `lead` describes the first elements after a resume, which had passed the operator
before the checkpoint and are still needed, for example by a later buffer.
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
    order: Indices  # Its first inputs: the `lead` that come out at once, and then the buffer's slots.
    lead: int
    turn: int


@dataclass(frozen=True)
class BlockResumeState:
    address: Address
    first: int  # The number of the block with which its input starts.

    def report_block(self, events: ProgressEvents, length: int) -> None:
        events.append((self.address, [length]))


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
    parts: dict[int, IndexSet]  # The outputs that are still wanted from each input that had begun.
    lead: int  # This many outputs were reported before the checkpoint.

    def report_counts(self, events: ProgressEvents, first: int, counts: Indices, made: int) -> None:
        """Report how many more outputs each input from number `first` gave, after `made` outputs in all."""
        if made < self.lead:
            totals = np.cumsum(counts, dtype=np.int64) + made
            counts = np.diff(np.maximum(totals, self.lead), prepend=self.lead)
        if len(nonzero := counts.nonzero()[0]):
            events.append((self.address, (self.inputs.at(nonzero + first), counts[nonzero])))


@dataclass(frozen=True)
class InterleaveResumeState(ExpansionResumeState):
    lead_inputs: list[int]  # The input that gives each of the `lead` outputs.
    cycle: list[int | None]
    slot: int
    given: int  # The outputs that the current slot has given in this turn.

    def report_length(self, events: ProgressEvents, number: int, outputs: int) -> None:
        part = self.parts.get(number)
        if part is None or part.stop is None:
            events.append((self.address, (self.inputs.nth(number), part.nth(outputs) if part else outputs)))


@dataclass(frozen=True)
class MeasureResumeState:
    address: Address
    lead: int  # This many inputs were reported before the checkpoint.

    def report_measures(self, events: ProgressEvents, first: int, measures: Sequence[Any]) -> None:
        if len(fresh := measures[max(0, self.lead - first) :]):
            events.append((self.address, list(fresh)))


@dataclass(frozen=True)
class GrouperResumeState(MeasureResumeState):
    groups: list[tuple[list[int], int]]  # The groups that were complete but still needed.
    waiting: list[int]  # The rows that the grouper held.
    notes: Any  # The rest of the grouper's state.

    def report_measures(self, events: ProgressEvents, first: int, measures: Sequence[Any]) -> None:
        """Also report the waiting rows that now have no measure, since a changed filter has dropped them."""
        if first < self.lead:
            gone = {first + row for row, measure in enumerate(measures) if measure is None}
            if places := [place for place, row in enumerate(self.waiting) if row in gone]:
                events.append((self.address, {"dropped": places}))
        super().report_measures(events, first, measures)


@dataclass(frozen=True)
class TurnResumeState:
    lead: Indices  # The inputs that give the first outputs.
    turn: int
    step: int
    exhausted: frozenset[int]
    clocks: tuple[int, ...] = ()  # In a mixture by length, when each input's next turn comes.


@dataclass(frozen=True)
class RankResumeState:
    first: int  # The position of its first input.
    whole_input: Any  # A plan that gives the epoch's first elements, for padding.
    least: int = 0  # With fewer inputs left than this, the epoch had ended for the former number of ranks.


@dataclass(frozen=True)
class ShareResumeState:
    address: Address
    origin: str  # A digest that is equal for readers that begin at the same position.
