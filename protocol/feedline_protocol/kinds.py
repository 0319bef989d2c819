"""The kinds of operator that the evaluator and the planner know. A new one of a kind needs no change there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_protocol.collate import Allocate
from feedline_protocol.failure import first_failure
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.plan import Node
from feedline_protocol.refs import Applied, Refs
from feedline_protocol.runtime import Item, Runtime


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Parallel(Node):
    """An operator whose calls the user may limit, or allow to overtake each other."""

    parallel_calls: int | None = None
    deterministic: bool | None = None

    @property
    def sequential(self) -> bool:
        """Whether one process must see every input, in order."""
        return self.calls_user and self.parallel_calls == 1

    @property
    def ends_stage(self) -> bool:
        return self.sequential


class Elementwise(Parallel):
    """One output for each input."""

    order_blind = True
    #: Whether `apply` needs each element's position.
    numbered = False

    def apply(self, value: Any, key: int, number: int) -> Any:
        raise NotImplementedError

    def plain_function(self, kinds: set[type]) -> Callable[[Any], Any] | None:
        """Return a quicker form of `apply` for values of these types, if it needs only the value."""
        return None

    def process(self, runtime: Runtime, item: Item, number: int) -> Any:
        return runtime.call(self, item, self.apply, item.value, item.key, number)

    def over(self, runtime: Runtime, items: Iterator[Item]) -> Iterator[Item]:
        for number, item in enumerate(items):
            yield item.holding(self.process(runtime, item, number))

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        return self.over(runtime, self.input.iterate(runtime, reading))

    def count(self) -> int:
        return self.input.cardinality

    def can_locate(self) -> bool:
        return not self.sequential

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        return Applied(self.id, self.input.locate(positions, reading), positions if self.numbered else None)


class Grouping(Parallel):
    """Each output is made from several inputs, and has the key of the first."""

    @property
    def stacks(self) -> bool:
        """Whether `combine` is plain stacking, which has faster equivalents."""
        return False

    @property
    def keeps_members(self) -> bool:
        """Whether `combine` may write to its members or return them."""
        return True

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        raise NotImplementedError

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
        return items[0].holding(self.process(runtime, items[0], [item.value for item in items], number))
