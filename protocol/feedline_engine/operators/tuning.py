"""Operators that change how a pipeline runs, and pass its elements through."""

from collections.abc import Iterator
from dataclasses import field
from enum import IntEnum
from typing import Any

from feedline_engine.kinds import Expanding, Measuring
from feedline_engine.operators.trainers import distribution_of
from feedline_engine.plan import AUTOTUNE, RESUMABLE, Node, operator
from feedline_engine.runtime import Item, Runtime
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.refs import Refs


class AutotuneAlgorithm(IntEnum):
    #: Keep the trainer's pace, with no more CPU and memory than that takes.
    DEFAULT = 0
    #: Seek the highest rate, and give nothing back.
    HILL_CLIMB = 1
    #: Runs as HILL_CLIMB.
    GRADIENT_DESCENT = 2
    #: Runs as HILL_CLIMB.
    MAX_PARALLELISM = 3
    #: Runs as DEFAULT.
    STAGE_BASED = 4

    @property
    def runs_as(self) -> "AutotuneAlgorithm":
        paces = self in (AutotuneAlgorithm.DEFAULT, AutotuneAlgorithm.STAGE_BASED)
        return AutotuneAlgorithm.DEFAULT if paces else AutotuneAlgorithm.HILL_CLIMB


class PassThrough(Node):
    order_blind = True

    @property
    def keeps_positions(self) -> bool:
        return True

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
    slack_period: int | None = None


@operator
class ToDevice(Prefetch):
    """The trainer makes the copies, so to the daemon this says nothing."""

    device: str
    ahead: int


@operator
class WithOptions(PassThrough):
    values: dict[str, Any]  # only those that were set
    drawn: int = field(metadata=RESUMABLE)  # With `seed_globals`, the seed of last resort.


@operator
class WithVariables(PassThrough):
    """The payload has the values of the Variables when the iteration began."""

    def chain(self) -> str:
        return self.input.chain()


@operator
class Materialize(PassThrough):
    """Ends a stage where a fusion is turned off."""

    @property
    def ends_stage(self) -> bool:
        return True

    def can_locate(self) -> bool:
        return False

    def chain(self) -> str:
        return self.input.chain()


def last_prefetch(plan: Node) -> Prefetch | None:
    """Only a `prefetch` at the end says anything: there is no buffer at any other."""
    while isinstance(plan, PassThrough) and type(plan) is not Prefetch:
        plan = plan.input
    return plan if isinstance(plan, Prefetch) else None


def destination_of(plan: Node) -> ToDevice | None:
    """Only options may follow a `prefetch_to_device`."""
    while isinstance(plan, WithOptions):
        plan = plan.input
    return plan if isinstance(plan, ToDevice) else None


def prefetch_bound(plan: Node) -> int | None:
    prefetch = last_prefetch(plan)
    return None if prefetch is None or prefetch.size == AUTOTUNE else prefetch.size


def options_of(plan: Node) -> dict[str, Any]:
    """Options apply to the whole pipeline, and later ones win."""
    merged: dict[str, Any] = {}
    for node in plan.walk():
        if isinstance(node, WithOptions):
            merged |= node.values
    return merged


def runtime_for(plan: Node) -> Runtime:
    """Set up to run a bound plan."""
    runtime = Runtime(list(plan.walk()))
    if isinstance(plan, WithVariables):
        runtime.variables = plan.user
    if distribute := distribution_of(plan):
        runtime.agreed_below = distribute.id
        ordering = (node.id + 1 for node in distribute.walk() if isinstance(node, Expanding | Measuring))
        runtime.ordering_below = max(ordering, default=0)
    return runtime
