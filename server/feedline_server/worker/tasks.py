"""Running one task: making its elements, writing them where they are wanted, and noting the files that it reads."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from feedline_engine.evaluator import Evaluator, Trace
from feedline_engine.kinds import Measuring
from feedline_engine.operators.caching import WriteChunks
from feedline_engine.runtime import Item, Runtime, users_operators
from feedline_protocol.elements.columns import Values, concatenate, rough_bytes
from feedline_protocol.errors import PipelineError
from feedline_protocol.messages import Action, Done, Task
from feedline_protocol.refs import Positions, as_indices
from feedline_protocol.shm.segments import lay_out_segment
from feedline_protocol.shm.writing import BlockWriter, Buffer, UnpicklableRows, write_column
from feedline_server.worker.storage import Storage

Written = TypeVar("Written")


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
