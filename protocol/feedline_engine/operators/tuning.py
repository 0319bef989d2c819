"""Operators that change how a pipeline runs, and pass its elements through."""

from collections.abc import Iterator
from dataclasses import field
from enum import IntEnum
from itertools import islice
from typing import Any

from feedline_engine.kinds import Expanding, Measuring
from feedline_engine.operators.trainers import distribution_of
from feedline_engine.plan import AUTOTUNE, RESUMABLE, Node, operator
from feedline_engine.runtime import Item, Runtime
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.refs import Records, Refs


class AutotuneAlgorithm(IntEnum):
    """How the daemon tunes a job, for `Options.autotune.autotune_algorithm`. The names are tf.data's.

    The choice changes speed and the use of resources, and never the output.

    Attributes:
        DEFAULT: Keep the trainer's pace, with no more CPU and memory than that takes.
        HILL_CLIMB: Try other task sizes and depths, keep those that raise the rate, and never scale down.
        GRADIENT_DESCENT: Runs as `HILL_CLIMB`.
        MAX_PARALLELISM: Runs as `HILL_CLIMB`.
        STAGE_BASED: Runs as `DEFAULT`.
    """

    DEFAULT = 0
    HILL_CLIMB = 1
    GRADIENT_DESCENT = 2
    MAX_PARALLELISM = 3
    STAGE_BASED = 4

    @property
    def runs_as(self) -> "AutotuneAlgorithm":
        """The algorithm that runs for this name: `DEFAULT` or `HILL_CLIMB`."""
        paces = self in (AutotuneAlgorithm.DEFAULT, AutotuneAlgorithm.STAGE_BASED)
        return AutotuneAlgorithm.DEFAULT if paces else AutotuneAlgorithm.HILL_CLIMB


class PassThrough(Node):
    accepts_any_order = True
    keeps_positions = True

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        return self.input.iterate(runtime, pass_)

    def count(self) -> int:
        return self.input.cardinality

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        return self.input.locate(positions, pass_)


@operator
class Prefetch(PassThrough):
    size: int
    slack_period: int | None = None


@operator
class ToDevice(Prefetch):
    """The trainer copies batches to the device, so the daemon passes elements through."""

    device: str
    ahead: int


@operator
class WithOptions(PassThrough):
    values: dict[str, Any]  # Only the options that were set.
    drawn: int = field(metadata=RESUMABLE)  # With `seed_globals`, the seed of last resort.


@operator
class WithVariables(PassThrough):
    """The payload has the values of the Variables when the iteration began."""

    is_internal = True


@operator
class Materialize(PassThrough):
    """Ends a stage where a fusion is turned off."""

    ends_stage = True
    can_locate = False
    is_internal = True


@operator
class Discard(PassThrough):
    """Passes over `steps` elements for `Iterator.skip`. Only their progress events are wanted, so none is made.

    The payload is a source of placeholders.
    """

    steps: int

    can_locate = False
    is_internal = True
    keeps_positions = False

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        return (item.holding(None) for item in islice(self.input.iterate(runtime, pass_), self.steps))

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        return Records(self.id, positions, pass_)

    def fused(self) -> Iterator[Node]:
        return iter(())


def last_prefetch(plan: Node) -> Prefetch | None:
    """Return the `prefetch` at the plan's end. One anywhere else has no effect."""
    while isinstance(plan, PassThrough) and type(plan) not in (Prefetch, Discard):
        plan = plan.input
    return plan if isinstance(plan, Prefetch) else None


def destination_of(plan: Node) -> ToDevice | None:
    """Return the plan's `prefetch_to_device`, which only options may follow."""
    while isinstance(plan, WithOptions):
        plan = plan.input
    return plan if isinstance(plan, ToDevice) else None


def prefetch_bound(plan: Node) -> int | None:
    prefetch = last_prefetch(plan)
    return None if prefetch is None or prefetch.size == AUTOTUNE else prefetch.size


def options_of(plan: Node) -> dict[str, Any]:
    """Return the plan's options. They apply to the whole pipeline, and later ones win."""
    merged: dict[str, Any] = {}
    for node in plan.walk():
        if isinstance(node, WithOptions):
            merged |= node.values
    return merged


def runtime_for(plan: Node) -> Runtime:
    """Set up to run a bound plan."""
    runtime = Runtime(list(plan.walk()))
    root = plan.input if isinstance(plan, Discard) else plan
    if isinstance(root, WithVariables):
        runtime.variables = root.user
    if distribute := distribution_of(plan):
        runtime.agreed_below = distribute.id
        ordering = (node.id + 1 for node in distribute.walk() if isinstance(node, Expanding | Measuring))
        runtime.ordering_below = max(ordering, default=0)
    return runtime
