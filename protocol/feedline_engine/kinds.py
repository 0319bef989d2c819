"""The kinds of operator that the evaluator and the planner know. A new one of a kind needs no change there."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import field
from typing import Any, ClassVar, TypeAlias

import numpy as np

from feedline_engine.order.groupers import Group, Grouper, Resumed
from feedline_engine.order.index_set import EVERYTHING, IndexSet
from feedline_engine.order.resume_states import ExpansionResumeState, GrouperResumeState, MeasureResumeState
from feedline_engine.plan import LOCAL, NO_EFFECT, Node, with_fields
from feedline_engine.runtime import Item, Items, Runtime, pick_outputs
from feedline_engine.spec_inference import private_copy
from feedline_protocol.elements.collate import Allocate
from feedline_protocol.elements.columns import Columns, Values
from feedline_protocol.failure import Failure, first_failure
from feedline_protocol.hashing import Indices, Pass, mix
from feedline_protocol.refs import Applied, Refs

#: `Evaluator.calling`, for one operator and slice.
Calling: TypeAlias = Callable[[Callable[[], int]], AbstractContextManager[None]]


@with_fields
class Parallel(Node):
    """An operator whose calls the user may limit, or allow to overtake each other."""

    parallel_calls: int | None = field(default=None, metadata=NO_EFFECT)
    deterministic: bool | None = field(default=None, metadata=NO_EFFECT)

    @property
    def sequential(self) -> bool:
        """Whether one process must see every input, in order."""
        return self.calls_user and self.parallel_calls == 1

    @property
    def ends_stage(self) -> bool:
        return self.sequential


@with_fields
class Elementwise(Parallel):
    """One output for each input."""

    #: The positions of its inputs, when it is resumed.
    numbering: IndexSet = field(default=EVERYTHING, metadata=LOCAL)

    order_blind = True
    #: Whether `apply` needs each element's position.
    numbered = False

    @property
    def keeps_positions(self) -> bool:
        return not self.numbered and not self.sequential

    def apply(self, value: Any, key: int, number: int) -> Any:
        raise NotImplementedError

    def plain_function(self, kinds: set[type]) -> Callable[[Any], Any] | None:
        """Return a quicker form of `apply` for values of these types, if it needs only the value."""
        return None

    def apply_to_all(self, values: Values) -> Columns | None:
        """Return the results of `apply` for all rows at once, if there is a way."""
        return None

    def process(self, runtime: Runtime, item: Item, number: int) -> Any:
        if not number and self.sequential and runtime.caller:
            runtime.caller.start_series(self, item.key)
        return runtime.call(self, item, self.apply, item.value, item.key, number)

    def over(self, runtime: Runtime, items: Iterator[Item]) -> Iterator[Item]:
        for number, item in enumerate(items):
            yield item.holding(self.process(runtime, item, self.numbering.nth(number)))

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        return self.over(runtime, self.input.iterate(runtime, reading))

    def count(self) -> int:
        return self.input.cardinality

    def can_locate(self) -> bool:
        return not self.sequential

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        return Applied(self.id, self.input.locate(positions, reading), positions if self.numbered else None)


class Grouping(Parallel):
    """Each output is made from several inputs, and has the key of the first, hashed with any number."""

    #: Whether `combine` may write to its members or keep them.
    keeps_members: ClassVar[bool] = True
    #: Whether it only hands its member on.
    passes_members: ClassVar[bool] = False
    #: Whether it wants its members as Items.
    wants_items: ClassVar[bool] = False

    @property
    def stacks(self) -> bool:
        """Whether `combine` is plain stacking, which has faster equivalents."""
        return False

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        raise NotImplementedError

    def combine_all(self, members: list[Any], bounds: Indices, allocate: Allocate) -> list[Any] | None:
        """Return the results of `combine` for many groups at once, if there is a way."""
        return None

    def process(
        self,
        runtime: Runtime,
        first: Item,
        members: list[Any],
        number: int = 0,
        allocate: Allocate = np.empty,
    ) -> Any:
        return first_failure(members) or runtime.call(self, first, self.combine, members, number, allocate)

    def group(self, runtime: Runtime, items: list[Item], number: int = 0) -> Item:
        first = items[0].holding(None)
        if number:
            first.key = mix(first.key, number)
        members = items if self.wants_items else [item.value for item in items]
        first.value = self.process(runtime, first, members, number)
        return first


@with_fields
class Expanding(Parallel):
    """Each input gives any number of outputs, whatever the other inputs are."""

    resume_state: ExpansionResumeState | None = field(default=None, metadata=LOCAL)

    #: Whether one input may give so many that a task must be able to stop among them.
    fans_out: ClassVar[bool] = True
    #: Whether the next output may be long in coming, so that the first ones should not wait for it.
    may_block: ClassVar[bool] = False

    @property
    def ends_stage(self) -> bool:
        return True

    def expand(self, runtime: Runtime, item: Item, reading: Pass) -> Iterable[Item | Items]:
        raise NotImplementedError

    def kept_rows(self, values: Values, calling: Calling) -> Indices | None:
        """If `expand` only keeps or drops, and there is a way to tell for all rows at once, those that it keeps."""
        return None

    def expand_part(
        self, runtime: Runtime, item: Item, reading: Pass, part: IndexSet
    ) -> Iterable[Item | Items]:
        return pick_outputs(self.expand(runtime, item, reading), part)

    def each(self, runtime: Runtime, item: Item, reading: Pass, number: int) -> Iterator[Item]:
        """The outputs that are wanted of the input with this number."""
        part = self.resume_state and self.resume_state.parts.get(number)
        for found in (
            self.expand_part(runtime, item, reading, part) if part else self.expand(runtime, item, reading)
        ):
            if isinstance(found, Items):
                yield from found
            else:
                yield found

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        made = 0
        for number, item in enumerate(self.input.iterate(runtime, reading)):
            outputs = self.each(runtime, item, reading, number)
            for run in ([found] for found in outputs) if self.fans_out else [list(outputs)]:
                if self.resume_state:
                    self.resume_state.report_counts(
                        runtime.progress_events, number, np.array([len(run)]), made
                    )
                made += len(run)
                yield from run


@with_fields
class Measuring(Parallel):
    """Its order depends on a small measure of each value, which workers report to the coordinator."""

    resume_state: MeasureResumeState | None = field(default=None, metadata=LOCAL)

    def measure(self, value: Any) -> Any:
        """Return a plain msgpack value other than None."""
        raise NotImplementedError

    def measured(self, runtime: Runtime, item: Item) -> Any:
        """Return the item's measure, or None if it is, or hereby becomes, a failure."""
        measure = runtime.call(self, item, self.measure, item.value)
        if type(measure) is not Failure:
            return measure
        item.value = measure
        return None

    def with_measures(self, runtime: Runtime, items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        for number, item in enumerate(items):
            measure = self.measured(runtime, item)
            if self.resume_state:
                self.resume_state.report_measures(runtime.progress_events, number, [measure])
            yield item, measure


class GroupingByValue(Measuring, Grouping):
    """Groups that an Arranger forms."""

    #: False if its arranger remembers too much for a checkpoint, so that resuming replays its input.
    saves_grouper: ClassVar[bool] = True

    def resumed_grouper(self, reading: Pass, skip: Callable[[str, bool], None]) -> Grouper:
        grouper = self.grouper(reading, skip)
        if not isinstance(self.resume_state, GrouperResumeState) or self.resume_state.notes is None:
            return grouper
        return Resumed(grouper, self.resume_state)

    def grouper(self, reading: Pass, skip: Callable[[str, bool], None]) -> Grouper:
        raise NotImplementedError

    def fused(self) -> Iterator[Node]:
        yield self

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        grouper = self.resumed_grouper(reading, runtime.skip)
        for item, measure in self.with_measures(runtime, self.input.iterate(runtime, reading)):
            yield from self._make(runtime, grouper.offer(item, measure))
            if grouper.stopped:
                return
        yield from self._make(runtime, grouper.finish())

    def _make(self, runtime: Runtime, groups: list[Group]) -> Iterator[Item]:
        for rows, number in groups:
            # An arranger may give a row again, after a function has written to it.
            yield self.group(
                runtime,
                [row.holding(private_copy(row.value)) for row in rows] if self.passes_members else rows,
                number,
            )
