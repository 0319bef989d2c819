"""Running one task: making its elements, writing them where they are wanted, and noting the files that it reads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from feedline_engine.evaluator import Evaluator, Trace
from feedline_engine.kinds import Expanding, Measuring
from feedline_engine.operators.caching import WriteChunks
from feedline_engine.order.index_set import IndexSet
from feedline_engine.runtime import Item, Items, Runtime, pick_outputs, users_operators
from feedline_protocol.elements.columns import Values, concatenate, pile, rough_bytes, take
from feedline_protocol.elements.structure import rough_size
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.messages import Action, Done, Task
from feedline_protocol.refs import Positions, Refs, Stored, as_indices
from feedline_protocol.shm.segments import lay_out_segment
from feedline_protocol.shm.writing import BlockWriter, Buffer, UnpicklableRows, write_column
from feedline_server.autotune.estimates import TASK_SECONDS
from feedline_server.worker.storage import Storage

Written = TypeVar("Written")
Cursor = Iterator[Item | Items]

_WEIGH_EVERY = 1 << 12  # bytes of rows; small rows are weighed less often


def deliver(task: Task, evaluator: Evaluator, storage: Storage) -> Done:
    """Make elements for a trainer, in a block or in the reply itself."""
    deadline = perf_counter() + task.seconds

    def room(nbytes: int) -> Buffer:
        # The task keeps the block, in case it has to run again.
        task.block, buffer = storage.reserve_block(nbytes, task.block)
        return buffer

    refs, writer = evaluator.resolve(task.refs), BlockWriter(room, task.block is not None)
    tables, consumed = [], 0
    for part, values in evaluator.made_slices(refs, (task.node, task.action), writer.allocate, copy=False):
        trace = partial(evaluator.trace, part)
        column, _ = _write(lambda v: write_column(v, writer), values, trace, task, evaluator)
        tables.append((len(part), column))
        consumed += len(part)
        if perf_counter() > deadline or writer.size > task.nbytes:
            break
    evaluator.runtime.check_calls()
    inline = writer.finish()
    return Done(consumed, consumed, writer.size, tuple(tables), inline, evaluator.min_inputs(refs))


def store(task: Task, evaluator: Evaluator, storage: Storage) -> Done:
    """Make rows and leave them in the heap. The action may also ask for their measures, or for a chunk."""
    deadline, node = perf_counter() + task.seconds, evaluator.runtime.nodes[task.node]
    if isinstance(node, WriteChunks) and not len(task.refs):
        return Done(0, 0, measures=(node.finish(task.position),))
    refs = evaluator.resolve(task.refs)
    parts: list[Values] = []
    measures: list[Any] = []
    nbytes = 0
    copy = task.action == Action.MEASURE and node.calls_user
    for part, values in evaluator.made_slices(refs, (task.node, task.action), copy=copy):
        if task.action == Action.MEASURE:
            assert isinstance(node, Measuring)
            with evaluator.runtime.meter.timing(node.id):
                items = evaluator.items(part, values)
                measures += [node.measured(evaluator.runtime, item) for item in items]
            if None in measures[-len(items) :]:
                values = [item.value for item in items]
        parts.append(values)
        nbytes += rough_bytes(values)
        if perf_counter() > deadline or nbytes > task.nbytes:
            break
    values = concatenate(parts)
    size, values = store_rows(values, evaluator.trace(refs[: len(values)]), task, evaluator, storage)
    done = Done(
        len(values), len(values), size, min_inputs=evaluator.min_inputs(refs), measures=tuple(measures)
    )
    if task.action == Action.WRITE_CHUNKS:
        assert isinstance(node, WriteChunks)
        positions = np.arange(task.position, task.position + len(values))
        if node.by_position and isinstance(task.refs, Positions):
            positions = as_indices(task.refs.positions)[: len(values)]
        written, done.had_room = node.write(positions, list(values), node.by_position)
        done.written = written if node.by_position else None
    return done


def store_rows(
    values: Values, trace: Trace, task: Task, evaluator: Evaluator, storage: Storage
) -> tuple[int, Values]:
    """Leave rows in the heap. Return their size, and the rows as they were stored."""
    evaluator.runtime.check_calls()
    segment, values = _write(lambda v: lay_out_segment(v, trace), values, lambda: trace, task, evaluator)
    if not task.block or not storage.write_if_suited(segment, task.block):
        storage.write_segment(segment)
    return segment.size, values


def _write(
    write: Callable[[Values], Written],
    values: Values,
    trace: Callable[[], Trace],
    task: Task,
    evaluator: Evaluator,
) -> tuple[Written, Values]:
    """Write `values`, with a failure in place of each that cannot leave this process."""
    while True:
        try:
            return write(values), values
        except UnpicklableRows as unpicklable:
            values, runtime, traced = list(values), evaluator.runtime, trace()
            last = runtime.nodes[task.node]
            maker = next(iter(users_operators(last)), last)
            for row, error in unpicklable.errors.items():
                advice = PipelineError(
                    f"its result cannot be sent on: {error}. Return arrays or other plain data, and keep "
                    "handles inside the function or behind Dataset.from_factory."
                )
                item = Item(None, *(int(array[row]) for array in traced))
                values[row] = runtime.failure(maker, item, advice)


def tracking_files(runtime: Runtime, task: Task) -> AbstractContextManager[None]:
    """Record the files that a task reads, for each cache on disk that it feeds."""
    # Nodes are numbered after their inputs, so those that feed a cache come just before it.
    first = task.node if task.action == Action.WRITE_CHUNKS else task.node + 1
    caches = [
        later
        for later in runtime.nodes[first:]
        if type(later) is WriteChunks and later.tracks_files and later.id - later.extent < task.node
    ]
    return _tracking(runtime, caches) if caches else nullcontext()


@contextmanager
def _tracking(runtime: Runtime, caches: list[WriteChunks]) -> Iterator[None]:
    with ExitStack() as stack:
        for cache in caches:
            tracker = cache.tracker(runtime)
            stack.callback(cache.record_files, tracker)
            stack.enter_context(tracker)
        yield


class _Rows:
    """The rows that an expanding task has made so far."""

    def __init__(self) -> None:
        self.count = self.nbytes = 0
        self._parts: list[tuple[Values, Callable[[], Trace]]] = []
        self._loose: list[Item] = []
        self.chosen: list[Indices] = []  # the inputs that were kept as they are
        self.sizes: list[Indices] = []  # of the rows, if they come with any
        self._row_bytes = self._unweighed = 0

    def add(self, found: Item | Items) -> None:
        if isinstance(found, Item):
            if self._unweighed <= 0:
                self._row_bytes, self._unweighed = max(rough_size(found.value), 64), _WEIGH_EVERY
            self._unweighed -= self._row_bytes
            self._loose.append(found)
            self.count, self.nbytes = self.count + 1, self.nbytes + self._row_bytes
        else:
            trace = found.keys, np.full(len(found.keys), found.source), found.records
            self.add_part(found.values, lambda: trace)
            if found.sizes is not None:
                self.sizes.append(found.sizes)

    def add_part(self, values: Values, trace: Callable[[], Trace]) -> None:
        """`trace` is called only if the rows are written."""
        if len(values):
            self._gather_loose()
            self._parts.append((values, trace))
            self.count, self.nbytes = self.count + len(values), self.nbytes + rough_bytes(values)

    def result(self) -> tuple[Values, Trace]:
        self._gather_loose()
        keys, sources, records = map(np.concatenate, zip(*(trace() for _, trace in self._parts), strict=True))
        return pile([values for values, _ in self._parts]), (keys, sources, records)

    def _gather_loose(self) -> None:
        if items := self._loose:
            keys = np.array([item.key for item in items], np.uint64)
            trace = keys, np.array([item.source for item in items]), np.array([item.record for item in items])
            self._parts.append(([item.value for item in items], lambda: trace))
            self._loose = []


class _Peeked(Iterator[Item | Items]):
    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self._ahead = cursor, list[Item | Items]()

    def peek(self) -> bool:
        self._ahead += islice(self._cursor, 1)
        return bool(self._ahead)

    def __next__(self) -> Item | Items:
        return self._ahead.pop(0) if self._ahead else next(self._cursor)


class Expander:
    """Runs tasks whose inputs give any number of rows. An input that gives many is left open, as a cursor."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._cursors: dict[int, Cursor] = {}

    def forget(self, cursors: Iterable[int]) -> None:
        for cursor in cursors:
            self._cursors.pop(cursor, None)

    def run(self, task: Task, evaluator: Evaluator) -> Done:
        node = evaluator.runtime.nodes[task.node]
        assert isinstance(node, Expanding)
        rows = _Rows()
        counts: list[int] = []
        refs, cursor_open = evaluator.resolve(task.refs), False
        for outputs in self._outputs(task, node, evaluator, refs, rows, counts):
            before = rows.count
            if not node.fans_out or isinstance(outputs, tuple | list):
                for found in outputs:
                    rows.add(found)
            elif (rest := _drain(iter(outputs), rows, task, node)) is not None:
                self._cursors[task.cursor], cursor_open = rest, True
            counts.append(rows.count - before)
            if cursor_open:
                break
        evaluator.runtime.check_calls()
        cost = evaluator.runtime.meter.of(node.id)
        cost.bytes, cost.elements = rows.nbytes, rows.count
        done = Done(
            len(counts) - cursor_open,
            rows.count,
            cursor_open=cursor_open,
            min_inputs=evaluator.min_inputs(refs),
        )
        done.counts = np.array(counts, np.int32)
        done.sizes = np.concatenate(rows.sizes) if rows.sizes else None
        for kept in rows.chosen:
            done.counts[kept] = 1
        # Pointing at a few of its rows would hold on to a whole segment.
        mostly_kept = sum(map(len, rows.chosen)) == rows.count and 2 * rows.count > len(counts)
        if isinstance(refs, Stored) and mostly_kept:
            done.kept, done.size = np.concatenate(rows.chosen), rows.nbytes
        elif rows.count:
            done.size, _ = store_rows(*rows.result(), task, evaluator, self._storage)
        return done

    def _outputs(
        self, task: Task, node: Expanding, evaluator: Evaluator, refs: Refs, rows: _Rows, counts: list[int]
    ) -> Iterator[Iterable[Item | Items]]:
        """Yield each input's outputs, until the task has had its time or its room."""
        if task.cursor in self._cursors:
            yield self._cursors.pop(task.cursor)
            return
        deadline, runtime, pass_ = perf_counter() + task.seconds, evaluator.runtime, Pass(*task.pass_)
        parts = {number: IndexSet(held, start, 1, stop) for number, held, start, stop in task.parts}
        for part, values in evaluator.made_slices(refs, (task.node, task.action)):
            calling = partial(evaluator.calling, node, part)
            if (
                not node.fans_out
                and not parts
                and runtime.may_loop(node)
                and (kept := node.kept_rows(values, calling)) is not None
            ):
                rows.add_part(take(values, kept), partial(_trace_of, evaluator, part, kept))
                rows.chosen.append(kept + len(counts))
                counts += [0] * len(part)
            else:
                for item in evaluator.items(part, values):
                    if wanted := parts.get(len(counts)):
                        outputs = node.resumed_outputs(runtime, item, pass_, wanted)
                    else:
                        outputs = node.expand(runtime, item, pass_)
                    # After its worker's death, a cursor is replayed up to where it was.
                    yield pick_outputs(outputs, IndexSet.onward(task.skip)) if task.skip else outputs
            if perf_counter() > deadline or rows.nbytes > task.nbytes:
                return


def _trace_of(evaluator: Evaluator, refs: Refs, rows: Indices) -> Trace:
    keys, sources, records = evaluator.trace(refs)
    return keys[rows], sources[rows], records[rows]


def _drain(cursor: Cursor, rows: _Rows, task: Task, node: Expanding) -> Cursor | None:
    """Move rows from a cursor. Return what is left of it, if it was stopped before its end."""
    deadline, room = perf_counter() + TASK_SECONDS, rows.nbytes + task.nbytes // 2
    most = max(1, task.skip) if node.may_block else -1
    for found in cursor:
        rows.add(found)
        if rows.count == most or perf_counter() > deadline:
            return cursor
        if rows.nbytes > room:
            small_runs = isinstance(found, Items) and rough_bytes(found.values) <= task.nbytes // 4
            return _unless_ended(cursor) if small_runs else cursor
    return None


def _unless_ended(cursor: Cursor) -> Cursor | None:
    """Look one run ahead, or a split that just fills its task would need another only to end."""
    rest = cursor if isinstance(cursor, _Peeked) else _Peeked(cursor)
    return rest if rest.peek() else None
