"""Operators with several inputs."""

from collections.abc import Iterator
from dataclasses import field
from functools import cached_property
from itertools import accumulate, count, islice
from typing import Any

import numpy as np

from feedline_engine.kinds import Measuring
from feedline_engine.order.index_set import NONE
from feedline_engine.order.resume_states import TurnResumeState
from feedline_engine.plan import INFINITE, LOCAL, RESUMABLE, UNKNOWN, Node, Seeded, operator, with_fields
from feedline_engine.runtime import Item, Runtime
from feedline_engine.spec_inference import InferredSpec
from feedline_protocol.elements.structure import fill
from feedline_protocol.errors import PipelineError
from feedline_protocol.failure import first_failure
from feedline_protocol.hashing import Indices, Pass, mix, mix_all
from feedline_protocol.refs import Merged, Refs, Zipped

MOST_STREAMS = 4096
FIRST_TURN = TurnResumeState(lead=NONE, turn=0, step=1, exhausted=frozenset())


@operator
class Zip(Node):
    """The payload is the structure, with a leaf for each input."""

    pairs_inputs = True

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        for items in zip(*(node.iterate(runtime, pass_) for node in self.inputs), strict=False):
            values = [item.value for item in items]
            zipped = items[0].holding(first_failure(values) or fill(self.user, values))
            if runtime.lineage:
                origins = [(item.source, item.record) for item in items]
                zipped.source, zipped.record = runtime.lineage.join(origins)
            yield zipped

    def count(self) -> int:
        counts = [node.cardinality for node in self.inputs]
        return UNKNOWN if UNKNOWN in counts else min((n for n in counts if n >= 0), default=INFINITE)

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        return Zipped(self.id, tuple(node.locate(positions, pass_) for node in self.inputs))

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        examples = [fill(self.user, row) for row in zip(*(each.samples() for each in inputs), strict=False)]
        return InferredSpec(fill(self.user, [each.spec for each in inputs]), examples)


def _total(counts: list[int]) -> int:
    if INFINITE in counts:
        return INFINITE
    return UNKNOWN if UNKNOWN in counts else sum(counts)


@operator
class Concatenate(Node):
    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        for branch, node in enumerate(self.inputs):
            yield from node.iterate(runtime, pass_.within(branch))

    def count(self) -> int:
        return _total([node.cardinality for node in self.inputs])

    @cached_property
    def _starts(self) -> Indices:
        counts = [node.cardinality for node in self.inputs]
        reached = counts[: counts.index(INFINITE)] if INFINITE in counts else counts[:-1]
        return np.array([0, *accumulate(reached)], np.int64)

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        which = np.searchsorted(self._starts, positions, "right") - 1

        def part(branch: int, chosen: Indices) -> Refs:
            inner = positions[chosen] - self._starts[branch]
            return self.inputs[branch].locate(inner, pass_.take(chosen).within(branch))

        return Merged.of(which, part)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        return InferredSpec.merged(inputs, 3)


@operator
class Choose(Measuring):
    """The last input says which of the others gives each element."""

    stop_on_empty: bool

    def measure(self, value: Any) -> int:
        value = value[()] if isinstance(value, np.ndarray) else value
        if not isinstance(value, int | np.integer) or not 0 <= value < len(self.inputs) - 1:
            raise ValueError(
                f"a choice must be a whole number from 0 to {len(self.inputs) - 2}, not {value!r:.80}"
            )
        return int(value)

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        *branches, choices = (node.iterate(runtime, pass_.within(n)) for n, node in enumerate(self.inputs))
        exhausted: set[int] = set()
        for choice, branch in self.with_measures(runtime, choices):
            # A choice that failed has no branch, and is itself the element.
            item = choice if branch is None else next(branches[branch], None)
            if item:
                runtime.meter.turns[self.id, branch] += 1
                yield item
                continue
            exhausted.add(branch)
            if self.ends_with(exhausted):
                return

    def ends_with(self, exhausted: set[int]) -> bool:
        return self.stop_on_empty or len(exhausted) == len(self.inputs) - 1

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        return InferredSpec.merged(inputs[:-1], 3)


@with_fields
class TakingTurns(Node):
    """An operator that picks the input of each element from the turn's number, whatever the values are."""

    resume_state: TurnResumeState | None = field(default=None, metadata=LOCAL)

    def draws(self, turns: Indices, exhausted: set[int], pass_: Pass) -> Indices:
        """Return the number of the input for each turn."""
        raise NotImplementedError

    def ends_with(self, exhausted: set[int]) -> bool:
        raise NotImplementedError

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        branches = [node.iterate(runtime, pass_.within(n)) for n, node in enumerate(self.inputs)]
        state = self.resume_state or FIRST_TURN
        for branch in state.lead.tolist():
            yield from islice(branches[branch], 1)
        exhausted = set(state.exhausted)
        for turn in count(state.turn, state.step):
            if self.ends_with(exhausted):
                return
            (branch,) = self.draws(np.array([turn]), exhausted, pass_).tolist()
            if item := next(branches[branch], None):
                runtime.meter.turns[self.id, branch] += 1
                yield item
            else:
                exhausted.add(branch)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        return InferredSpec.merged(inputs, 3)


@operator
class Mix(Seeded, TakingTurns):
    """Each turn draws, by weight, one of the inputs that have not yet run out."""

    weights: tuple[float, ...] = field(metadata=RESUMABLE)
    stop_on_empty: bool
    rerandomize: bool
    #: Datasets that were given a weight of 0. A checkpoint from before may still need them.
    zero_weighted: tuple[Node, ...] = field(default=(), metadata=LOCAL)

    def draws(self, turns: Indices, exhausted: set[int], pass_: Pass) -> Indices:
        edges = np.cumsum([0.0 if n in exhausted else weight for n, weight in enumerate(self.weights)])
        hashes = mix_all(mix(self.salt, pass_.order if self.rerandomize else 0), turns)
        return np.searchsorted(edges / edges[-1], (hashes >> 11) * 2.0**-53, "right")

    def ends_with(self, exhausted: set[int]) -> bool:
        if self.stop_on_empty:
            return bool(exhausted)
        return all(n in exhausted or not weight for n, weight in enumerate(self.weights))

    def count(self) -> int:
        counts = [node.cardinality for node in self.inputs]
        if not all(self.weights):
            return UNKNOWN
        if self.stop_on_empty:
            return INFINITE if set(counts) == {INFINITE} else UNKNOWN
        return _total(counts)


@operator
class Streams(TakingTurns):
    """Takes one element from each of its endless inputs in turn."""

    hides_inputs = True

    def draws(self, turns: Indices, exhausted: set[int], pass_: Pass) -> Indices:
        return turns % len(self.inputs)

    def ends_with(self, exhausted: set[int]) -> bool:
        if exhausted:
            branch = next(iter(exhausted))
            raise PipelineError(
                f"{self.label} needs endless datasets, but number {branch} has ended. "
                "End each with repeat(), and see that none is empty."
            )
        return False

    def count(self) -> int:
        return INFINITE

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        rounds, which = np.divmod(positions, len(self.inputs))

        def part(branch: int, chosen: Indices) -> Refs:
            return self.inputs[branch].locate(rounds[chosen], pass_.take(chosen).within(branch))

        return Merged.of(which, part, self.id)


@operator
class InStreams(Node):
    """Stands for `streams` copies of its input, each on a share of every source. Compiling makes it `Streams`."""

    streams: int

    def count(self) -> int:
        return INFINITE
