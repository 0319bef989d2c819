"""The base classes of operators. The evaluator, the planner and checkpoints handle any subclass of these.

The base class for operators that only reorder is `Reordering`, in operators/ordering.py.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import field
from typing import Any, ClassVar, TypeAlias

import numpy as np

from feedline_engine.order.groupers import Group, Grouper, Resumed, Skip
from feedline_engine.order.index_set import EVERYTHING, IndexSet
from feedline_engine.order.resume_states import ExpansionResumeState, GrouperResumeState, MeasureResumeState
from feedline_engine.plan import AUTOTUNE, LOCAL, NO_EFFECT, Node, with_fields
from feedline_engine.runtime import Item, Items, Runtime, pick_outputs
from feedline_protocol.elements.collate import Allocate
from feedline_protocol.elements.columns import Columns, Values
from feedline_protocol.elements.copying import private_copy
from feedline_protocol.failure import Failure, first_failure, is_dropped
from feedline_protocol.hashing import Indices, Pass, mix
from feedline_protocol.refs import Applied, Refs

#: The type of `Evaluator.calling`, once it is bound to an operator and a slice.
Calling: TypeAlias = Callable[[Callable[[], int]], AbstractContextManager[None]]
Outputs: TypeAlias = Iterable[Item | Items]


@with_fields
class Parallel(Node):
    """An operator that takes `num_parallel_calls` and `deterministic`."""

    parallel_calls: int | None = field(default=None, metadata=NO_EFFECT)
    deterministic: bool | None = field(default=None, metadata=NO_EFFECT)

    @property
    def sequential(self) -> bool:
        return self.calls_user and self.parallel_calls == 1

    def note(self) -> str:
        if not self.calls_user or self.parallel_calls is None:
            return ""
        calls = self.parallel_calls
        return "threads where it waits" if calls == AUTOTUNE else f"at most {calls} at once"


@with_fields
class Elementwise(Parallel):
    """An operator that makes one output from each input. A subclass defines `apply`."""

    #: After a resume, the original positions of the inputs that it gets.
    numbering: IndexSet = field(default=EVERYTHING, metadata=LOCAL)

    accepts_any_order = True
    #: Whether `apply` needs each element's position.
    numbered = False

    @property
    def keeps_positions(self) -> bool:
        return not self.numbered and not self.sequential

    def apply(self, value: Any, key: int, number: int) -> Any:
        """Return the output. `key` seeds random draws, and `number` is the position if `numbered` is set."""
        raise NotImplementedError

    def plain_function(self, kinds: set[type]) -> Callable[[Any], Any] | None:
        """Return a quicker form of `apply` for values of these types, if it needs only the value."""
        return None

    def apply_to_all(self, values: Values) -> Columns | None:
        """Return the results of `apply` for all rows at once, if there is a way."""
        return None

    def apply_to_many(self, values: list[Any], keys: Callable[[], list[int]]) -> list[Any] | None:
        """Return the results of `apply` for values that are no failures, if making them together is quicker."""
        return None

    def process(self, runtime: Runtime, item: Item, number: int) -> Any:
        if not number and self.sequential and runtime.caller:
            runtime.caller.start_series(self, item.key)
        return runtime.call(self, item, self.apply, item.value, item.key, number)

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        for number, item in enumerate(self.input.iterate(runtime, pass_)):
            yield item.holding(self.process(runtime, item, self.numbering.nth(number)))

    def count(self) -> int:
        return self.input.cardinality

    @property
    def can_locate(self) -> bool:
        return not self.sequential

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        return Applied(self.id, self.input.locate(positions, pass_), positions if self.numbered else None)


class Grouping(Parallel):
    """An operator that combines several inputs into each output. The output has its first member's key."""

    #: Whether `combine` may write to its members or keep them.
    keeps_members: ClassVar[bool] = True
    #: Whether each group is one member, which `combine` passes on.
    passes_members: ClassVar[bool] = False
    #: Whether `combine` takes Items rather than values.
    wants_items: ClassVar[bool] = False

    @property
    def stacks(self) -> bool:
        """Whether `combine` is plain stacking, which has faster equivalents."""
        return False

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        raise NotImplementedError

    def combine_columns(self, members: Columns, bounds: Indices, allocate: Allocate) -> Columns | None:
        """Return the results of `combine` for many groups without making their rows, if there is a way."""
        return None

    def combine_all(self, members: list[Any], bounds: Indices, allocate: Allocate) -> list[Any] | None:
        """Return the results of `combine` for many groups at once, if there is a way."""
        return None

    def process(self, runtime: Runtime, first: Item, members: list[Any], number: int, alloc: Allocate) -> Any:
        if (failure := first_failure(members)) and is_dropped(failure):
            members, number = self.without_dropped(members, number)
            failure = first_failure(members) if members else failure
        return failure or runtime.call(self, first, self.combine, members, number, alloc)

    def without_dropped(self, members: list[Any], number: int) -> tuple[list[Any], int]:
        """Return the members and number of a group from before a checkpoint, less what a filter now rejects."""
        return [member for member in members if not is_dropped(member)], number

    def group(self, runtime: Runtime, items: list[Item], number: int = 0) -> Item:
        first = items[0].holding(None)
        if number:
            first.key = mix(first.key, number)
        members = items if self.wants_items else [item.value for item in items]
        first.value = self.process(runtime, first, members, number, np.empty)
        if runtime.lineage:
            first.source, first.record = runtime.lineage.join((item.source, item.record) for item in items)
        return first


@with_fields
class Expanding(Parallel):
    """An operator that makes any number of outputs from each input alone. A subclass defines `expand`."""

    resume_state: ExpansionResumeState | None = field(default=None, metadata=LOCAL)

    ends_stage = True
    #: Whether one input may give so many outputs that a task must be able to stop among them.
    fans_out: ClassVar[bool] = True
    #: Whether the next output may be slow to come, so that earlier ones are sent without waiting for it.
    may_block: ClassVar[bool] = False

    def expand(self, runtime: Runtime, item: Item, pass_: Pass) -> Outputs:
        raise NotImplementedError

    def kept_rows(self, values: Values, calling: Calling) -> Indices | None:
        """Return the rows that are kept, if `expand` only keeps or drops and all can be tested at once."""
        return None

    def expand_part(self, runtime: Runtime, item: Item, pass_: Pass, part: IndexSet) -> Outputs:
        return pick_outputs(self.expand(runtime, item, pass_), part)

    def resumed_outputs(self, runtime: Runtime, item: Item, pass_: Pass, part: IndexSet) -> Outputs:
        """Return the outputs that a resume still wants. Those that wait in later buffers must keep their places."""
        if is_dropped(item.value):
            return [item] * len(part.held)
        return self.expand_part(runtime, item, pass_, part)

    def outputs_of(self, runtime: Runtime, item: Item, pass_: Pass, number: int) -> Iterator[Item]:
        """Yield the outputs of the input with this number. After a resume, only some may be wanted."""
        part = self.resume_state and self.resume_state.parts.get(number)
        made = self.resumed_outputs(runtime, item, pass_, part) if part else self.expand(runtime, item, pass_)
        for found in made:
            yield from found if isinstance(found, Items) else (found,)

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        made = 0
        for number, item in enumerate(self.input.iterate(runtime, pass_)):
            outputs = self.outputs_of(runtime, item, pass_, number)
            for run in ([found] for found in outputs) if self.fans_out else [list(outputs)]:
                if state := self.resume_state:
                    state.report_counts(runtime.progress_events, number, np.array([len(run)]), made)
                made += len(run)
                yield from run


@with_fields
class Measuring(Parallel):
    """An operator whose order depends on a small measure of each value, which workers send to the coordinator."""

    resume_state: MeasureResumeState | None = field(default=None, metadata=LOCAL)

    #: Whether its measure is a number of tokens, which the statistics count for each source.
    counts_tokens: ClassVar[bool] = False

    def measure(self, value: Any) -> Any:
        """Return a plain msgpack value other than None."""
        raise NotImplementedError

    def measured(self, runtime: Runtime, item: Item) -> Any:
        """Return the item's measure, or None for a failure. If measuring fails, the item becomes a failure."""
        measure = runtime.call(self, item, self.measure, item.value)
        if type(measure) is not Failure:
            if self.counts_tokens:
                runtime.meter.tokens[item.source] += measure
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
    """An operator whose Grouper forms groups by their measures. It defines `measure`, `grouper` and `combine`."""

    def resumed_grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        grouper = self.grouper(pass_, skip)
        if not isinstance(self.resume_state, GrouperResumeState) or self.resume_state.notes is None:
            return grouper
        return Resumed(grouper, self.resume_state)

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        raise NotImplementedError

    def losses(self, measures: list[Any]) -> dict[str, int]:
        """Count what it cuts or drops of the elements with these measures."""
        return {}

    def fused(self) -> Iterator[Node]:
        yield self

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        grouper = self.resumed_grouper(pass_, runtime.skip)
        for item, measure in self.with_measures(runtime, self.input.iterate(runtime, pass_)):
            yield from self._make(runtime, grouper.offer(item, measure))
            if grouper.stopped:
                return
        yield from self._make(runtime, grouper.finish())

    def _make(self, runtime: Runtime, groups: list[Group]) -> Iterator[Item]:
        for rows, number in groups:
            if self.passes_members:  # A grouper may give a row again, after a function has written to it.
                rows = [row.holding(private_copy(row.value)) for row in rows]
            yield self.group(runtime, rows, number)


class SelectingByValue(GroupingByValue):
    """An operator whose Grouper keeps, drops or reorders single elements. It defines `measure` and `grouper`."""

    passes_members = True

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        return members[0]
