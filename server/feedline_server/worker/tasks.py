"""Running one task: making its elements and writing them where they are wanted."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from feedline_protocol.columns import Values
from feedline_protocol.errors import PipelineError
from feedline_protocol.evaluator import Evaluator
from feedline_protocol.heap_layout import lay_out_piece
from feedline_protocol.layout import UnpicklableRows, write_column
from feedline_protocol.messages import Done, Task
from feedline_protocol.refs import Refs
from feedline_protocol.structure import leaves
from feedline_server.worker.storage import BlockWriter, Storage

Written = TypeVar("Written")


def deliver(task: Task, evaluator: Evaluator, storage: Storage) -> Done:
    deadline = perf_counter() + task.seconds
    refs, writer = evaluator.resolve(task.refs), BlockWriter(storage, task.block)
    tables, consumed = [], 0
    for part in evaluator.slices(refs, (task.node, task.action)):
        values = evaluator.values(part, writer.allocate, copy=False)
        tables.append(
            (len(part), _write(lambda rows: write_column(rows, writer), values, part, task, evaluator))
        )
        consumed += len(part)
        if perf_counter() > deadline or writer.size > task.nbytes:
            break
    inline = writer.finish()
    return Done(consumed, consumed, writer.size, tuple(tables), inline, evaluator.appetite(refs))


def store(task: Task, evaluator: Evaluator, storage: Storage) -> Done:
    deadline = perf_counter() + task.seconds
    refs = evaluator.resolve(task.refs)
    values: list[Any] = []
    nbytes = 0
    for part in evaluator.slices(refs, (task.node, task.action)):
        values += evaluator.values(part, copy=False)
        nbytes += len(part) * rough_size(values[-1])
        if perf_counter() > deadline or nbytes > task.nbytes:
            break
    made = refs[: len(values)]
    piece = _write(lambda rows: lay_out_piece(rows, evaluator.trace(made)), values, made, task, evaluator)
    storage.write_piece(piece)
    return Done(len(values), len(values), piece.size, appetite=evaluator.appetite(refs))


def rough_size(value: Any) -> int:
    return sum(
        len(leaf) if isinstance(leaf, str | bytes) else getattr(leaf, "nbytes", 8) for leaf in leaves(value)
    )


def _write(
    write: Callable[[Values], Written], values: Values, refs: Refs, task: Task, evaluator: Evaluator
) -> Written:
    """Write `values`, with a failure in place of each that cannot leave this process."""
    while True:
        try:
            return write(values)
        except UnpicklableRows as unpicklable:
            values = list(values)
            for row, error in unpicklable.errors.items():
                advice = PipelineError(
                    f"its result cannot be sent on: {error}. Return arrays or other plain data."
                )
                values[row] = evaluator.fail(evaluator.runtime.nodes[task.node], refs, row, advice)
