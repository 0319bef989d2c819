"""The kinds of operator that the evaluator and the planner know. A new one of a kind needs no change there."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from feedline_protocol.collate import Allocate
from feedline_protocol.columns import Columns, Values
from feedline_protocol.failure import Failure, first_failure
from feedline_protocol.hashing import Indices, Pass, mix
from feedline_protocol.plan import Node
from feedline_protocol.refs import Applied, Refs
from feedline_protocol.runtime import Item, Items, Runtime
from feedline_protocol.sketch import private_copy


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

    def apply_to_all(self, values: Values) -> Columns | None:
        """Return the results of `apply` for all rows at once, if there is a way."""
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


class Expanding(Parallel):
    """Each input gives any number of outputs, whatever the other inputs are."""

    #: Whether one input may give so many that a task must be able to stop among them.
    fans_out: ClassVar[bool] = True
    #: Whether the next output may be long in coming, so that the first ones should not wait for it.
    may_block: ClassVar[bool] = False

    @property
    def ends_stage(self) -> bool:
        return True

    def expand(self, runtime: Runtime, item: Item, reading: Pass) -> Iterable[Item | Items]:
        raise NotImplementedError

    def kept_rows(self, values: Values) -> Indices | None:
        """If `expand` only keeps or drops, and there is a way to tell for all rows at once, those that it keeps."""
        return None

    def each(self, runtime: Runtime, item: Item, reading: Pass) -> Iterator[Item]:
        for found in self.expand(runtime, item, reading):
            if isinstance(found, Items):
                yield from found
            else:
                yield found

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        for item in self.input.iterate(runtime, reading):
            yield from self.each(runtime, item, reading)


class Measuring(Parallel):
    """Its order depends on a small measure of each value, which workers report to the coordinator."""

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


Group: TypeAlias = tuple[list[Any], int]  # rows, and a number for `combine`


class Arranger:
    """Forms groups of rows, seeing only their measures. Debug mode and the coordinator run the same one."""

    stopped = False

    def add(self, row: Any, measure: Any) -> list[Group]:
        raise NotImplementedError

    def finish(self) -> list[Group]:
        return []

    def offer(self, row: Any, measure: Any) -> list[Group]:
        """A failure is a group of its own, at once."""
        return [([row], 0)] if measure is None else self.add(row, measure)


class InOrder(Arranger):
    """Its groups are runs of rows, so a failure can come after all that came before it."""

    def offer(self, row: Any, measure: Any) -> list[Group]:
        return [*self.finish(), ([row], 0)] if measure is None else self.add(row, measure)


class Arranging(Measuring, Grouping):
    """Groups that an Arranger forms."""

    def arranger(self, reading: Pass, skip: Callable[[str, bool], None]) -> Arranger:
        raise NotImplementedError

    def fused(self) -> Iterator[Node]:
        yield self

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        arranger = self.arranger(reading, runtime.skip)
        for item in self.input.iterate(runtime, reading):
            yield from self._make(runtime, arranger.offer(item, self.measured(runtime, item)))
            if arranger.stopped:
                return
        yield from self._make(runtime, arranger.finish())

    def _make(self, runtime: Runtime, groups: list[Group]) -> Iterator[Item]:
        for rows, number in groups:
            # An arranger may give a row again, after a function has written to it.
            yield self.group(
                runtime,
                [row.holding(private_copy(row.value)) for row in rows] if self.passes_members else rows,
                number,
            )
