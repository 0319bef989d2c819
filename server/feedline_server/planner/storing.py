"""Stages that leave their rows in the heap, and the streams of those rows."""

from collections.abc import Callable
from math import ceil
from typing import Any

import numpy as np

from feedline_engine.kinds import Measuring
from feedline_engine.operators.batching import Batch
from feedline_engine.plan import Node
from feedline_protocol.elements.collate import objects
from feedline_protocol.messages import Action, Done
from feedline_protocol.refs import Refs, Stored
from feedline_protocol.shm.segments import address_of
from feedline_server.planner.agenda import FEW_STAGES
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import PlannedTask, Stage
from feedline_server.planner.stream import Backlog, Stream

_LEAST_TASK_BYTES, _LEAST_DEPTH = 512 << 10, 2  # A stage that is one of many still gets this much.


class StoringStage(Stage):
    """Makes a node's elements and leaves them in the heap."""

    action = Action.STORE
    most_task_bytes = 4 << 20  # One row that waits in a shuffle buffer holds its whole segment.
    scope: Scope

    def __init__(self, scope: Scope, node: Node, source: Stream) -> None:
        super().__init__(scope, node, source)
        self.unordered = node.id in scope.unordered_nodes
        scope.stages[self] = None
        scope.agenda.add(self)

    @property
    def _share(self) -> float:
        """Its share of the job's read-ahead, or 1 if the job has only a few stages."""
        stages = len(self.scope.stages)
        return 1 if stages <= FEW_STAGES else self.scope.agenda.share(self.node.id, stages)

    @property
    def read_ahead_bytes(self) -> int:
        return int(self.scope.read_ahead_bytes() * self._share)

    @property
    def task_bytes(self) -> int:
        if (share := self._share) == 1:
            return super().task_bytes
        shrunk = max(_LEAST_TASK_BYTES, int(self.most_task_bytes * FEW_STAGES * share))
        return min(self.most_task_bytes, shrunk, self.read_ahead_bytes // (2 * self.depth + 2) + 1)

    @property
    def depth(self) -> int:
        return self._shrunk(super().depth)

    @property
    def stalled_depth(self) -> int:
        return self._shrunk(super().stalled_depth)

    def _shrunk(self, depth: int) -> int:
        if len(self.scope.stages) <= FEW_STAGES:
            return depth
        return min(depth, max(_LEAST_DEPTH, ceil(depth * FEW_STAGES * self._share)))

    def note_asked(self) -> None:
        """Note that the stage which is being asked for a task reads this one's rows."""
        self.consumer = self.scope.agenda.asking

    def finish(self, planned: PlannedTask, done: Done) -> None:
        wrote = done.kept is None and done.produced > 0
        # Rows that are only stored may be a cache's, which should not keep spare room for good.
        self.takes_offers = wrote and self.action in (Action.EXPAND, Action.MEASURE)
        self.scope.agenda.record(self.node.id, done.seconds)
        if not wrote:
            planned.segment = None
        super().finish(planned, done)

    def pop_finished(self) -> PlannedTask | None:
        for planned in self.tasks:
            if planned.done:
                self.remove(planned)
                return planned
            if not self.unordered:
                break
        return None

    def remove(self, planned: PlannedTask) -> None:
        self.tasks.remove(planned)
        self.held_bytes -= planned.nbytes
        self.scope.agenda.add(self)

    def pin_to(self, worker: int) -> None:
        """Keep the stage's tasks on one worker, which holds its function's state."""
        self.scope.assigned_workers[self.node.id] = worker
        for planned in self.waiting:
            planned.worker = worker

    def close(self) -> None:
        if not self.closed:
            del self.scope.stages[self]
        super().close()


class MeasuringStage(StoringStage):
    """Stores the node's last input, and reports the node's measure of each row."""

    action = Action.MEASURE

    def __init__(self, scope: Scope, node: Measuring, source: Stream) -> None:
        super().__init__(scope, node, source)
        self.unordered &= node.accepts_any_order  # These rows are the node's input.
        self._resume_state = node.resume_state

    def pop_finished(self) -> PlannedTask | None:
        planned = super().pop_finished()
        if planned and planned.done and self._resume_state:
            self._resume_state.report_measures(
                self.scope.progress_events, planned.position, planned.done.measures
            )
        return planned

    def made_nodes(self) -> list[Node]:
        return list(self.node.inputs[-1].fused())


def rows_of(*runs: PlannedTask) -> Stored:
    """Return the rows of one task that kept input rows, or of any number of tasks that wrote segments."""
    if isinstance(kept := runs[0].kept, Stored):
        return kept
    addresses, bounds, segments = [], [0], []
    reported: list[Any] = []
    sizes = []
    for planned in runs:
        assert planned.done
        if planned.done.sizes is not None:
            sizes.append(planned.done.sizes)
        if segment := planned.segment:
            addresses.append(address_of(segment.heap.file, segment.offset))
            bounds.append(bounds[-1] + planned.done.produced)
            segments.append(segment)
            segment.movable_rows = planned.done.produced
            reported += planned.done.measures
    measures = None
    if runs[0].stage.action == Action.MEASURE:
        measures = objects(reported)
    elif sizes:
        measures = np.concatenate(sizes)
    first_rows = np.zeros(len(segments), np.int64)
    return Stored(np.array(addresses, np.int64), first_rows, np.array(bounds), objects(segments), measures)


class StoredStream(Stream):
    """The rows of a storing stage, in order."""

    gives_stored_rows = True

    def __init__(self, stage: StoringStage) -> None:
        super().__init__()
        self.stage, self._rows = stage, Backlog()

    def pull(self, limit: int) -> Refs | None:
        self.stage.note_asked()
        # Their references are made together, since each numpy call is costly.
        written: list[PlannedTask] = []
        missing = limit - len(self._rows)
        while missing > 0 and (planned := self.stage.pop_finished()):
            assert planned.done
            missing -= planned.done.produced
            if planned.kept is None:
                written.append(planned)
                continue
            if written:
                self._rows.add(rows_of(*written))
                written.clear()
            self._rows.add(planned.kept)
        if written:
            self._rows.add(rows_of(*written))
        refs = self._rows.take(limit)
        self.ended = self.stage.exhausted and not self._rows
        return refs

    def close(self) -> None:
        super().close()
        self._rows = Backlog()
        self.stage.close()


class SpreadStage(StoringStage):
    """Makes the members of a few batches on all workers, where `prefetch(n)` would otherwise leave most idle."""

    def __init__(self, scope: Scope, batch: Batch, source: Stream, most_batches: Callable[[], int]) -> None:
        super().__init__(scope, batch.input, source)
        self._size, self._most_batches = batch.size, most_batches

    def may_grow(self) -> bool:
        self.scope.agenda.ask_again = True  # The trainer's credits move its limit.
        return self.position < self._most_batches() * self._size and super().may_grow()

    def task_length(self) -> int:
        allowed = self._most_batches() * self._size - self.position
        return max(1, min(super().task_length(), allowed, -(-self._size // self.most_running)))


class CursorStage(StoringStage):
    """Runs a sequential operator on one worker. If that dies, it replays its input and drops what it gave."""

    def __init__(self, scope: Scope, node: Node, open_source: Callable[[], Stream]) -> None:
        super().__init__(scope, node, open_source())
        self.most_running = 1
        self._open_source = open_source
        self._made = self._given = 0  # The rows made since the last restart, and the rows given in all.
        self._crashed = False

    def new_task(self, refs: Refs, position: int) -> PlannedTask:
        return PlannedTask(self, refs, position, self.scope.assigned_workers.get(self.node.id))

    def task_length(self) -> int:
        # No task lies across the end of the replay.
        return min(self.sizer.length, self._given - self._made or self.sizer.length)

    def start(self, planned: PlannedTask, worker: int) -> None:
        super().start(planned, worker)
        self.pin_to(worker)

    def finish(self, planned: PlannedTask, done: Done) -> None:
        super().finish(planned, done)
        self._made += done.consumed
        if self._made <= self._given:
            self.remove(planned)
        self._given = max(self._given, self._made)

    def put_back(self, planned: PlannedTask) -> None:
        """The task stays unfinished until `worker_lost` drops it."""
        self._stop(planned)

    def record_crash(self, planned: PlannedTask) -> None:
        self._crashed = True

    def must_announce_calls(self, planned: PlannedTask) -> bool:
        return self._crashed

    def worker_lost(self, worker: int) -> None:
        if self.scope.assigned_workers.get(self.node.id) != worker:
            return
        if self.source.ended and all(planned.done for planned in self.tasks) and self._made == self._given:
            return
        while self.tasks and not self.tasks[-1].done:
            self.tasks.pop()
        self.waiting.clear()
        self.source.close()
        self.source, self._made = self._open_source(), 0
