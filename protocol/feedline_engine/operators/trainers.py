"""Operators that feed several trainers."""

from collections.abc import Iterator
from dataclasses import field
from itertools import chain, islice
from typing import Any

import numpy as np

from feedline_engine.evaluator import read_in_order
from feedline_engine.kinds import Elementwise, Measuring
from feedline_engine.operators.joining import Streams
from feedline_engine.operators.picking import picked
from feedline_engine.order.index_set import IndexSet
from feedline_engine.order.resume_states import RankResumeState, ShareResumeState
from feedline_engine.plan import LOCAL, NO_EFFECT, RESUMABLE, UNKNOWN, Node, operator
from feedline_engine.runtime import Item, Runtime
from feedline_engine.spec_inference import InferredSpec
from feedline_protocol.elements.copying import private_copy
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.refs import Applied, Refs

REMAINDERS = ("drop", "pad", "mask")
MODES = ("broadcast", "split")
AMONG_RANKS = "ranks"  # The mode of the Share that `distribute` puts before itself.


@operator
class Distribute(Elementwise):
    """Deals the input out in rounds, an element to each of `parts`, and keeps those of its own `part`."""

    rank: int | None = field(metadata=RESUMABLE)
    world_size: int | None = field(metadata=RESUMABLE)
    remainder: str
    replicas: int
    #: These are set as each iteration starts. Replicas have the same part.
    part: int = field(default=0, metadata=NO_EFFECT)
    parts: int = field(default=1, metadata=NO_EFFECT)
    #: Whether this epoch began with other ranks or batches, so that its rounds need not start at 0.
    regrouped: bool = field(default=False, metadata=NO_EFFECT)
    resume_state: RankResumeState | None = field(default=None, metadata=LOCAL)

    numbered = True
    accepts_any_order = False

    def apply(self, value: Any, key: int, number: int) -> Any:
        return value, np.bool_(number)

    def flagged(self, refs: Refs, valid: Any) -> Refs:
        """With a mask, pair each element with its flag, which reaches `apply` as the element's number."""
        if self.remainder != "mask":
            return refs
        return Applied(self.id, refs, np.full(len(refs), valid, np.int64))

    @property
    def divides_streams(self) -> bool:
        """Whether this rank's elements all come from streams that no other rank reads."""
        below = self.input
        while below.keeps_positions:
            below = below.input
        return isinstance(below, Streams) and len(below.inputs) % self.parts == 0

    def padding(self, total: int, left: int) -> int | None:
        """Return this rank's position in a last round that has only `left` of the input's `total` elements."""
        if not left or self.remainder == "drop":
            return None
        return total - left + self.part if self.part < left else (self.part - left) % total

    def too_few(self, total: int) -> PipelineError:
        """Return the error for an input whose `total` elements are all remainder."""
        return PipelineError(
            f"{self.label} has {total:,} elements for {self.parts:,} ranks, so dropping the remainder leaves the "
            'epoch empty. Use remainder="pad" or "mask", or fewer ranks.'
        )

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        if self.indexed:
            yield from read_in_order(self, runtime, pass_)
            return
        masked = self.remainder == "mask"
        for item, valid in self._own(runtime, pass_):
            yield item.holding(self.process(runtime, item, valid)) if masked else item

    def _own(self, runtime: Runtime, pass_: Pass) -> Iterator[tuple[Item, bool]]:
        state = self.resume_state or RankResumeState(0, self.input)
        items, seen = self.input.iterate(runtime, pass_), state.first
        if len(ahead := list(islice(items, state.least))) < state.least:
            return
        items = chain(ahead, items)
        early: list[Item] = []
        while len(dealt := list(islice(items, self.parts))) == self.parts:
            if not seen and self.remainder != "drop":
                early = [item.holding(private_copy(item.value)) for item in dealt]
            seen += self.parts
            yield dealt[self.part], True
        if dealt and not seen and self.remainder == "drop":
            raise self.too_few(len(dealt))
        if (position := self.padding(seen + len(dealt), len(dealt))) is None:
            return
        if self.part < len(dealt):
            yield dealt[self.part], True
        elif not state.first:
            yield (early or dealt)[position], False
        else:
            again = picked(state.whole_input, IndexSet.only(np.array([position])))
            yield next(again.iterate(runtime, pass_)), False

    def count(self) -> int:
        total = self.input.cardinality
        if self.regrouped:
            return UNKNOWN
        if total < 0:
            return total
        return total // self.parts if self.remainder == "drop" else -(-total // self.parts)

    def note(self) -> str:
        if self.divides_streams:
            work = "this rank computes only its own streams"
        elif has_stages(self.input):
            work = "earlier stages are done once on each machine; the rest only for this rank's elements"
        else:
            work = "this rank computes only its own elements"
        return f"part {self.part} of {self.parts}: {work}"

    @property
    def can_locate(self) -> bool:
        return not self.regrouped

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        own, total = positions * self.parts + self.part, self.input.cardinality
        if total < 0:
            return self.flagged(self.input.locate(own, pass_), True)
        return self.flagged(self.input.locate(own % total, pass_), own < total)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        if self.remainder != "mask":
            return InferredSpec(inputs[0].spec, inputs[0].examples)
        examples = [self.apply(value, 0, 1) for value in inputs[0].examples]
        return InferredSpec((inputs[0].spec, TensorSpec((), np.bool_)), examples)


@operator
class Share(Node):
    """On a daemon, one job computes the input for all its readers. The payload keeps the share alive."""

    group: str = field(metadata=RESUMABLE)
    mode: str
    consumers: int | None = field(default=None, metadata=RESUMABLE)
    timeout: float = field(default=0.0, metadata=RESUMABLE)
    #: These are set as each iteration starts. Readers with equal keys read the same elements.
    key: str = field(default="", metadata=NO_EFFECT)
    reader_id: int = field(default=0, metadata=NO_EFFECT)
    #: The first reader's `Options.seed`, in a tuple, once that is known.
    first_seed: tuple[int | None, ...] = field(default=(), metadata=NO_EFFECT)
    resume_state: ShareResumeState | None = field(default=None, metadata=LOCAL)

    payload_is_derived = True

    @property
    def is_internal(self) -> bool:
        return self.mode == AMONG_RANKS

    @property
    def ends_stage(self) -> bool:
        return not self.is_internal

    def seed_for_inputs(self, seed: int | None) -> int | None:
        return self.first_seed[0] if self.first_seed else seed

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        return self.input.iterate(runtime, pass_)

    def count(self) -> int:
        return UNKNOWN if self.mode == "split" else self.input.cardinality

    def note(self) -> str:
        return f"the stages above run once for all readers; {self.mode}"


def distribution_of(plan: Node) -> Distribute | None:
    """Return the plan's `distribute`, if it has one. Only operators with one input may follow it."""
    while not isinstance(plan, Distribute):
        if len(plan.inputs) != 1:
            return None
        plan = plan.input
    return plan


def split_in(plan: Node) -> Share | None:
    """Return a share that deals elements out by timing, if the plan has one."""
    return next((node for node in plan.walk() if isinstance(node, Share) and node.mode == "split"), None)


def has_stages(plan: Node) -> bool:
    """Whether values must be made to know the order of its elements."""
    if plan.indexed or plan.by_position:
        return False
    return plan.ends_stage or isinstance(plan, Measuring) or any(map(has_stages, plan.inputs))
