"""Nodes that resuming adds to a plan. They only choose and count references, so workers never see them."""

from collections.abc import Iterator
from dataclasses import field, replace

from feedline_engine.evaluator import read_in_order
from feedline_engine.order.index_set import IndexSet
from feedline_engine.plan import LOCAL, Node, with_fields
from feedline_engine.runtime import Item, Runtime
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Address, ProgressEvents


@with_fields
class _ResumeNode(Node):
    wanted: IndexSet

    @property
    def ends_stage(self) -> bool:
        return self.input.ends_stage


@with_fields
class Pick(_ResumeNode):
    """Keeps the `wanted` positions of its input."""

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        if self.input.indexed:
            return read_in_order(self.input, runtime, pass_, self.wanted)
        return self.wanted.pick(self.input.iterate(runtime, pass_))


@with_fields
class Counted(_ResumeNode):
    """Reports an operator's length when it ends. The input gives only that operator's `wanted` elements."""

    address: Address

    def report(self, progress_events: ProgressEvents, given: int) -> None:
        progress_events.append((self.address, self.wanted.nth(max(given, len(self.wanted.held)))))

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        given = 0
        for item in self.input.iterate(runtime, pass_):
            given += 1
            yield item
        self.report(runtime.progress_events, given)


@with_fields
class NewFilter(Node):
    """Stands in for a filter that a state's pipeline lacked. It counts as having kept every element so far."""

    filter: Node = field(metadata=LOCAL)

    calls_user = True

    def count(self) -> int:
        return self.input.cardinality

    @property
    def can_locate(self) -> bool:
        return True


def picked(node: Node, wanted: IndexSet) -> Node:
    """Return a plan of just the wanted elements. Its last maps are not called on the others."""
    if wanted.is_everything:
        return node
    if node.keeps_positions and not node.indexed:
        return replace(node, inputs=(picked(node.input, wanted),))
    return Pick(inputs=(node,), id=node.id, wanted=wanted)
