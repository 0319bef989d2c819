"""Stages that leave their rows in the heap, and the streams of those rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline_engine.kinds import Measuring
from feedline_engine.operators.batching import Batch
from feedline_engine.plan import Node
from feedline_protocol.elements.collate import objects
from feedline_protocol.messages import Action, Done
from feedline_protocol.refs import Refs, Stored
from feedline_protocol.shm.segments import address_of
from feedline_server.memory.heap import Segment
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import Run, Stage
from feedline_server.planner.stream import Backlog, Stream


class StoringStage(Stage):
    """Makes a node's elements and leaves them in the heap."""

    action = Action.STORE
    most_task_bytes = 4 << 20  # one row that waits in a shuffle buffer holds its whole piece

    def __init__(self, scope: Scope, node: Node, source: Stream) -> None:
        super().__init__(scope, node, source)
        self.unordered = node.id in scope.unordered_nodes
        scope.stages.append(self)
        scope.unfinished = True  # it may open in the middle of a turn

    def finish(self, run: Run, done: Done) -> None:
        wrote = done.kept is None and done.produced > 0
        # Rows that are only stored may be a cache's, which should not keep spare room for good.
        self.takes_offers = wrote and self.action in (Action.EXPAND, Action.MEASURE)
        if not wrote:
            run.segment = None
        super().finish(run, done)

    def pop_finished(self) -> Run | None:
        for run in self.runs:
            if run.done:
                self.runs.remove(run)
                self.held_bytes -= run.nbytes
                return run
            if not self.unordered:
                break
        return None

    def close(self) -> None:
        if not self.closed:
            self.scope.stages.remove(self)
        super().close()


class MeasuringStage(StoringStage):
    """Stores the node's last input, and reports the node's measure of each row."""

    action = Action.MEASURE

    def __init__(self, scope: Scope, node: Measuring, source: Stream) -> None:
        super().__init__(scope, node, source)
        self.unordered &= node.order_blind  # these rows are the node's input
        self._resume_state = node.resume_state

    def pop_finished(self) -> Run | None:
        run = super().pop_finished()
        if run and run.done and self._resume_state:
            self._resume_state.report_measures(self.scope.progress_events, run.position, run.done.measures)
        return run

    def made_nodes(self) -> list[Node]:
        return list(self.node.inputs[-1].fused())


def segment_rows(segment: Segment | None, start: int, stop: int) -> Stored:
    address = address_of(segment.heap.file, segment.offset) if segment else 0
    return Stored(np.array([address]), np.array([start]), np.array([0, stop - start]), objects([segment]))


def rows_of(*runs: Run) -> Stored:
    """The rows of finished runs of one stage: of one that kept rows, or of any number that wrote pieces."""
    if isinstance(kept := runs[0].kept, Stored):
        return kept
    addresses, bounds, segments = [], [0], []
    measures: list[Any] = []
    for run in runs:
        assert run.done
        if segment := run.segment:
            addresses.append(address_of(segment.heap.file, segment.offset))
            bounds.append(bounds[-1] + run.done.produced)
            segments.append(segment)
            measures += run.done.measures
    return Stored(
        np.array(addresses, np.int64),
        np.zeros(len(segments), np.int64),
        np.array(bounds),
        objects(segments),
        objects(measures) if runs[0].stage.action == Action.MEASURE else None,
    )


class StoredStream(Stream):
    """The rows of a storing stage, in order."""

    def __init__(self, stage: StoringStage) -> None:
        super().__init__()
        self.stage, self._rows = stage, Backlog()

    def pull(self, limit: int) -> Refs | None:
        written: list[Run] = []  # their references are made at once, as numpy is slow to start
        missing = limit - len(self._rows)
        while missing > 0 and (run := self.stage.pop_finished()):
            assert run.done
            missing -= run.done.produced
            if run.kept is None:
                written.append(run)
                continue
            if written:
                self._rows.add(rows_of(*written))
                written.clear()
            self._rows.add(run.kept)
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
        return self.position < self._most_batches() * self._size and super().may_grow()

    def run_length(self) -> int:
        allowed = self._most_batches() * self._size - self.position
        return max(1, min(super().run_length(), allowed, -(-self._size // self.most_running)))


class CursorStage(StoringStage):
    """If its worker dies, it reads its input again from the start, and drops what it has already given."""

    def __init__(self, scope: Scope, node: Node, open_source: Callable[[], Stream]) -> None:
        super().__init__(scope, node, open_source())
        self.most_running = 1
        self._open_source = open_source
        self._made = self._given = 0  # since the last start, and in all
        self._crashed = False

    def new_run(self, refs: Refs, position: int) -> Run:
        return Run(self, refs, position, self.scope.homes.get(self.node.id))

    def run_length(self) -> int:
        # No run lies across the end of the replay.
        return min(self.sizer.length, self._given - self._made or self.sizer.length)

    def start(self, run: Run, worker: int) -> None:
        super().start(run, worker)
        self.scope.homes[self.node.id] = worker
        for waiting in self.waiting:
            waiting.worker = worker

    def finish(self, run: Run, done: Done) -> None:
        super().finish(run, done)
        self._made += done.consumed
        if self._made <= self._given:
            self.runs.remove(run)
            self.held_bytes -= run.nbytes
        self._given = max(self._given, self._made)

    def put_back(self, run: Run) -> None:
        """The run stays unfinished until `worker_lost` drops it."""
        self._stop(run)

    def record_crash(self, run: Run) -> None:
        self._crashed = True

    def is_careful(self, run: Run) -> bool:
        return self._crashed

    def worker_lost(self, worker: int) -> None:
        if self.scope.homes.get(self.node.id) != worker:
            return
        if self.source.ended and all(run.done for run in self.runs) and self._made == self._given:
            return
        while self.runs and not self.runs[-1].done:
            self.runs.pop()
        self.waiting.clear()
        self.source.close()
        self.source, self._made = self._open_source(), 0
