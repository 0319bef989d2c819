"""Operators that start a pipeline."""

from collections.abc import Iterable, Iterator
from dataclasses import field
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np

from feedline_engine.evaluator import read_in_order, read_one
from feedline_engine.kinds import Expanding
from feedline_engine.operators.expanding import Interleave
from feedline_engine.order.index_set import IndexSet
from feedline_engine.plan import INFINITE, RESUMABLE, UNKNOWN, Node, operator
from feedline_engine.runtime import Item, Items, Runtime, pick_outputs
from feedline_engine.source import SplitSource
from feedline_engine.spec_inference import REAL_EXAMPLES, InferredSpec, try_each
from feedline_protocol.failure import Failure
from feedline_protocol.hashing import Indices, Pass, mix, mix_all
from feedline_protocol.refs import Records, Refs, Relabelled

_READ_SINGLY = 3  # records, up to which reading them together costs more than it saves


def _is_users(source: Any) -> bool:
    return type(source).__module__.partition(".")[0] != "feedline"


@operator
class Read(Node):
    """The records of a Source, which is the payload."""

    length: int  # or INFINITE
    #: Whether the source's own code is a user's, as with from_sequence.
    foreign: bool = field(default=False, metadata=RESUMABLE)

    @cached_property
    def runs_user_code(self) -> bool:
        return self.foreign or _is_users(self.user)

    @property
    def guards_results(self) -> bool:
        return self.foreign  # A Source promises records that the caller may write to.

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        if not self.foreign and not 0 <= self.length <= _READ_SINGLY:
            yield from read_in_order(self, runtime, reading)
            return
        for index in range(self.length):
            item = Item(None, mix(reading.keys, index), self.id, index)
            item.value = runtime.call(self, item, read_one, self, index)
            yield item

    def count(self) -> int:
        return self.length

    def can_locate(self) -> bool:
        return True

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        return Records(self.id, positions, reading)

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

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        return read_in_order(self, runtime, reading)

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        return Relabelled(
            super().locate(positions, reading), mix_all(reading.keys, self.user.numbers(positions))
        )


class _OpenSplit:
    """After an error, the next call reads the split again up to the same place."""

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
    """The records of a SplitSource, which is the payload. The input gives the splits' numbers."""

    length: int = UNKNOWN

    order_blind = True

    @cached_property
    def runs_user_code(self) -> bool:
        return _is_users(self.user)

    def expand(self, runtime: Runtime, item: Item, reading: Pass) -> Iterator[Item | Items]:
        split = int(item.value)
        parts = _OpenSplit(self.user, split)
        for number in count():
            step = Item(None, mix(item.key, number), self.id, ~split)
            part = runtime.call(self, step, parts.next_part)
            if part is None:
                return
            if type(part) is Failure:
                yield step.holding(part)
                return
            records, values = np.asarray(part[0], np.int64), part[1]
            if isinstance(values, list) and any(
                issubclass(kind, Exception) for kind in set(map(type, values))
            ):
                values = [
                    runtime.keep(self, Failure.of(value, self.label, self.describe(record)))
                    if isinstance(value, Exception)
                    else value
                    for record, value in zip(records.tolist(), values, strict=True)
                ]
            yield Items(values, mix_all(reading.keys, records), self.id, records)

    def count(self) -> int:
        return self.length

    def chain(self) -> str:
        return self.short_label

    def describe(self, record: int) -> str:
        return str(self.user.describe_split(~record) if record < 0 else self.user.describe(record))

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        parts = (
            values for split in range(self.user.split_count()) for _, values in self.user.read_split(split)
        )
        sound = (value for values in parts for value in values if not isinstance(value, Exception))
        examples, _ = try_each(lambda _: next(sound), range(REAL_EXAMPLES))
        declared = self.user.spec()
        return InferredSpec.of(examples) if declared is None else InferredSpec(declared, examples)


@operator
class InterleaveSplits(ReadSplits, Interleave):
    """The same, a record from each of several splits in turn."""

    calls_user = False

    def expand_part(
        self, runtime: Runtime, item: Item, reading: Pass, part: IndexSet
    ) -> Iterable[Item | Items]:
        return pick_outputs(self.expand(runtime, item, reading), part)
