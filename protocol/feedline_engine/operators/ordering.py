"""Operators that choose and reorder elements without looking at their values."""

from collections.abc import Iterator
from dataclasses import field
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_engine.evaluator import read_in_order
from feedline_engine.order.permutation import permute
from feedline_engine.order.resume_states import RepeatResumeState, ShuffleResumeState
from feedline_engine.plan import INFINITE, LOCAL, NO_EFFECT, RESUMABLE, UNKNOWN, Node, Seeded, operator
from feedline_engine.runtime import Item, Runtime
from feedline_engine.spec_inference import private_copy
from feedline_protocol.hashing import Indices, Pass, Salt, mix, mix_all, mix_any
from feedline_protocol.refs import Refs, Relabelled

_FIXED_ORDER = 0x5EED  # keeps a split's order unlike that of a shuffle with the same seed


@operator
class Slice(Node):
    """Elements `start`, `start + step`, ... below `stop`: shard, skip and take."""

    start: int = 0
    stop: int | None = None
    step: int = 1

    order_blind = True

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        if self.indexed and (self.start or self.step > 1):
            return read_in_order(self, runtime, reading)
        return islice(self.input.iterate(runtime, reading), self.start, self.stop, self.step)

    def count(self) -> int:
        total = self.input.cardinality
        if self.stop == 0:
            return 0
        if total == UNKNOWN or (total == INFINITE and self.stop is None):
            return total
        stop = min(limit for limit in (total, self.stop) if limit is not None and limit >= 0)
        return len(range(self.start, stop, self.step))

    def can_locate(self) -> bool:
        return True

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        return self.input.locate(self.start + positions * self.step, reading)


@operator
class Repeat(Node):
    times: int | None  # None is for ever

    resume_state: RepeatResumeState | None = field(default=None, metadata=LOCAL)

    order_blind = True

    def passes(self) -> Iterator[tuple[int, Node, bool]]:
        """Yield each pass's number and plan, and whether its being empty ends the repeat."""
        resume_state = self.resume_state or RepeatResumeState(0, {}, lambda _: self.input)
        for number in islice(
            count(resume_state.first), None if self.times is None else max(0, self.times - resume_state.first)
        ):
            begun = resume_state.begun.get(number)
            yield number, begun or resume_state.fresh(number), self.times is None and not begun

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        for number, plan, must_give in self.passes():
            item = None
            for item in plan.iterate(runtime, reading.within(number)):
                yield item
            if item is None and must_give:
                return

    def count(self) -> int:
        total = self.input.cardinality
        if total == 0 or self.times == 0:
            return 0
        if self.times is None:
            return INFINITE
        return total if total < 0 else total * self.times

    def can_locate(self) -> bool:
        return True

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        if self.input.cardinality == INFINITE:
            return self.input.locate(positions, reading.within(0))
        numbers, inner = np.divmod(positions, self.input.cardinality)
        one_pass = len(numbers) and numbers.min() == numbers.max()
        return self.input.locate(inner, reading.within(int(numbers[0]) if one_pass else numbers))


@operator
class Shuffle(Seeded):
    """Element t after the buffer has filled takes the place of a random one, which is yielded.

    What the buffer holds at the end comes out permuted. So a buffer that holds everything gives
    the same order as a permutation of positions, which needs no buffer.
    """

    buffer_size: int | None  # None holds everything
    reshuffle: bool = True
    resume_state: ShuffleResumeState | None = field(default=None, metadata=LOCAL)

    lends_seed = True
    order_blind = True

    def order_salt(self, reading: Pass) -> Salt:
        return mix_any(self.salt, reading.order if self.reshuffle else 0)

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        if self.indexed:
            yield from read_in_order(self, runtime, reading)
            return
        salt = int(self.order_salt(reading))
        items = self.input.iterate(runtime, reading)
        resume_state = self.resume_state
        buffer = list(islice(items, len(resume_state.order) if resume_state else self.buffer_size))
        if resume_state:
            buffer = [buffer[number] for number in resume_state.order.tolist()]
            yield from buffer[: resume_state.lead]
            del buffer[: resume_state.lead]
        for turn, item in enumerate(items, resume_state.turn if resume_state else 0):
            slot = mix(salt, turn) % len(buffer)
            yield buffer[slot]
            buffer[slot] = item
        for slot in permute(np.arange(len(buffer)), len(buffer), salt).tolist():
            yield buffer[slot]

    def count(self) -> int:
        return self.input.cardinality

    def can_locate(self) -> bool:
        total = self.input.cardinality
        return total >= 0 and (self.buffer_size is None or self.buffer_size >= total)

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        return self.input.locate(permute(positions, self.cardinality, self.order_salt(reading)), reading)


@operator
class FixedShuffle(Shuffle):
    """An order that follows from `order_seed` alone, in whatever epoch, process or pipeline it is read."""

    order_seed: int
    #: The length that its input must keep, where positions in this order have been given to the parts of a split.
    length: int | None = None
    buffer_size: int | None = None
    reshuffle: bool = False
    drawn: int = field(default=0, metadata=RESUMABLE)

    def order_salt(self, reading: Pass) -> Salt:
        return mix(self.order_seed, _FIXED_ORDER)


@operator
class Sample(Seeded):
    """The payload has a weight for each input element."""

    samples: int
    replacement: bool
    #: The weights again, for the coordinator, where it must do the drawing.
    table: bytes = field(default=b"", metadata=NO_EFFECT)

    @cached_property
    def _weights(self) -> NDArray[np.float64]:
        return np.frombuffer(self.table) if self.table else self.user

    @cached_property
    def _edges(self) -> NDArray[np.float64]:
        edges = np.cumsum(self._weights)
        return edges / edges[-1]  # type: ignore[no-any-return]

    @cached_property
    def _last_ranking(self) -> dict[int, Indices]:
        return {}

    def draws(self, positions: Indices, reading: Pass) -> Indices:
        salts = mix_any(self.salt, reading.order)
        if self.replacement:
            return np.searchsorted(self._edges, _uniform(salts, positions), "right")
        drawn, salts = np.empty_like(positions), np.full(len(positions), salts, np.uint64)
        for salt in np.unique(salts).tolist():
            drawn[salts == salt] = self._ranking(salt)[positions[salts == salt]]
        return drawn

    def _ranking(self, salt: int) -> Indices:
        """Each element waits an exponential time at the rate of its weight, and the first to come win."""
        if salt not in self._last_ranking:
            self._last_ranking.clear()
            with np.errstate(divide="ignore", invalid="ignore"):
                times = -np.log1p(-_uniform(salt, np.arange(len(self._weights)))) / self._weights
            self._last_ranking[salt] = np.argsort(times, kind="stable")[: self.samples]
        return self._last_ranking[salt]

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        if self.indexed:
            yield from read_in_order(self, runtime, reading)
            return
        items = list(self.input.iterate(runtime, reading))
        for position, drawn in enumerate(self.draws(np.arange(self.samples), reading).tolist()):
            item = items[drawn]
            yield Item(private_copy(item.value), mix(reading.keys, position), item.source, item.record)

    def count(self) -> int:
        return self.samples

    def can_locate(self) -> bool:
        return True

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        drawn = self.input.locate(self.draws(positions, reading), reading)
        return Relabelled(drawn, mix_all(reading.keys, positions))


def _uniform(salt: Any, numbers: Indices) -> NDArray[np.float64]:
    return (mix_all(salt, numbers) >> 11) * 2.0**-53
