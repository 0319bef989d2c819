"""Operators with several inputs."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, count
from typing import Any

import numpy as np

from feedline_protocol.failure import first_failure
from feedline_protocol.hashing import Indices, Pass, mix, mix_all
from feedline_protocol.kinds import Measuring
from feedline_protocol.plan import INFINITE, UNKNOWN, Node, Seeded, operator
from feedline_protocol.refs import Merged, Refs, Zipped
from feedline_protocol.runtime import Item, Runtime
from feedline_protocol.sketch import Sketch
from feedline_protocol.structure import fill


@operator
class Zip(Node):
    """The payload is the structure, with a leaf for each input."""

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        for items in zip(*(node.iterate(runtime, reading) for node in self.inputs), strict=False):
            values = [item.value for item in items]
            yield items[0].holding(first_failure(values) or fill(self.user, values))

    def count(self) -> int:
        counts = [node.cardinality for node in self.inputs]
        return UNKNOWN if UNKNOWN in counts else min((n for n in counts if n >= 0), default=INFINITE)

    def can_locate(self) -> bool:
        return True

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        return Zipped(self.id, tuple(node.locate(positions, reading) for node in self.inputs))

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        examples = [
            fill(self.user, row) for row in zip(*(sketch.samples() for sketch in inputs), strict=False)
        ]
        return Sketch(fill(self.user, [sketch.spec for sketch in inputs]), examples)


@operator
class Concatenate(Node):
    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        for branch, node in enumerate(self.inputs):
            yield from node.iterate(runtime, reading.within(branch))

    def count(self) -> int:
        counts = [node.cardinality for node in self.inputs]
        return INFINITE if INFINITE in counts else UNKNOWN if UNKNOWN in counts else sum(counts)

    def can_locate(self) -> bool:
        return True

    @cached_property
    def _starts(self) -> Indices:
        counts = [node.cardinality for node in self.inputs]
        reached = counts[: counts.index(INFINITE)] if INFINITE in counts else counts[:-1]
        return np.array([0, *accumulate(reached)], np.int64)

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        which = np.searchsorted(self._starts, positions, "right") - 1

        def part(branch: int, chosen: Indices) -> Refs:
            inner = positions[chosen] - self._starts[branch]
            return self.inputs[branch].locate(inner, reading.take(chosen).within(branch))

        return Merged.of(which, part)

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        return Sketch.merged(inputs, 3)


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

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        *branches, choices = (node.iterate(runtime, reading.within(n)) for n, node in enumerate(self.inputs))
        exhausted: set[int] = set()
        for choice in choices:
            branch = self.measured(runtime, choice)
            if item := choice if branch is None else next(branches[branch], None):
                yield item
                continue
            exhausted.add(branch)
            if self.stop_on_empty or len(exhausted) == len(branches):
                return

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        return Sketch.merged(inputs[:-1], 3)


@operator
class Mix(Seeded):
    """Each turn draws one of the inputs that are not yet found to be exhausted."""

    weights: tuple[float, ...]
    stop_on_empty: bool
    rerandomize: bool

    def draws(self, turns: Indices, exhausted: set[int], reading: Pass) -> Indices:
        edges = np.cumsum([0.0 if n in exhausted else weight for n, weight in enumerate(self.weights)])
        hashes = mix_all(mix(self.salt, reading.order if self.rerandomize else 0), turns)
        return np.searchsorted(edges / edges[-1], (hashes >> 11) * 2.0**-53, "right")

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        branches = [node.iterate(runtime, reading.within(n)) for n, node in enumerate(self.inputs)]
        exhausted: set[int] = set()
        for turn in count():
            (branch,) = self.draws(np.array([turn]), exhausted, reading).tolist()
            if item := next(branches[branch], None):
                yield item
                continue
            exhausted.add(branch)
            if self.stop_on_empty or len(exhausted) == len(branches):
                return

    def count(self) -> int:
        counts = [node.cardinality for node in self.inputs]
        if self.stop_on_empty:
            return INFINITE if set(counts) == {INFINITE} else UNKNOWN
        return INFINITE if INFINITE in counts else UNKNOWN if UNKNOWN in counts else sum(counts)

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        return Sketch.merged(inputs, 3)
