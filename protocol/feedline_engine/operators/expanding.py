"""Operators that turn each input into any number of elements."""

from collections.abc import Iterable, Iterator
from dataclasses import field
from enum import Flag, auto
from itertools import count, islice
from operator import length_hint
from typing import Any

import numpy as np

from feedline_engine.functions.seeding import Draws
from feedline_engine.kinds import Calling, Expanding, Outputs
from feedline_engine.operators.mapping import run_batched
from feedline_engine.operators.picking import picked
from feedline_engine.operators.tuning import runtime_for
from feedline_engine.order.index_set import EVERYTHING, IndexSet
from feedline_engine.order.resume_states import InterleaveResumeState
from feedline_engine.plan import LOCAL, NO_EFFECT, HasPlan, Node, Seeded, inferred_spec_of, operator
from feedline_engine.runtime import Item, Runtime
from feedline_engine.spec_inference import REAL_EXAMPLES, InferredSpec, try_each
from feedline_protocol.elements.columns import Columns, Values, as_columns
from feedline_protocol.elements.copying import private_copy
from feedline_protocol.elements.specs import conform
from feedline_protocol.elements.structure import call
from feedline_protocol.errors import PipelineError
from feedline_protocol.failure import DROPPED, ELEMENT_ERRORS, Failure, is_dropped
from feedline_protocol.hashing import Indices, Pass, mix

_END = object()  # This marks the end of a generator.


class FilterHistory(Flag):
    """How a filter differs from the one with which its epoch began."""

    ADDED = auto()  # The epoch began without it.
    ADDED_NOW = auto()  # The state that is being resumed was taken without it.
    CHANGED_BEFORE = auto()  # It was added or changed before that state was taken.
    CHANGED_NOW = auto()


@operator
class Filter(Expanding):
    vectorized: bool = field(default=False, metadata=NO_EFFECT)
    #: Whether it has changed within this epoch, so that it may reject an element that a later buffer still holds.
    has_changed: bool = field(default=False, metadata=NO_EFFECT)
    history: FilterHistory = field(default=FilterHistory(0), metadata=LOCAL)

    calls_user = True
    accepts_any_order = True
    fans_out = False

    def expand_part(self, runtime: Runtime, item: Item, pass_: Pass, part: IndexSet) -> Outputs:
        return self.expand(runtime, item, pass_) or (item.holding(DROPPED),)

    def expand(self, runtime: Runtime, item: Item, pass_: Pass) -> Iterable[Item]:
        keep = runtime.call(self, item, self._keeps, item.value)
        if type(keep) is Failure:
            return (item.holding(keep),)
        return (item,) if keep else ()

    def kept_rows(self, values: Values, calling: Calling) -> Indices | None:
        columns = as_columns(values) if self.vectorized and isinstance(values, Columns) else None
        mask = columns and run_batched(self.user, columns)
        flags = mask.arrays if mask else None
        if isinstance(flags, np.ndarray) and flags.dtype == bool and flags.ndim == 1:
            return np.flatnonzero(flags)
        rows = list(values)
        if Failure in (kinds := set(map(type, rows))):
            return None
        keeps = self._keeps if tuple in kinds else self.user
        remaining = iter(rows)
        try:
            with calling(lambda: len(rows) - length_hint(remaining) - 1):
                return np.array([row for row, value in enumerate(remaining) if keeps(value)], np.int64)
        except ELEMENT_ERRORS:
            return None

    def _keeps(self, value: Any) -> bool:
        return bool(call(self.user, value))


@operator
class Sweep(Filter):
    """Drops the placeholders that a changed filter has left, once they are out of the buffers."""

    calls_user = False
    is_internal = True

    def expand(self, runtime: Runtime, item: Item, pass_: Pass) -> Iterable[Item]:
        return () if is_dropped(item.value) else (item,)

    def kept_rows(self, values: Values, calling: Calling) -> Indices | None:
        if isinstance(values, Columns):
            return np.arange(len(values))
        return np.flatnonzero([not is_dropped(value) for value in values])


@operator
class FlatMap(Expanding, Seeded):
    """The payload makes a dataset of each input. It runs in place, with the input's key as its epoch."""

    calls_user = True
    accepts_any_order = True

    def expand(self, runtime: Runtime, item: Item, pass_: Pass) -> Outputs:
        return self.expand_part(runtime, item, pass_, EVERYTHING)

    def expand_part(self, runtime: Runtime, item: Item, pass_: Pass, part: IndexSet) -> Outputs:
        plan = runtime.call(self, item, self._inner_plan, item.value)
        if type(plan) is Failure:
            yield from part.pick([item.holding(plan)])
            return
        inner = runtime_for(plan)
        inner.nest_in(runtime, self, item)
        for found in picked(plan, part).iterate(inner, Pass(item.key, item.key)):
            origin = item.source, item.record
            if runtime.lineage:
                origin = runtime.lineage.join([origin], inner.origin(found))
            yield Item(found.value, found.key, *origin)

    def _inner_plan(self, value: Any) -> Node:
        dataset = call(self.user, value)
        if not isinstance(dataset, HasPlan):
            raise TypeError(
                f"the function must return a Dataset, not {type(dataset).__name__}. "
                "Wrap a list in Dataset.from_sequence, or an array in Dataset.from_tensor_slices."
            )
        return dataset._prepared_plan(fallback_seed=self.salt)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        inner, errors = try_each(lambda value: inferred_spec_of(self._inner_plan(value)), inputs[0].samples())
        if errors and not inner:
            raise PipelineError(f"cannot infer the spec after {self.label}: {errors[0]!r}") from errors[0]
        merged = InferredSpec.merged(inner, 2)
        return InferredSpec(merged.spec, merged.examples[:REAL_EXAMPLES])


@operator
class Interleave(FlatMap):
    """Keeps a cycle of inner datasets open, and takes `block_length` elements from each slot in turn."""

    cycle_length: int
    block_length: int

    sequential = False

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        inputs = enumerate(self.input.iterate(runtime, pass_))
        datasets = (self._inner_items(runtime, item, pass_, number) for number, item in inputs)
        cycle: list[Iterator[Item] | None] = [None] * self.cycle_length
        slot = given = 0
        if isinstance(state := self.resume_state, InterleaveResumeState):
            begun = list(islice(datasets, len(state.parts)))
            for number in state.lead_inputs:
                yield from islice(begun[number], 1)
            cycle = [None if number is None else begun[number] for number in state.cycle]
            slot, given = state.slot, state.given
        more_inputs = True
        while more_inputs or any(cycle):
            if cycle[slot] is None and more_inputs:
                cycle[slot] = next(datasets, None)
                more_inputs = cycle[slot] is not None
            for found in islice(cycle[slot] or (), self.block_length - given):
                given += 1
                yield found
            if given < self.block_length:
                cycle[slot] = None
            slot, given = (slot + 1) % self.cycle_length, 0

    def _inner_items(self, runtime: Runtime, item: Item, pass_: Pass, number: int) -> Iterator[Item]:
        made = 0
        for found in self.outputs_of(runtime, item, pass_, number):
            made += 1
            yield found
        if isinstance(self.resume_state, InterleaveResumeState):
            self.resume_state.report_length(runtime.progress_events, number, made)


@operator
class Generate(Expanding):
    """The payload is a generator function, its arguments and its signature. The input has one element."""

    calls_user = True
    may_block = True
    hides_inputs = True

    def expand(self, runtime: Runtime, item: Item, pass_: Pass) -> Iterator[Item]:
        values, draws = self._values(), Draws(item.key)
        for index in count():
            found = Item(None, mix(item.key, index), self.id, index)
            found.value = runtime.call(self, found, next, values, _END, series=draws)
            if found.value is _END:
                return
            ended = type(found.value) is Failure
            if self.user[2] is not None:
                found.value = runtime.call(self, found, conform, found.value, self.user[2], series=draws)
            yield found
            if ended:
                return

    def _values(self) -> Iterator[Any]:
        fn, arguments, _ = self.user
        # A generator may refill one array again and again.
        yield from map(private_copy, fn(*arguments))

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        if (signature := self.user[2]) is not None:
            return InferredSpec(signature)
        values = self._values()
        return InferredSpec.of(try_each(lambda _: next(values), range(REAL_EXAMPLES))[0])
