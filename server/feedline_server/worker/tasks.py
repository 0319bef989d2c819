"""Running one task: making its elements and writing them where they are wanted."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from feedline_protocol.columns import Values, concatenate, rough_bytes
from feedline_protocol.errors import PipelineError
from feedline_protocol.evaluator import Evaluator, Trace
from feedline_protocol.kinds import Measuring
from feedline_protocol.layout.block_writer import BlockWriter
from feedline_protocol.layout.pieces import lay_out_piece
from feedline_protocol.layout.writing import Buffer, UnpicklableRows, write_column
from feedline_protocol.operators.caching import Shelve
from feedline_protocol.runtime import Item, users_operators
from feedline_protocol.transport.messages import Action, Done, Task
from feedline_server.worker.storage import Storage

Written = TypeVar("Written")


def deliver(task: Task, evaluator: Evaluator, storage: Storage) -> Done:
    deadline = perf_counter() + task.seconds

    def room(nbytes: int) -> Buffer:
        # The task keeps the block, in case it has to run again.
        task.block, buffer = storage.reserve_block(nbytes, task.block)
        return buffer

    refs, writer = evaluator.resolve(task.refs), BlockWriter(room, task.block is not None)
    tables, consumed = [], 0
    for part, values in evaluator.made_slices(refs, (task.node, task.action), writer.allocate, copy=False):
        column, _ = _write(
            lambda v: write_column(v, writer), values, partial(evaluator.trace, part), task, evaluator
        )
        tables.append((len(part), column))
        consumed += len(part)
        if perf_counter() > deadline or writer.size > task.nbytes:
            break
    evaluator.runtime.check_calls()
    inline = writer.finish()
    return Done(consumed, consumed, writer.size, tuple(tables), inline, evaluator.appetite(refs))


def store(task: Task, evaluator: Evaluator, storage: Storage) -> Done:
    deadline, node = perf_counter() + task.seconds, evaluator.runtime.nodes[task.node]
    if isinstance(node, Shelve) and not len(task.refs):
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
    if task.action == Action.SHELVE:
        assert isinstance(node, Shelve)
        node.write(task.position, list(values))
    return Done(len(values), len(values), size, appetite=evaluator.appetite(refs), measures=tuple(measures))


def store_rows(
    values: Values, trace: Trace, task: Task, evaluator: Evaluator, storage: Storage
) -> tuple[int, Values]:
    """Leave rows in the heap. Return their size, and the rows as they were stored."""
    evaluator.runtime.check_calls()
    piece, values = _write(lambda rows: lay_out_piece(rows, trace), values, lambda: trace, task, evaluator)
    if not task.block or not storage.write_if_suited(piece, task.block):
        storage.write_piece(piece)
    return piece.size, values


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
