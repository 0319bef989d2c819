"""Operators that group a fixed number of consecutive elements."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import numpy as np

from feedline_protocol.collate import Allocate, stack
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.kinds import Grouping
from feedline_protocol.plan import INFINITE, operator
from feedline_protocol.refs import Grouped, Refs, runs
from feedline_protocol.runtime import Item, Runtime
from feedline_protocol.sketch import Sketch, try_each
from feedline_protocol.specs import TensorSpec
from feedline_protocol.structure import map_leaves


@operator
class Batch(Grouping):
    size: int
    drop_remainder: bool = False

    order_blind = True

    @property
    def stacks(self) -> bool:
        return True

    @property
    def keeps_members(self) -> bool:
        return False

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        return stack(members, allocate)

    def over(self, runtime: Runtime, items: Iterator[Item]) -> Iterator[Item]:
        while members := list(islice(items, self.size)):
            if len(members) == self.size or not self.drop_remainder:
                yield self.group(runtime, members)

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        return self.over(runtime, self.input.iterate(runtime, reading))

    def count(self) -> int:
        total = self.input.cardinality
        if total < 0:
            return total
        return total // self.size if self.drop_remainder else -(-total // self.size)

    def can_locate(self) -> bool:
        return not self.sequential

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        starts, sizes = positions * self.size, np.full(len(positions), self.size)
        if self.input.cardinality != INFINITE:
            sizes = np.minimum(sizes, self.input.cardinality - starts)
        members, bounds = runs(starts, sizes)
        return Grouped(self.id, self.input.locate(members, reading.spread(sizes)), bounds)

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        size = self.size if self.drop_remainder else None
        spec = map_leaves(lambda leaf: self.batched_spec(leaf, size), inputs[0].spec)
        return Sketch(
            spec, try_each(lambda group: self.combine(group, 0, np.empty), self.trials(inputs[0]))[0]
        )

    def batched_spec(self, leaf: Any, size: int | None) -> Any:
        return leaf.batched(size) if isinstance(leaf, TensorSpec) else TensorSpec((size,), object)

    def trials(self, sketch: Sketch) -> list[list[Any]]:
        """Groups of examples, of each size that could occur."""
        sizes = [self.size] * 2 if self.drop_remainder else [self.size, 1]
        examples = cycle(sketch.fresh_examples())
        return [list(islice(examples, size)) for size in sizes] if sketch.examples else []


@operator
class CustomBatch(Batch):
    """The payload is a function from a list of elements to a batch."""

    calls_user = True

    @property
    def stacks(self) -> bool:
        return False

    @property
    def keeps_members(self) -> bool:
        return True

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        return self.user(members)

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        made_up = Sketch(inputs[0].spec, inputs[0].made_up())
        groups = self.trials(inputs[0]) + self.trials(made_up)
        return Sketch(None, groups).through(self.user, self.label)
