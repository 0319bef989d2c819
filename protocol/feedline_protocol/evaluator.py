"""Turning references into values, an operator at a time over a slice of elements."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from time import perf_counter
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from feedline_protocol.collate import Allocate, Stacker, stack_scalars
from feedline_protocol.columns import Columns, Values
from feedline_protocol.failure import ELEMENT_ERRORS, Failure, first_failure
from feedline_protocol.hashing import Hashes, Indices, Pass, mix_all
from feedline_protocol.kinds import Elementwise, Grouping
from feedline_protocol.plan import INFINITE, Node
from feedline_protocol.refs import Applied, Grouped, Positions, Records, Refs, Stored, as_indices
from feedline_protocol.runtime import Item, Runtime
from feedline_protocol.structure import map_leaves

Trace: TypeAlias = tuple[Hashes, Indices, Indices]  # the keys, sources and records of a run of elements
NodeKind = TypeVar("NodeKind")

# A slice this long hides Python's overhead, while what it makes stays in the processor's cache.
_SLICE_SECONDS = 0.002


class Store(Protocol):
    def values(self, refs: Stored, copy: bool) -> list[Any]: ...

    def trace(self, refs: Stored) -> Trace: ...


class Evaluator:
    def __init__(self, runtime: Runtime, store: Store | None = None) -> None:
        self.runtime = runtime
        self.store = store
        self.seconds: defaultdict[int, float] = defaultdict(float)  # by node
        self._slice_lengths: dict[object, int] = {}

    def resolve(self, refs: Refs) -> Refs:
        """Replace positions by the records and operators that make them."""
        match refs:
            case Positions():
                return self.runtime.nodes[refs.node].locate(as_indices(refs.positions), refs.reading)
            case Applied():
                return Applied(refs.node, self.resolve(refs.input), refs.numbers)
            case Grouped():
                return Grouped(refs.node, self.resolve(refs.members), refs.bounds, refs.numbers)
        return refs

    def slices(self, refs: Refs, purpose: object) -> Iterator[Refs]:
        """Cut `refs` so that the caller spends a few milliseconds on each slice."""
        start, total = 0, len(refs)
        while start < total:
            least = self.appetite(refs)
            length = 1 if self.runtime.careful else max(self._slice_lengths.get(purpose, 1), least)
            began = perf_counter()
            yield refs if length >= total and not start else refs[start : start + length]
            elapsed = perf_counter() - began
            if elapsed < _SLICE_SECONDS and start + length <= total:
                self._slice_lengths[purpose] = length * 2
            elif elapsed > 4 * _SLICE_SECONDS:
                self._slice_lengths[purpose] = max(1, length // 2)
            start += length

    def appetite(self, refs: Refs) -> int:
        """How many of `refs` are worth making together, however long that takes."""
        return 1

    def values(self, refs: Refs, allocate: Allocate = np.empty, copy: bool = True) -> Values:
        """Make the elements of resolved `refs`. Without `copy` the caller only reads them, and soon."""
        match refs:
            case Records():
                return self._read(refs, allocate)
            case Applied():
                return self._apply(refs)
            case Grouped():
                return self._group(refs, allocate)
        assert self.store and isinstance(refs, Stored)
        return self.store.values(refs, copy)

    def trace(self, refs: Refs) -> Trace:
        match refs:
            case Records():
                return mix_all(refs.reading.keys, refs.indices), np.full(len(refs), refs.node), refs.indices
            case Applied():
                return self.trace(refs.input)
            case Grouped():
                return self.trace(refs.members[refs.bounds[:-1]])
        assert self.store and isinstance(refs, Stored)
        return self.store.trace(refs)

    def items(self, refs: Refs, values: Any) -> list[Item]:
        return list(map(Item, values, *(array.tolist() for array in self.trace(refs))))

    def fail(self, node: Node, refs: Refs, row: int, error: BaseException) -> Failure:
        return self.runtime.failure(node, self.items(refs[row : row + 1], [None])[0], error)

    def call_all(
        self, node: Elementwise, fn: Callable[[Any], Any], inputs: list[Any], refs: Refs
    ) -> list[Any]:
        results: list[Any] = []
        remaining = iter(inputs)
        while True:
            try:
                for value in remaining:
                    results.append(fn(value))
                return results
            except ELEMENT_ERRORS as error:
                results.append(self.fail(node, refs, len(results), error))

    def _node(self, number: int, kind: type[NodeKind]) -> NodeKind:
        node = self.runtime.nodes[number]
        assert isinstance(node, kind)
        return node

    def _read(self, refs: Records, allocate: Allocate) -> Values:
        node, began = self.runtime.nodes[refs.node], perf_counter()
        values: list[Any] = []
        if not self.runtime.careful:
            try:
                read = node.user.read_into(refs.indices, allocate)
                if isinstance(read, Columns):
                    self.seconds[node.id] += perf_counter() - began
                    return read
                values.extend(read)
            except ELEMENT_ERRORS as error:
                if len(refs) == 1:
                    values.append(self.fail(node, refs, 0, error))
        if len(values) < len(refs):  # one at a time, so that only the culprit fails
            for item in self.items(refs[len(values) :], [None] * len(refs)):
                values.append(self.runtime.call(node, item, read_one, node, item.record))
        self.seconds[node.id] += perf_counter() - began
        return values

    def _apply(self, refs: Applied) -> Values:
        node = self._node(refs.node, Elementwise)
        inputs = list(self.values(refs.input))
        began, kinds = perf_counter(), set(map(type, inputs))
        fn = None if self.runtime.careful or Failure in kinds else node.plain_function(kinds)
        if fn is None:
            numbers = [0] * len(refs) if refs.numbers is None else refs.numbers.tolist()
            inputs = list(zip(self.items(refs.input, inputs), numbers, strict=True))
            results = self.call_all(node, lambda pair: node.process(self.runtime, *pair), inputs, refs)
        else:
            results = self.call_all(node, fn, inputs, refs)
        self.seconds[node.id] += perf_counter() - began
        return results

    def _group(self, refs: Grouped, allocate: Allocate) -> Values:
        node = self._node(refs.node, Grouping)
        began, others = perf_counter(), sum(self.seconds.values())
        if node.stacks and len(refs) == 1:
            groups: Values = [self._stack_as_made(node, refs, allocate)]
        else:
            groups = self._group_all(node, refs, allocate)
        self.seconds[node.id] += perf_counter() - began - (sum(self.seconds.values()) - others)
        return groups

    def _stack_as_made(self, node: Grouping, refs: Grouped, allocate: Allocate) -> Any:
        stacker = Stacker(len(refs.members), allocate)
        for part in self.slices(refs.members, node.id):
            whole = len(part) == len(refs.members)
            members = self.values(part, allocate if whole and type(part) is Records else np.empty, copy=False)
            if whole and isinstance(members, Columns):
                return members.arrays
            if failure := isinstance(members, list) and first_failure(members):
                return failure
            stacker.add(members)
        try:
            return stacker.result()
        except ELEMENT_ERRORS as error:
            return self.fail(node, refs, 0, error)

    def _group_all(self, node: Grouping, refs: Grouped, allocate: Allocate) -> Values:
        direct = node.stacks and type(refs.members) is Records  # then the records' columns are the batches
        members = self.values(refs.members, allocate if direct else np.empty, copy=node.keeps_members)
        spans = list(pairwise(refs.bounds.tolist()))
        if node.stacks and isinstance(members, list):
            scalars = stack_scalars(members, set(map(type, members)))
            members = members if scalars is None else Columns(len(scalars), scalars)
        if node.stacks and isinstance(members, Columns):
            if len({stop - start for start, stop in spans}) > 1:
                return [members.between(*span) for span in spans]
            shape = (len(spans), len(members) // len(spans))
            return Columns(len(spans), map_leaves(lambda a: a.reshape(shape + a.shape[1:]), members.arrays))
        members = list(members)
        numbers = [0] * len(refs) if refs.numbers is None else refs.numbers.tolist()
        return [
            node.process(self.runtime, first, members[start:stop], number, allocate)
            for first, (start, stop), number in zip(self.items(refs, spans), spans, numbers, strict=True)
        ]


def read_one(source: Node, index: int) -> Any:
    (value,) = source.user.read(np.array([index], np.int64))
    return value


def read_in_order(node: Node, runtime: Runtime, reading: Pass) -> Iterator[Item]:
    """Iterate an indexed node through `locate`, so that what it leaves out is never made."""
    evaluator = Evaluator(runtime)
    # A user's function runs only when its element is due, as a debugger expects.
    step = 1 if any(other.calls_user for other in node.walk()) else 16
    start, count = 0, 16
    while node.cardinality == INFINITE or start < node.cardinality:
        stop = start + count if node.cardinality == INFINITE else min(start + count, node.cardinality)
        refs = node.locate(np.arange(start, stop), reading)
        for first in range(0, stop - start, step):
            part = refs[first : first + step]
            yield from evaluator.items(part, evaluator.values(part))
        start, count = stop, min(2 * count, 256)
