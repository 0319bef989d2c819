"""Operators that start a pipeline."""

from collections.abc import Iterator
from dataclasses import field
from functools import cached_property, partial
from itertools import count, islice
from typing import Any

import numpy as np

from feedline_engine.evaluator import read_in_order, read_one
from feedline_engine.kinds import Expanding, Outputs
from feedline_engine.operators.expanding import Interleave
from feedline_engine.order.index_set import IndexSet
from feedline_engine.order.record_sizes import RecordSizes
from feedline_engine.plan import INFINITE, NO_EFFECT, RESUMABLE, UNKNOWN, Node, operator
from feedline_engine.runtime import Item, Items, Runtime, pick_outputs
from feedline_engine.source import SplitSource
from feedline_engine.spec_inference import REAL_EXAMPLES, InferredSpec, try_each
from feedline_protocol.elements.columns import Values, take
from feedline_protocol.failure import Failure
from feedline_protocol.hashing import Indices, Pass, mix, mix_all
from feedline_protocol.refs import Records, Refs, Relabelled

_READ_SINGLY = 3  # Up to this many records, reading them together costs more than it saves.
WHOLE = 1 << 32  # The bounds of a share of a split run from 0 to this.
_GOLDEN = 0x9E3779B9  # This is WHOLE divided by the golden ratio.


def _is_users(source: Any) -> bool:
    return type(source).__module__.partition(".")[0] != "feedline"


@operator
class Read(Node):
    """The records of a Source, which is the payload."""

    length: int  # It may be INFINITE.
    #: Whether the source wraps a user's object, as with `from_sequence`. The field's name is stored.
    foreign: bool = field(default=False, metadata=RESUMABLE)

    @cached_property
    def runs_user_code(self) -> bool:
        return self.foreign or _is_users(self.user)

    @property
    def guards_results(self) -> bool:
        return self.foreign  # A Source promises records that the caller may write to.

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        if not self.foreign and not 0 <= self.length <= _READ_SINGLY:
            yield from read_in_order(self, runtime, pass_)
            return
        for index in range(self.length):
            item = Item(None, mix(pass_.keys, index), self.id, index)
            item.value = runtime.call(self, item, read_one, self, index)
            yield item

    def count(self) -> int:
        return self.length

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        return Records(self.id, positions, pass_)

    def describe(self, record: int) -> str:
        return str(self.user.describe(record))

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        length = REAL_EXAMPLES if self.length == INFINITE else self.length
        spread = np.linspace(0, 1, REAL_EXAMPLES // 2) * min(length - 1, 1 << 52)
        indices = {*range(REAL_EXAMPLES // 2 + 1), *spread.astype(np.int64).tolist()}
        examples, _ = try_each(lambda n: read_one(self, n), sorted(n for n in indices if 0 <= n < length))
        declared = self.user.spec()
        return InferredSpec.of(examples) if declared is None else InferredSpec(declared, examples)


@operator
class ReadIndexed(Read):
    """A SplitSource's records through its index. They keep their keys, and so their random draws."""

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        return read_in_order(self, runtime, pass_)

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        keys = mix_all(pass_.keys, self.user.numbers(positions))
        return Relabelled(super().locate(positions, pass_), keys)

    def note(self) -> str:
        return "random access, by an index of record offsets"


class _OpenSplit:
    """Reads a split's parts so that a retry is possible: after an error, it reopens the split at the same part."""

    def __init__(self, source: SplitSource, split: int) -> None:
        self._source, self._split, self._given = source, split, 0
        self._parts: Iterator[Any] | None = None

    def next_part(self) -> Any:
        parts, self._parts = self._parts, None
        parts = parts or islice(self._source.read_split(self._split), self._given, None)
        part = next(parts, None)
        self._parts, self._given = parts, self._given + 1
        return part


@operator
class ReadSplits(Expanding):
    """The records of a SplitSource, which is the payload. The input gives the splits' numbers.

    In place of a number it may give a split and two bounds, from 0 to `WHOLE`, which choose a share of its records.
    """

    length: int = UNKNOWN
    #: Whether its records come with their sizes, for a shuffle in blocks.
    gives_sizes: bool = field(default=False, metadata=NO_EFFECT)

    accepts_any_order = True
    hides_inputs = True

    @cached_property
    def runs_user_code(self) -> bool:
        return _is_users(self.user)

    def expand(self, runtime: Runtime, item: Item, pass_: Pass) -> Iterator[Item | Items]:
        split, low, high = item.value.tolist() if np.ndim(item.value) else (int(item.value), 0, WHOLE)
        parts, sizer, seen = _OpenSplit(self.user, split), RecordSizes(), 0
        for number in count():
            # A negative record stands for a whole split, so that `describe` can name it in an error.
            step = Item(None, mix(item.key, number), self.id, ~split)
            part = runtime.call(self, step, parts.next_part)
            if part is None:
                return
            if type(part) is Failure:
                keys = np.array([step.key], np.uint64)
                yield Items([part], keys, self.id, np.array([~split]), self._sizes(sizer, [0]))
                return
            records, values = np.asarray(part[0], np.int64), part[1]
            if high - low < WHOLE:
                # Multiples of the golden ratio spread evenly, so a share gets its due of even a few records.
                places = np.arange(seen, seen + len(records), dtype=np.uint64) * _GOLDEN % WHOLE
                seen += len(records)
                own = np.flatnonzero((places >= low) & (places < high))
                records, values = records[own], take(values, own)
            sizes = self._sizes(sizer, values)
            types = set(map(type, values)) if isinstance(values, list) else ()
            if any(issubclass(kind, Exception) for kind in types):
                values = list(map(partial(self._checked, runtime), records.tolist(), values))
            yield Items(values, mix_all(pass_.keys, records), self.id, records, sizes)

    def _sizes(self, sizer: RecordSizes, values: Values) -> Indices | None:
        return sizer.of(values) if self.gives_sizes else None

    def _checked(self, runtime: Runtime, record: int, value: Any) -> Any:
        if not isinstance(value, Exception):
            return value
        return runtime.keep(self, Failure.of(value, self.label, self.describe(record)))

    def count(self) -> int:
        return self.length

    def describe(self, record: int) -> str:
        return str(self.user.describe_split(~record) if record < 0 else self.user.describe(record))

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        parts = (part for split in range(self.user.split_count()) for _, part in self.user.read_split(split))
        good = (value for part in parts for value in part if not isinstance(value, Exception))
        examples, _ = try_each(lambda _: next(good), range(REAL_EXAMPLES))
        declared = self.user.spec()
        return InferredSpec.of(examples) if declared is None else InferredSpec(declared, examples)


@operator
class InterleaveSplits(ReadSplits, Interleave):
    """Reads several splits at once, taking a record from each in turn."""

    calls_user = False

    def expand_part(self, runtime: Runtime, item: Item, pass_: Pass, part: IndexSet) -> Outputs:
        return pick_outputs(self.expand(runtime, item, pass_), part)

    def note(self) -> str:
        return f"mixes {self.cycle_length} splits at a time: files, row groups or byte ranges"
