"""Running a task whose inputs each give any number of rows, such as one of `filter` or `flat_map`."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from time import perf_counter

import numpy as np

from feedline_engine.evaluator import Evaluator, Trace
from feedline_engine.kinds import Expanding
from feedline_engine.order.index_set import IndexSet
from feedline_engine.runtime import Item, Items, pick_outputs
from feedline_protocol.elements.columns import Values, pile, rough_bytes, take
from feedline_protocol.elements.structure import rough_size
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.messages import Done, Task
from feedline_protocol.refs import Refs, Stored
from feedline_server.autotune.estimates import TASK_SECONDS
from feedline_server.worker.storage import Storage
from feedline_server.worker.tasks import store_rows

Cursor = Iterator[Item | Items]

_WEIGH_EVERY = 1 << 12  # Measuring a row's size is costly, so one is measured in about so many bytes.


class _Rows:
    """The rows that an expanding task has made so far."""

    def __init__(self) -> None:
        self.count = self.nbytes = 0
        self._parts: list[tuple[Values, Callable[[], Trace]]] = []
        self._loose: list[Item] = []
        self.chosen: list[Indices] = []  # the inputs that were kept as they are
        self.sizes: list[Indices] = []  # Some sources give the size of each row.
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
            may_filter_at_once = not node.fans_out and not parts and runtime.may_loop(node)
            kept = node.kept_rows(values, calling) if may_filter_at_once else None
            if kept is not None:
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
