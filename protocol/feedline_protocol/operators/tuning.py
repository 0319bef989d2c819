"""Operators that change how a pipeline runs, and pass its elements through."""

from collections.abc import Iterator
from typing import Any

from feedline_protocol.hashing import Indices, Pass, mix
from feedline_protocol.kinds import Parallel
from feedline_protocol.plan import Node, Seeded, operator
from feedline_protocol.refs import Refs
from feedline_protocol.runtime import Item, Runtime


class PassThrough(Node):
    order_blind = True

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        return self.input.iterate(runtime, reading)

    def count(self) -> int:
        return self.input.cardinality

    def can_locate(self) -> bool:
        return True

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        return self.input.locate(positions, reading)


@operator
class Prefetch(PassThrough):
    size: int


@operator
class WithOptions(PassThrough):
    values: dict[str, Any]  # only those that were set
    drawn: int  # the seed of last resort for `seed_globals`


def options_of(plan: Node) -> dict[str, Any]:
    """Options apply to the whole pipeline, and later ones win."""
    merged: dict[str, Any] = {}
    for node in plan.walk():
        if isinstance(node, WithOptions):
            merged |= node.values
    return merged


def runtime_for(plan: Node) -> Runtime:
    """Set up to run a bound plan."""
    nodes, options = list(plan.walk()), options_of(plan)
    given = [options.get("seed"), *(node.seed for node in reversed(nodes) if isinstance(node, Seeded))]
    drawn = [node.drawn for node in nodes if isinstance(node, Seeded | WithOptions)]
    seed = next(seed for seed in (*given, *drawn, 0) if seed is not None)
    return Runtime(nodes, mix(seed, 0), options.get("seed_globals", False))


def may_overtake(plan: Node) -> bool:
    """Whether finished elements may be delivered before slower ones that come earlier."""
    default = options_of(plan).get("deterministic", True)
    choices = []
    node = plan
    while node.order_blind:
        if isinstance(node, Parallel):
            choices.append(node.deterministic)
        node = node.input
    if isinstance(node, Parallel):
        choices.append(node.deterministic)
    return False in choices or (not default and True not in choices)
