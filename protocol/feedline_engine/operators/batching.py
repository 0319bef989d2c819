"""Operators that group a fixed number of consecutive elements."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import field
from itertools import cycle, islice
from typing import Any

import numpy as np

from feedline_engine.kinds import Grouping
from feedline_engine.plan import INFINITE, NO_EFFECT, operator
from feedline_engine.runtime import Item, Runtime
from feedline_engine.spec_inference import InferredSpec, try_each
from feedline_protocol.elements import column_batches
from feedline_protocol.elements.collate import Allocate, as_array, stack
from feedline_protocol.elements.columns import Columns
from feedline_protocol.elements.nulls import (
    NullColumns,
    with_empty_lists,
    with_object_specs,
    with_steady_dtypes,
)
from feedline_protocol.elements.padding import (
    LabelPadding,
    for_each_leaf,
    label_dtype,
    make_ragged,
    pad,
    pad_vectors,
    padded_dims,
)
from feedline_protocol.elements.specs import TensorSpec, common_spec, same_layout, spec_of
from feedline_protocol.elements.structure import as_numbers, map_fields, map_leaves
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.indices import runs
from feedline_protocol.refs import Grouped, Refs

_LARGEST_TRIAL = 1 << 12  # Spec inference tries no larger batch, since batch(10**9) is a way to say "all".


@operator
class Batch(Grouping):
    size: int
    drop_remainder: bool = False
    #: The columns with nulls, where the rows come from a table as they were read.
    null_columns: NullColumns = field(default=(), metadata=NO_EFFECT)

    accepts_any_order = True
    keeps_members = False

    @property
    def stacks(self) -> bool:
        return type(self).combine is Batch.combine and not self.null_columns

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        return with_steady_dtypes(stack(members, allocate), self.null_columns)

    def combine_columns(self, members: Columns, bounds: Indices, allocate: Allocate) -> Columns | None:
        # The rows' way gives the error, or handles what columns cannot.
        with suppress(ArithmeticError, TypeError, ValueError):
            return self.from_columns(members, bounds, allocate)
        return None

    def from_columns(self, members: Columns, bounds: Indices, allocate: Allocate) -> Columns | None:
        plain = type(self).combine is Batch.combine
        return column_batches.stacked(members, bounds, self.null_columns) if plain else None

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        items = self.input.iterate(runtime, pass_)
        while members := list(islice(items, self.size)):
            if len(members) == self.size or not self.drop_remainder:
                yield self.group(runtime, members)

    def count(self) -> int:
        total = self.input.cardinality
        if total < 0:
            return total
        return total // self.size if self.drop_remainder else -(-total // self.size)

    @property
    def can_locate(self) -> bool:
        return not self.sequential

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        starts, sizes = positions * self.size, np.full(len(positions), self.size)
        if self.input.cardinality != INFINITE:
            sizes = np.minimum(sizes, self.input.cardinality - starts)
        members, bounds = runs(starts, sizes)
        return Grouped(self.id, self.input.locate(members, pass_.spread(sizes)), bounds)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        size = self.size if self.is_always_full(inputs[0]) else None
        examples = trial_batches(self, inputs[0], self.trial_sizes(size is not None))
        return InferredSpec(with_object_specs(self.spec(inputs[0], size), self.null_columns), examples)

    def trial_sizes(self, always_full: bool) -> list[int]:
        if always_full:
            return [self.size] * 2 if self.size <= _LARGEST_TRIAL else []
        total = self.input.cardinality
        return [min(self.size, _LARGEST_TRIAL, total if total > 1 else self.size), 1]

    def is_always_full(self, input: InferredSpec) -> bool:
        return self.drop_remainder

    def spec(self, input: InferredSpec, size: int | None) -> Any:
        return batched_spec(row_spec(input), size)


@operator
class Rebatch(Batch):
    def is_always_full(self, input: InferredSpec) -> bool:
        return self.drop_remainder or (input.multiple is not None and input.multiple % self.size == 0)


@operator
class PaddedBatch(Batch):
    """The payload is the padded shapes and the padding values."""

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        batch = pad(with_empty_lists(members, self.null_columns), allocate, *self.user)
        return with_steady_dtypes(batch, self.null_columns)

    def from_columns(self, members: Columns, bounds: Indices, allocate: Allocate) -> Columns | None:
        if type(members.arrays) is not dict:
            return None
        return column_batches.padded(members, bounds, self.null_columns, allocate, *self.user)

    def combine_all(self, members: list[Any], bounds: Indices, allocate: Allocate) -> list[Any] | None:
        return pad_vectors(members, bounds, allocate, *self.user)

    def spec(self, input: InferredSpec, size: int | None) -> Any:
        return padded_spec(input, size, *self.user)


@operator
class RaggedBatch(Batch):
    splits_dtype: str

    keeps_members = True

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        batch = make_ragged(with_empty_lists(members, self.null_columns), self.splits_dtype)
        return with_steady_dtypes(batch, self.null_columns)

    def from_columns(self, members: Columns, bounds: Indices, allocate: Allocate) -> Columns | None:
        if type(members.arrays) is not dict:
            return None
        return column_batches.ragged(members, bounds, self.null_columns, self.splits_dtype)

    def spec(self, input: InferredSpec, size: int | None) -> Any:
        return batched_spec(input.sequence_spec(), size)


@operator
class Lists(Batch):
    """Makes lists of Items, failures included, for the MapLists that always follows."""

    keeps_members = True
    wants_items = True
    is_internal = True
    stacks = False

    def process(self, runtime: Runtime, first: Item, members: list[Any], number: int, alloc: Allocate) -> Any:
        return members

    def from_columns(self, members: Columns, bounds: Indices, allocate: Allocate) -> None:
        return None

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        return inputs[0]


@operator
class CustomBatch(Batch):
    """The payload is a function from a list of elements to a batch."""

    calls_user = True
    keeps_members = True

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        return self.user(members)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        sizes = self.trial_sizes(self.drop_remainder) or self.trial_sizes(False)
        groups = trial_groups(inputs[0], sizes) + trial_groups(InferredSpec(None, inputs[0].made_up()), sizes)
        return InferredSpec(None, groups).through(self.user, self.label)


def trial_batches(node: Grouping, input: InferredSpec, sizes: Iterable[int]) -> list[Any]:
    return try_each(lambda group: node.combine(group, 0, np.empty), trial_groups(input, sizes))[0]


def trial_groups(input: InferredSpec, sizes: Iterable[int]) -> list[list[Any]]:
    """Return groups of the given sizes, filled with examples or else with invented values."""
    values = input.fresh_examples() or input.made_up()
    endless = cycle(values)
    return [list(islice(endless, size)) for size in sizes] if values else []


def row_spec(input: InferredSpec) -> Any:
    """Return the spec of elements as `stack` sees them, with one leaf for each list that is a field's value."""
    lists = []

    def as_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, list):
            return leaf
        lists.append(leaf)
        return as_array(leaf) if (numbers := as_numbers(leaf)) is None else numbers

    rows = [map_fields(as_leaf, sample) for sample in input.examples]
    if lists:
        with suppress(ValueError):
            # Invented values show which dimensions vary. Those that turned a list into an array are left out.
            layout = spec_of(input.examples[0])
            rows += [map_fields(as_leaf, row) for row in input.made_up() if same_layout(spec_of(row), layout)]
            return common_spec(list(map(spec_of, rows)))
    return input.spec


def batched_spec(spec: Any, size: int | None) -> Any:
    return map_leaves(
        lambda s: s.batched(size) if isinstance(s, TensorSpec) else TensorSpec((size,), object), spec
    )


def padded_spec(
    input: InferredSpec, size: int | None, shapes: Any, values: Any, keep_known: bool = True
) -> Any:
    def padded(spec: Any, shape: Any, value: Any) -> Any:
        if not isinstance(spec, TensorSpec) or spec.shape is None:
            return spec
        if value is LabelPadding and spec.shape and (signed := label_dtype(spec.dtype)) is not None:
            spec = TensorSpec(spec.shape, signed)
        if shape is None and keep_known:
            return spec
        return TensorSpec(padded_dims(shape, len(spec.shape)), spec.dtype)

    try:
        return batched_spec(for_each_leaf(padded, input.sequence_spec(), shapes, values, pads=True), size)
    except ValueError as error:
        raise PipelineError(f"padded_shapes or padding_values does not fit the elements: {error}.") from None
