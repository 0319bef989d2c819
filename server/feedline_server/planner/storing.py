"""Stages that leave their rows in the heap, and the streams of those rows."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np

from feedline_engine.kinds import Measuring
from feedline_engine.operators.batching import Batch
from feedline_engine.plan import Node
from feedline_protocol.elements.collate import objects
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Action, Done
from feedline_protocol.refs import Positions, Refs, Stored, join
from feedline_protocol.shm.segments import address_of
from feedline_server.autotune.estimates import TASK_BYTES
from feedline_server.planner.caches import CachedRows
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import Run, Stage
from feedline_server.planner.stream import Backlog, Stream


class StoringStage(Stage):
    """Makes a node's elements and leaves them in the heap."""

    action = Action.STORE
    most_task_bytes = 4 << 20  # One row that waits in a shuffle buffer holds its whole segment.
    scope: Scope

    def __init__(self, scope: Scope, node: Node, source: Stream) -> None:
        super().__init__(scope, node, source)
        self.unordered = node.id in scope.unordered_nodes
        scope.stages.append(self)
        scope.unfinished = True  # The stage may open while the scheduler is going through the others.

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
                self.remove(run)
                return run
            if not self.unordered:
                break
        return None

    def remove(self, run: Run) -> None:
        self.runs.remove(run)
        self.held_bytes -= run.nbytes

    def pin_to(self, worker: int) -> None:
        """Keep the stage's tasks on one worker, which holds its function's state."""
        self.scope.pinned_workers[self.node.id] = worker
        for run in self.waiting:
            run.worker = worker

    def close(self) -> None:
        if not self.closed:
            self.scope.stages.remove(self)
        super().close()


class MeasuringStage(StoringStage):
    """Stores the node's last input, and reports the node's measure of each row."""

    action = Action.MEASURE

    def __init__(self, scope: Scope, node: Measuring, source: Stream) -> None:
        super().__init__(scope, node, source)
        self.unordered &= node.accepts_any_order  # These rows are the node's input.
        self._resume_state = node.resume_state

    def pop_finished(self) -> Run | None:
        run = super().pop_finished()
        if run and run.done and self._resume_state:
            self._resume_state.report_measures(self.scope.progress_events, run.position, run.done.measures)
        return run

    def made_nodes(self) -> list[Node]:
        return list(self.node.inputs[-1].fused())


def rows_of(*runs: Run) -> Stored:
    """Return the rows of one run that kept input rows, or of any number of runs that wrote segments."""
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
        written: list[Run] = []  # Their references are made together, since each numpy call is costly.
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
    """Runs a sequential operator on one worker. If that dies, it replays its input and drops what it gave."""

    def __init__(self, scope: Scope, node: Node, open_source: Callable[[], Stream]) -> None:
        super().__init__(scope, node, open_source())
        self.most_running = 1
        self._open_source = open_source
        self._made = self._given = 0  # The rows made since the last restart, and the rows given in all.
        self._crashed = False

    def new_run(self, refs: Refs, position: int) -> Run:
        return Run(self, refs, position, self.scope.pinned_workers.get(self.node.id))

    def run_length(self) -> int:
        # No run lies across the end of the replay.
        return min(self.sizer.length, self._given - self._made or self.sizer.length)

    def start(self, run: Run, worker: int) -> None:
        super().start(run, worker)
        self.pin_to(worker)

    def finish(self, run: Run, done: Done) -> None:
        super().finish(run, done)
        self._made += done.consumed
        if self._made <= self._given:
            self.remove(run)
        self._given = max(self._given, self._made)

    def put_back(self, run: Run) -> None:
        """The run stays unfinished until `worker_lost` drops it."""
        self._stop(run)

    def record_crash(self, run: Run) -> None:
        self._crashed = True

    def must_announce_calls(self, run: Run) -> bool:
        return self._crashed

    def worker_lost(self, worker: int) -> None:
        if self.scope.pinned_workers.get(self.node.id) != worker:
            return
        if self.source.ended and all(run.done for run in self.runs) and self._made == self._given:
            return
        while self.runs and not self.runs[-1].done:
            self.runs.pop()
        self.waiting.clear()
        self.source.close()
        self.source, self._made = self._open_source(), 0


class ChunkWritingStage(StoringStage):
    """Each task also writes its rows to the chunk store. A last task then marks the store as complete."""

    action = Action.WRITE_CHUNKS
    most_task_bytes = TASK_BYTES
    least_task_seconds = 0.2  # Each task makes a file and waits for the disk, so tasks should be few.

    def __init__(self, scope: Scope, node: Node, source: Stream, start: int) -> None:
        super().__init__(scope, node, source)
        self.position = start
        self.unordered = False  # Rows are stored by position.
        self._last_run: Run | None = None

    def made_nodes(self) -> list[Node]:
        return list(self.node.input.fused())

    @property
    def exhausted(self) -> bool:
        return super().exhausted and self._last_run is not None

    def next_run(self, idle: Container[int]) -> Run | None:
        if self.source.ended and self._last_run is None and all(run.done for run in self.runs):
            self._last_run = self.enqueue(Positions(self.node.id, range(0), Pass(0, 0)))
        return super().next_run(idle)

    def finish(self, run: Run, done: Done) -> None:
        super().finish(run, done)
        if run is self._last_run and done.measures[0]:
            self.scope.written[self.node.id] = self.position


class CacheStream(Stream):
    """Reads a cache in memory. If it needs more rows and no other reader is filling the cache, it does so."""

    def __init__(self, cache: CachedRows, open_filler: Callable[[int], StoringStage], scope: Scope) -> None:
        super().__init__()
        self._cache, self._open_filler = cache, open_filler
        self._position = 0
        self._filler: StoringStage | None = None
        cache.readers[self] = scope.wake

    def remaining(self) -> int | None:
        return len(self._cache) - self._position if self._cache.whole else None

    def pull(self, limit: int) -> Refs | None:
        cache, parts = self._cache, []
        if self._position + limit > len(cache) and not cache.whole:
            if cache.collect is None:
                self._filler, cache.collect = self._open_filler(len(cache)), self._collect
                self._filler.on_progress = cache.wake_readers
            cache.collect()
        while limit and self._position < len(cache):
            parts.append(cache.rows(self._position, limit))
            self._position, limit = self._position + len(parts[-1]), limit - len(parts[-1])
        self.ended = cache.whole and self._position == len(cache)
        return join(parts) if parts else None

    def _collect(self) -> None:
        assert self._filler
        while run := self._filler.pop_finished():
            assert run.done
            self._cache.append(run.segment, run.done.produced)
            self._filler.scope.wake()
        self._cache.whole = self._filler.exhausted

    def close(self) -> None:
        super().close()
        self._cache.readers.pop(self, None)
        if self._filler:
            self._collect()
            self._filler.close()
            self._filler.on_progress = None
            self._cache.collect = self._filler = None
            self._cache.wake_readers()
