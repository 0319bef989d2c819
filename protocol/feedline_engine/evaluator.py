"""Turning references into values, one operator at a time over a slice of elements."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, islice, pairwise, repeat
from threading import get_ident
from time import perf_counter
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from feedline_engine.functions.reuse import IMMUTABLE
from feedline_engine.kinds import Elementwise, Grouping
from feedline_engine.order.index_set import EVERYTHING, IndexSet
from feedline_engine.plan import Node
from feedline_engine.process.file_tracking import TRACKERS, note_paths
from feedline_engine.runtime import Item, Runtime
from feedline_engine.slicing import Slicer
from feedline_protocol.elements.collate import Allocate, Stacker, objects, stack_scalars
from feedline_protocol.elements.columns import (
    Columns,
    Values,
    concatenate,
    is_plain,
    rough_bytes,
    scatter,
)
from feedline_protocol.elements.lazy import pick
from feedline_protocol.elements.structure import fill
from feedline_protocol.failure import ELEMENT_ERRORS, Failure, first_failure
from feedline_protocol.hashing import Hashes, Indices, Pass, mix_all
from feedline_protocol.indices import places
from feedline_protocol.refs import (
    Applied,
    Grouped,
    Merged,
    Positions,
    Records,
    Refs,
    Relabelled,
    Stored,
    Zipped,
    as_indices,
    with_leaves,
)

Trace: TypeAlias = tuple[Hashes, Indices, Indices]  # The keys, source nodes and records of some elements.
Function: TypeAlias = Callable[[Any], Any]
NodeKind = TypeVar("NodeKind")

_UNWATCHED_CALLS = 128  # The calls between two checks of the results' size.


class Store(Protocol):
    def values(self, refs: Stored, copy: bool, allocate: Allocate) -> Values: ...

    def trace(self, refs: Stored) -> Trace: ...


class Evaluator:
    """Makes the values that references describe. Workers and debug mode both use it."""

    def __init__(self, runtime: Runtime, store: Store | None = None) -> None:
        self.runtime = runtime
        self.store = store
        self._slicer = Slicer()
        self._last_types: tuple[list[Any], set[type]] | None = None

    def resolve(self, refs: Refs) -> Refs:
        """Replace positions by the records and operators that make them."""
        return with_leaves(refs, self._located)

    def _located(self, refs: Refs) -> Refs:
        if not isinstance(refs, Positions):
            return refs
        return self.runtime.nodes[refs.node].locate(as_indices(refs.positions), refs.pass_)

    def slices(self, refs: Refs, purpose: object, first_length: int = 1) -> Iterator[Refs]:
        return self._slicer.slices(refs, purpose, self.min_inputs, bool(self.runtime.watch), first_length)

    def made_slices(
        self, refs: Refs, purpose: object, allocate: Allocate = np.empty, copy: bool = True
    ) -> Iterator[tuple[Refs, Values]]:
        """Yield slices with their values. One that would use too much memory is cut again."""
        for part in self.slices(refs, purpose):
            make = partial(self.values, part, allocate, copy)
            if (values := self._slicer.attempt(make, purpose, len(part) > self.min_inputs(part))) is None:
                yield from self.made_slices(part, purpose, allocate, copy)
            else:
                yield part, values

    def min_inputs(self, refs: Refs) -> int:
        """Return the least number of `refs` worth making together, however long that takes."""
        return 1

    def values(self, refs: Refs, allocate: Allocate = np.empty, copy: bool = True) -> Values:
        """Make the elements of resolved `refs`. Without `copy`, they may be views that expire soon."""
        if isinstance(refs, Records | Applied | Grouped | Zipped):
            with self.runtime.meter.timing(refs.node) as cost:
                values = self._make(refs, allocate, copy)
            nbytes = rough_bytes(values)
            cost.bytes += nbytes
            cost.elements += len(values)
        else:
            values = self._make(refs, allocate, copy)
            nbytes = rough_bytes(values)
        if type(refs) is not Grouped:  # A group's members have been counted already.
            self._slicer.note_made(values, nbytes)
        if TRACKERS:
            note_paths(values)
        return values

    def _make(self, refs: Refs, allocate: Allocate, copy: bool) -> Values:
        match refs:
            case Records():
                return self._read(refs, allocate, copy)
            case Applied():
                return self._apply(refs, copy)
            case Grouped():
                return self._group(refs, allocate, copy)
            case Zipped():
                return self._zip(refs, copy)
            case Merged():
                branches = places(refs.which)
                if refs.node >= 0:
                    self.runtime.meter.turns.update({(refs.node, n): len(chosen) for n, chosen in branches})
                parts = [self.values(refs.parts[branch], copy=copy) for branch, _ in branches]
                return scatter(parts, [chosen for _, chosen in branches])
            case Relabelled():
                return self.values(refs.input, allocate, copy)
        assert self.store and isinstance(refs, Stored)
        return self.store.values(refs, copy, allocate)

    def trace(self, refs: Refs) -> Trace:
        """Return the keys and origins of resolved `refs`, without making their values."""
        match refs:
            case Records():
                return mix_all(refs.pass_.keys, refs.indices), np.full(len(refs), refs.node), refs.indices
            case Applied():
                return self.trace(refs.input)
            case Grouped():
                keys, sources, records = self.trace(refs.members[refs.bounds[:-1]])
                if refs.numbers is not None:
                    keys = np.where(refs.numbers == 0, keys, mix_all(keys, refs.numbers))
                if self.runtime.lineage:
                    origins = self._origins(refs.members)
                    return self._joined(keys, [origins[a:b] for a, b in pairwise(refs.bounds.tolist())])
                return keys, sources, records
            case Zipped() if self.runtime.lineage:
                keys = self.trace(refs.parts[0])[0]
                return self._joined(keys, zip(*map(self._origins, refs.parts), strict=True))
            case Zipped():
                return self.trace(refs.parts[0])
            case Merged():
                return scatter_traces([(self.trace(refs.parts[n]), rows) for n, rows in places(refs.which)])
            case Relabelled() if refs.records is not None:
                return refs.keys, np.full(len(refs), refs.source), refs.records
            case Relabelled():
                return refs.keys, *self.trace(refs.input)[1:]
        assert self.store and isinstance(refs, Stored)
        return self.store.trace(refs)

    def _origins(self, refs: Refs) -> list[tuple[int, int]]:
        return list(zip(*(array.tolist() for array in self.trace(refs)[1:]), strict=True))

    def _joined(self, keys: Hashes, groups: Iterable[Iterable[tuple[int, int]]]) -> Trace:
        assert self.runtime.lineage
        sources, records = np.array(list(map(self.runtime.lineage.join, groups))).T
        return keys, sources, records

    def items(self, refs: Refs, values: Any) -> list[Item]:
        return list(map(Item, values, *(array.tolist() for array in self.trace(refs))))

    @contextmanager
    def calling(self, node: Node, refs: Refs, row: Callable[[], int]) -> Iterator[None]:
        """Record that this thread calls `node` on each of `refs`. `row` returns the current one's index."""
        under_way, thread = self.runtime.under_way, get_ident()
        under_way[thread] = self.runtime, node, row, partial(self.item, refs)
        try:
            yield
        finally:
            under_way[thread] = None

    def item(self, refs: Refs, row: int) -> Item:
        return self.items(refs[row : row + 1], [None])[0]

    def recover(
        self, node: Node, refs: Refs, row: int, error: BaseException, again: Callable[[], Any]
    ) -> Any:
        return self.runtime.recover(node, self.item(refs, row), error, again)

    def call_all(self, node: Elementwise, fn: Function, inputs: list[Any], refs: Refs) -> list[Any]:
        """Call `fn` on each input in a plain loop. An exception becomes that element's Failure."""
        results: list[Any] = []
        remaining, began = iter(inputs), perf_counter()
        with self.calling(node, refs, results.__len__):
            while len(results) < len(inputs):
                if results and not node.sequential:
                    self._slicer.watch_growth(results, len(inputs), began)
                try:
                    for value in islice(remaining, _UNWATCHED_CALLS):
                        results.append(fn(value))
                except ELEMENT_ERRORS as error:
                    results.append(self.recover(node, refs, len(results), error, partial(fn, value)))
        return results

    def call_singly(self, node: Elementwise, fn: Function, inputs: list[Any], refs: Refs) -> list[Any]:
        """Do as `call_all`, for an `fn` that goes through `Runtime.call`. A worker's evaluator overrides both."""
        return self.call_all(node, fn, inputs, refs)

    def _node(self, number: int, kind: type[NodeKind]) -> NodeKind:
        node = self.runtime.nodes[number]
        assert isinstance(node, kind)
        return node

    def _read(self, refs: Records, allocate: Allocate, copy: bool) -> Values:
        node = self.runtime.nodes[refs.node]
        caller = self.runtime.caller if node.guards_results else None
        together = self.runtime.may_loop(node) and (not caller or caller.may_keep(node, read_only=not copy))
        values = self._read_together(node, refs, allocate) if together else []
        if caller and isinstance(values, list):
            caller.check_kept(node, values, [])
        if isinstance(values, list) and len(values) < len(refs):
            # The rest are read one at a time, so that only the bad record fails.
            for item in self.items(refs[len(values) :], [None] * len(refs)):
                values.append(self.runtime.call(node, item, read_one, node, item.record))
        return values

    def _read_together(self, node: Node, refs: Records, allocate: Allocate) -> Values:
        """Return the records up to the first that fails."""
        values: list[Any] = []
        began = perf_counter()
        try:
            with self.calling(node, refs, values.__len__):
                read = node.user.read_into(refs.indices, allocate)
                if isinstance(read, Columns | list) and len(read) == len(refs):
                    return read
                remaining = iter(read)
                for expected in count(_UNWATCHED_CALLS, _UNWATCHED_CALLS):
                    values.extend(islice(remaining, _UNWATCHED_CALLS))
                    if len(values) < expected:
                        break
                    self._slicer.watch_growth(values, len(refs), began)
        except ELEMENT_ERRORS as error:
            if len(refs) == 1:
                values.append(self.recover(node, refs, 0, error, partial(read_one, node, refs.indices[0])))
        return values

    def _apply(self, refs: Applied, copy: bool) -> Values:
        node, runtime = self._node(refs.node, Elementwise), self.runtime
        given = self.values(refs.input)
        if not runtime.watch and (columns := node.apply_to_all(given)):
            return columns
        inputs = given if isinstance(given, list) else list(given)
        types = self._types(inputs)
        if not runtime.watch and Failure not in types:
            with self.calling(node, refs, int):
                if results := node.apply_to_many(inputs, lambda: self.trace(refs.input)[0].tolist()):
                    return results
        starts_series = node.sequential and refs.numbers is not None and not refs.numbers.all()
        fn = None if Failure in types or starts_series else node.plain_function(types)
        if fn is None or not runtime.may_loop(node):
            numbers = [0] * len(refs) if refs.numbers is None else refs.numbers.tolist()
            pairs = list(zip(self.items(refs.input, inputs), numbers, strict=True))
            return self.call_singly(node, lambda pair: node.process(runtime, *pair), pairs, refs)
        if not (caller := runtime.caller):
            return self.call_all(node, fn, inputs, refs)
        if not caller.may_keep(node, read_only=not copy):
            return self.call_all(node, caller.protected(node, fn), inputs, refs)
        results = self.call_all(node, fn, inputs, refs)
        types = self._types(results)
        if types <= IMMUTABLE:
            self._last_types = results, types
        else:
            caller.check_kept(node, results, inputs)
        return results

    def _types(self, values: list[Any]) -> set[type]:
        """Return the values' types. This costs as much as making small values, so the last result is reused."""
        last, self._last_types = self._last_types, None
        return last[1] if last and last[0] is values else set(map(type, values))

    def _zip(self, refs: Zipped, copy: bool) -> Values:
        structure = self.runtime.nodes[refs.node].user
        parts = [self.values(part, copy=copy) for part in refs.parts]
        if len(stacked := [part.arrays for part in parts if isinstance(part, Columns)]) == len(parts):
            return Columns(len(refs), fill(structure, stacked))
        return [first_failure(row) or fill(structure, row) for row in zip(*parts, strict=True)]

    def _group(self, refs: Grouped, allocate: Allocate, copy: bool) -> Values:
        node = self._node(refs.node, Grouping)
        if node.stacks and len(refs) == 1:
            return self._stack_as_made(node, refs, allocate, copy)
        return self._group_all(node, refs, allocate, copy)

    def _stack_as_made(self, node: Grouping, refs: Grouped, allocate: Allocate, copy: bool) -> Values:
        """Make one batch, copying each slice of members into it while the slice is still in the CPU's cache."""
        stacker = Stacker(len(refs.members), allocate)
        columns: list[Values] = []  # Slices stay as columns for as long as all of them are.
        made = 0
        for part in self.slices(refs.members, node.id):
            direct = len(part) == len(refs.members) and type(part) in (Records, Stored)
            members = self.values(part, allocate if direct else np.empty, copy=False)
            if isinstance(members, list) and (failure := first_failure(members)):
                return [failure]
            if isinstance(members, Columns) and made == sum(map(len, columns)):
                columns.append(members)
            else:
                stacker.add(chain(*columns, members))
                columns = []
            made += len(part)
        if columns:
            whole = concatenate(columns, allocate)
            if isinstance(whole, Columns):
                if copy and len(columns) == 1:  # Joining several slices has copied them already.
                    whole = _owned(whole, refs)
                if is_plain(whole):
                    return [whole.arrays]
                if batch := node.combine_columns(whole, np.array([0, len(whole)]), allocate):
                    return batch
            stacker.add(whole)
        try:
            return [stacker.result()]
        except ELEMENT_ERRORS as error:
            return [self.runtime.failure(node, self.item(refs, 0), error)]

    def _group_all(self, node: Grouping, refs: Grouped, allocate: Allocate, copy: bool) -> Values:
        runtime = self.runtime
        direct = node.stacks and type(refs.members) in (Records, Stored)  # Their columns become the batches.
        writable = copy if node.passes_members else node.keeps_members
        members = self.values(refs.members, allocate if direct else np.empty, writable)
        if copy and not writable and isinstance(members, Columns):
            members = _owned(members, refs)
        spans = list(pairwise(refs.bounds.tolist()))
        if node.stacks and isinstance(members, list):
            types = self._types(members)
            column = objects(members) if types == {str} else stack_scalars(members, types)
            members = members if column is None else Columns(len(members), column)
        if isinstance(members, Columns) and (batches := node.combine_columns(members, refs.bounds, allocate)):
            return batches
        members = self.items(refs.members, members) if node.wants_items else list(members)
        if not runtime.watch and (groups := node.combine_all(members, refs.bounds, allocate)):
            return groups
        numbers = [0] * len(refs) if refs.numbers is None else refs.numbers.tolist()

        def combine(firsts: Iterable[Item]) -> list[Any]:
            groups = zip(firsts, spans, numbers, strict=False)
            return [node.process(runtime, first, members[a:b], n, allocate) for first, (a, b), n in groups]

        if not node.calls_user and not runtime.watch:
            # Only an error needs to know where a group came from, and finding out takes time.
            untraced = combine(repeat(Item(None, 0, node.id, 0)))
            if not first_failure(untraced):
                return untraced
        return combine(self.items(refs, spans))


def _owned(members: Columns, refs: Grouped) -> Columns:
    """Copy columns that may be views of stored rows, since their batches go to a function that may write to them."""
    if type(refs.members) is Records:
        return members
    return Columns(len(members), pick(members.arrays, np.arange(len(members))))


def scatter_traces(parts: list[tuple[Any, Indices]]) -> Trace:
    total = sum(len(chosen) for _, chosen in parts)
    trace = np.empty(total, np.uint64), np.empty(total, np.int64), np.empty(total, np.int64)
    for part, chosen in parts:
        for whole, array in zip(trace, part, strict=True):
            whole[chosen] = array
    return trace


def read_one(source: Node, index: int) -> Any:
    (value,) = source.user.read(np.array([index], np.int64))
    return value


def read_in_order(node: Node, runtime: Runtime, pass_: Pass, wanted: IndexSet = EVERYTHING) -> Iterator[Item]:
    """Iterate an indexed node through `locate`, so that what it leaves out is never made."""
    evaluator = Evaluator(runtime)
    total = (wanted.before(node.cardinality) if node.cardinality >= 0 else wanted).count
    # A user's function runs only when its element is due, as a debugger expects.
    lazy = any(other.calls_user for other in node.fused())
    start, count = 0, 16
    while total is None or start < total:
        stop = start + count if total is None else min(start + count, total)
        refs = node.locate(as_indices(wanted.run(start, stop)), pass_)
        singly = (refs[n : n + 1] for n in range(stop - start))
        for part in singly if lazy else evaluator.slices(refs, None, 16):
            yield from evaluator.items(part, evaluator.values(part))
        start, count = stop, min(2 * count, 1024)
