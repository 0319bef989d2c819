"""Operators that choose and reorder elements without looking at their values."""

from collections.abc import Iterator
from dataclasses import field
from functools import cached_property
from itertools import count, islice
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from feedline_engine.evaluator import read_in_order
from feedline_engine.order.index_set import EVERYTHING, IndexSet
from feedline_engine.order.permutation import permute
from feedline_engine.order.resume_states import BlockResumeState, RepeatResumeState, ShuffleResumeState
from feedline_engine.plan import (
    INFINITE,
    LOCAL,
    NO_EFFECT,
    RESUMABLE,
    UNKNOWN,
    Node,
    Seeded,
    operator,
    with_fields,
)
from feedline_engine.runtime import Item, Runtime
from feedline_protocol.elements.copying import private_copy
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Hashes, Indices, Pass, Salt, mix, mix_all, mix_any
from feedline_protocol.refs import Refs, Relabelled
from feedline_protocol.sizes import format_size

_FIXED_ORDER = 0x5EED  # This makes a split's order differ from that of a shuffle with the same seed.


@operator
class Slice(Node):
    """Keeps elements `start`, `start + step`, ... below `stop`. It implements shard, skip and take."""

    start: int = 0
    stop: int | None = None
    step: int = 1

    @property
    def is_prefix(self) -> bool:
        return self.start == 0 and self.step == 1

    @property
    def accepts_any_order(self) -> bool:
        return self.is_prefix

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        if self.indexed and not self.is_prefix:
            return read_in_order(self, runtime, pass_)
        return islice(self.input.iterate(runtime, pass_), self.start, self.stop, self.step)

    def count(self) -> int:
        total = self.input.cardinality
        if self.stop == 0:
            return 0
        if total == UNKNOWN or (total == INFINITE and self.stop is None):
            return total
        stop = min(limit for limit in (total, self.stop) if limit is not None and limit >= 0)
        return len(range(self.start, stop, self.step))

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        return self.input.locate(self.start + positions * self.step, pass_)


@operator
class Repeat(Node):
    times: int | None  # None repeats for ever.

    resume_state: RepeatResumeState | None = field(default=None, metadata=LOCAL)

    accepts_any_order = True

    def passes(self) -> Iterator[tuple[int, Node, bool]]:
        """Yield each pass's number and plan, and whether its being empty ends the repeat."""
        state = self.resume_state or RepeatResumeState(0, {}, lambda _: self.input)
        for number in count(state.first) if self.times is None else range(state.first, self.times):
            begun = state.begun.get(number)
            yield number, begun or state.fresh(number), self.times is None and not begun

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        for number, plan, must_give in self.passes():
            item = None
            for item in plan.iterate(runtime, pass_.within(number)):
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

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        if self.input.cardinality == INFINITE:
            return self.input.locate(positions, pass_.within(0))
        numbers, inner = np.divmod(positions, self.input.cardinality)
        one_pass = len(numbers) and numbers.min() == numbers.max()
        return self.input.locate(inner, pass_.within(int(numbers[0]) if one_pass else numbers))


@operator
class Shuffle(Seeded):
    """Once the buffer is full, each new element takes the place of a random one, which is yielded.

    What the buffer holds at the end comes out permuted. So a buffer that holds everything gives
    the same order as a permutation of positions, which needs no buffer.
    """

    buffer_size: int | None  # None holds the whole input.
    reshuffle: bool = True
    #: Whether a whole shuffle has the order and the state of iterator states 1 and 2.
    is_buffered: bool = field(default=False, metadata=NO_EFFECT)
    resume_state: ShuffleResumeState | None = field(default=None, metadata=LOCAL)

    shares_seed = True
    accepts_any_order = True

    @property
    def remembers_input(self) -> bool:
        return self.buffer_size is None and not self.is_buffered

    def order_salt(self, pass_: Pass) -> Salt:
        return mix_any(self.salt, pass_.order if self.reshuffle else 0)

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        if self.indexed:
            yield from read_in_order(self, runtime, pass_)
            return
        salt = int(self.order_salt(pass_))
        items = self.input.iterate(runtime, pass_)
        state = self.resume_state
        buffer = list(islice(items, len(state.order) if state else self.buffer_size))
        if state:
            buffer = [buffer[number] for number in state.order.tolist()]
            yield from buffer[: state.lead]
            del buffer[: state.lead]
        for turn, item in enumerate(items, state.turn if state else 0):
            slot = mix(salt, turn) % len(buffer)
            yield buffer[slot]
            buffer[slot] = item
        for slot in permute(np.arange(len(buffer)), len(buffer), salt).tolist():
            yield buffer[slot]

    def count(self) -> int:
        return self.input.cardinality

    def note(self) -> str:
        if self.indexed:
            return "permutes positions, with no buffer"
        return f"buffers {self.buffer_size or 'all'} references"

    @property
    def can_locate(self) -> bool:
        total = self.input.cardinality
        return total >= 0 and (self.buffer_size is None or self.buffer_size >= total)

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        return self.input.locate(permute(positions, self.cardinality, self.order_salt(pass_)), pass_)


@operator
class FixedShuffle(Shuffle):
    """A shuffle whose order depends on `order_seed` alone, and not on the epoch, process or pipeline."""

    order_seed: int
    #: For `split`, the length that the input must keep, or the parts would mix.
    length: int | None = None
    buffer_size: int | None = None
    reshuffle: bool = False
    drawn: int = field(default=0, metadata=RESUMABLE)  # Its order is fixed, so it draws no seed.

    def order_salt(self, pass_: Pass) -> Salt:
        return mix(self.order_seed, _FIXED_ORDER)


@operator
class SizedShuffle(Shuffle):
    """A whole shuffle that holds at most `buffer_bytes` of files that have no index."""

    buffer_bytes: int


@operator
class BlockShuffle(Seeded):
    """Permutes its input block by block. A block ends with the record that brings it to either limit."""

    reshuffle: bool
    most_records: int
    most_bytes: int
    resume_state: BlockResumeState | None = field(default=None, metadata=LOCAL)

    shares_seed = True

    def order(self, positions: Indices, length: int, block: int, pass_: Pass) -> Indices:
        return permute(positions, length, mix(mix(self.salt, pass_.order if self.reshuffle else 0), block))

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        items, state = self.input.iterate(runtime, pass_), self.resume_state
        for number in count(state.first if state else 0):
            block, nbytes = [], 0
            for item in islice(items, self.most_records):
                block.append(item)
                nbytes += item.size
                if nbytes >= self.most_bytes:
                    break
            if not block:
                return
            if state:
                state.report_block(runtime.progress_events, len(block))
            for row in self.order(np.arange(len(block)), len(block), number, pass_).tolist():
                yield block[row]

    def count(self) -> int:
        return self.input.cardinality

    def note(self) -> str:
        return f"permutes blocks of up to {format_size(self.most_bytes)} or {self.most_records:,} records"


@with_fields
class Reordering(Node):
    """An operator that reorders, drops or repeats elements by their positions alone.

    The input is cut into spans of consecutive elements, and each span gives its outputs in turn. A subclass
    defines `input_offsets`, and usually `span_length`. Debug mode, the daemon and checkpoints need no more.
    """

    #: After a resume, the original numbers of the spans that it gets.
    numbering: IndexSet = field(default=EVERYTHING, metadata=LOCAL)

    #: Set this if an element may come more than once. Each output is then a copy with a key of its own.
    repeats_elements: ClassVar[bool] = False

    def span_length(self) -> int | None:
        """Return the length of every span but the last, which may be shorter. None makes the input one span."""
        return None

    def output_count(self, length: int) -> int:
        """Return how many outputs a span of this length gives. A full span gives the most, and at least one."""
        return length

    def input_offsets(self, offsets: Indices, lengths: Indices, spans: Indices, pass_: Pass) -> Indices:
        """Return the offset, within its span, of the input element that each output takes.

        The arrays have an entry for each output: its offset among its span's outputs, that span's length, and
        that span's number. Each result must depend only on those entries and the pass.
        """
        raise NotImplementedError

    @property
    def remembers_input(self) -> bool:
        return self.span_length() is None

    def outputs_after(self, inputs: int) -> int:
        """Return the number of outputs from the first `inputs` elements, which must end a span."""
        full = self.span_length() or max(1, inputs)
        spans, rest = divmod(inputs, full)
        return spans * self.output_count(full) + (self.output_count(rest) if rest else 0)

    def select(self, positions: Indices, inputs: int, pass_: Pass) -> tuple[Indices, Hashes | None]:
        """Return the input position of each output, and any new keys. `inputs` ends a span, or is INFINITE."""
        if (full := self.span_length()) is None:  # One span needs no division, which would slow `sample`.
            keys = mix_all(pass_.keys, positions) if self.repeats_elements else None
            lengths, spans = np.full(len(positions), inputs), np.zeros(len(positions), np.int64)
            return self.input_offsets(positions, lengths, spans, pass_), keys
        outputs = self.output_count(full)
        spans, offsets = np.divmod(positions, outputs)
        starts, numbers = spans * full, self.numbering.at(spans)
        lengths = np.full(len(spans), full) if inputs == INFINITE else np.minimum(full, inputs - starts)
        keys = mix_all(pass_.keys, numbers * outputs + offsets) if self.repeats_elements else None
        return starts + self.input_offsets(offsets, lengths, numbers, pass_), keys

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        if self.indexed:
            yield from read_in_order(self, runtime, pass_)
            return
        items, start = self.input.iterate(runtime, pass_), 0
        while span := list(islice(items, self.span_length())):
            stop = start + len(span)
            positions = np.arange(self.outputs_after(start), self.outputs_after(stop))
            chosen, keys = self.select(positions, stop, pass_)
            for number, position in enumerate(chosen.tolist()):
                item = span[position - start]
                if keys is not None:
                    item = Item(private_copy(item.value), int(keys[number]), item.source, item.record)
                yield item
            start = stop

    def count(self) -> int:
        if (total := self.input.cardinality) == INFINITE and self.span_length() is None:
            raise PipelineError(
                f"{self.label} needs its whole input, which is endless. Move it before repeat()."
            )
        return total if total < 0 else self.outputs_after(total)

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        chosen, keys = self.select(positions, self.input.cardinality, pass_)
        refs = self.input.locate(chosen, pass_)
        return refs if keys is None else Relabelled(refs, keys)

    def note(self) -> str:
        if self.indexed:
            return "reorders positions, with no buffer"
        return f"buffers {self.span_length() or 'all'} references"


@operator
class Sample(Seeded, Reordering):
    """Draws elements by weight. The payload has a weight for each input element."""

    samples: int
    replacement: bool
    #: A copy of the weights for the coordinator, which cannot read payloads. It needs them if it does the drawing.
    table: bytes = field(default=b"", metadata=NO_EFFECT)

    repeats_elements = True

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

    def output_count(self, length: int) -> int:
        return self.samples

    def count(self) -> int:
        return self.samples

    def input_offsets(self, offsets: Indices, lengths: Indices, spans: Indices, pass_: Pass) -> Indices:
        salts = mix_any(self.salt, pass_.order)
        if self.replacement:
            return np.searchsorted(self._edges, _uniform(salts, offsets), "right")
        drawn, salts = np.empty_like(offsets), np.full(len(offsets), salts, np.uint64)
        for salt in np.unique(salts).tolist():
            drawn[salts == salt] = self._ranking(salt)[offsets[salts == salt]]
        return drawn

    def _ranking(self, salt: int) -> Indices:
        """Draw without replacement: give each element an exponential time by its weight, and take the first."""
        if salt not in self._last_ranking:
            self._last_ranking.clear()
            with np.errstate(divide="ignore", invalid="ignore"):
                times = -np.log1p(-_uniform(salt, np.arange(len(self._weights)))) / self._weights
            self._last_ranking[salt] = np.argsort(times, kind="stable")[: self.samples]
        return self._last_ranking[salt]


def _uniform(salt: Any, numbers: Indices) -> NDArray[np.float64]:
    return (mix_all(salt, numbers) >> 11) * 2.0**-53
