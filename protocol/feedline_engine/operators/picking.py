"""Steps that resuming puts into a plan. They only order references, so workers never hear of them."""

from collections.abc import Iterator
from dataclasses import replace

from feedline_engine.evaluator import read_in_order
from feedline_engine.order.index_set import IndexSet
from feedline_engine.plan import Node, with_fields
from feedline_engine.runtime import Item, Runtime
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Address, ProgressEvents


@with_fields
class _Step(Node):
    wanted: IndexSet

    @property
    def ends_stage(self) -> bool:
        return self.input.ends_stage


@with_fields
class Pick(_Step):
    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        if self.input.indexed:
            return read_in_order(self.input, runtime, reading, self.wanted)
        return self.wanted.pick(self.input.iterate(runtime, reading))


@with_fields
class Counted(_Step):
    """Reports the length of an operator, of whose elements its input gives those that are wanted."""

    address: Address

    def report(self, progress_events: ProgressEvents, given: int) -> None:
        progress_events.append((self.address, self.wanted.nth(max(given, len(self.wanted.held)))))

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        given = 0
        for item in self.input.iterate(runtime, reading):
            given += 1
            yield item
        self.report(runtime.progress_events, given)


def picked(node: Node, wanted: IndexSet) -> Node:
    """Return a plan of just the wanted elements. Its last maps are not called on the others."""
    if wanted.is_everything:
        return node
    if node.keeps_positions and not node.indexed:
        return replace(node, inputs=(picked(node.input, wanted),))
    return Pick(inputs=(node,), id=node.id, wanted=wanted)
