"""Windows: groups of elements that are datasets themselves."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from feedline_engine.kinds import Elementwise, Grouping
from feedline_engine.operators.batching import Batch, trial_groups
from feedline_engine.operators.ordering import Repeat, Slice
from feedline_engine.operators.tuning import PassThrough
from feedline_engine.plan import INFINITE, Node, operator
from feedline_engine.runtime import Item, Runtime
from feedline_engine.spec_inference import InferredSpec, try_each
from feedline_protocol.elements.collate import Allocate
from feedline_protocol.elements.copying import private_copy
from feedline_protocol.elements.specs import DatasetSpec
from feedline_protocol.elements.structure import (
    fill,
    holds_sequences,
    leaves,
    map_fields,
    map_leaves,
    with_arrays,
    zip_leaves,
)
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.indices import runs
from feedline_protocol.refs import Grouped, Refs

_READ_IN_ORDER = (Elementwise, Batch, PassThrough, Repeat)


class _Leaf:
    """Keeps a list of tokens from being taken for structure."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


@operator
class Window(Grouping):
    """The payload makes a dataset from a list of values and their spec."""

    size: int
    shift: int
    stride: int
    drop_remainder: bool

    @property
    def span(self) -> int:
        return (self.size - 1) * self.stride + 1

    @property
    def shares_results(self) -> bool:
        """Whether windows overlap, so that making each alone would call a function again for one element."""
        return self.shift < self.span and any(node.calls_user for node in self.input.fused())

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        boxed = [map_fields(_Leaf, member, holds_sequences) for member in members]
        return zip_leaves(lambda column, _: self.user([private_copy(c.value) for c in column], None), boxed)

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        items = self.input.iterate(runtime, pass_)
        held = list(islice(items, self.span))
        while len(held) == self.span or (held and not self.drop_remainder):
            yield self.group(runtime, held[:: self.stride])
            for _ in islice(items, max(0, self.shift - self.span)):
                pass
            held = held[self.shift :]
            held += islice(items, self.span - len(held))

    def windows_in(self, total: int, whole_only: bool) -> int:
        return len(range(0, total - self.span + 1 if whole_only else total, self.shift))

    def members(self, positions: Indices, total: int) -> tuple[Indices, Indices]:
        """Return the input positions in these windows, and the bounds between the windows."""
        starts, sizes = positions * self.shift, np.full(len(positions), self.size)
        if total != INFINITE:
            sizes = np.minimum(sizes, -((starts - total) // self.stride))
        steps, bounds = runs(np.zeros_like(starts), sizes)
        return np.repeat(starts, sizes) + steps * self.stride, bounds

    def count(self) -> int:
        total = self.input.cardinality
        return total if total < 0 else self.windows_in(total, self.drop_remainder)

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        members, bounds = self.members(positions, self.input.cardinality)
        return Grouped(self.id, self.input.locate(members, pass_.spread(np.diff(bounds))), bounds)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        spec = inputs[0].sequence_spec()

        def example(group: list[Any]) -> Any:
            columns = zip(*(leaves(with_arrays(value)) for value in group), strict=True)
            windows = [self.user(list(c), leaf) for c, leaf in zip(columns, leaves(spec), strict=True)]
            return fill(spec, windows)

        examples, _ = try_each(example, trial_groups(inputs[0], [min(self.size, 64), 1]))
        return InferredSpec(map_leaves(DatasetSpec, spec), examples)


def is_located(node: Node) -> bool:
    """Whether tasks read the node by position. Overlapping windows that are read in order use stored rows."""
    below = node
    while isinstance(below, _READ_IN_ORDER) or (isinstance(below, Slice) and below.is_prefix):
        below = below.input
    return node.indexed and not (isinstance(below, Window) and below.shares_results)
