"""Stages cut a stream of references into runs, each of which is one task, and keep the results in order."""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from feedline_protocol.heap_layout import address_of
from feedline_protocol.kinds import Parallel
from feedline_protocol.messages import Action, Done
from feedline_protocol.plan import Node
from feedline_protocol.refs import Refs, Stored
from feedline_server.memory.blocks import Block
from feedline_server.memory.heap import Piece
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import Backlog, Stream


@dataclass(eq=False)
class Run:
    stage: "Stage"
    refs: Refs | None  # until it is done
    worker: int | None = None  # the only one that may run it
    nbytes: int = 0  # expected, and then real
    block: Block | None = None
    piece: Piece | None = None
    done: Done | None = None
    least_bytes: int = 0  # what it asked for when it was refused memory
    careful: bool = False  # a worker died on it


class Stage:
    action: Action

    def __init__(self, scope: Scope, node: Node, source: Stream) -> None:
        self.scope, self.node, self.source = scope, node, source
        self.sizer = scope.sizers[node.id, self.action]
        self.runs: deque[Run] = deque()
        self.waiting: list[Run] = []  # those of `runs` that need a worker
        self.running = 0
        self.held_bytes = 0
        self.closed = False
        fused = (
            [node, *(other for child in node.inputs for other in child.fused())] if self.runs_node() else []
        )
        limits = (n.parallel_calls or 0 for n in fused if isinstance(n, Parallel) and n.calls_user)
        self.most_running = min([scope.workers, *(limit for limit in limits if limit > 0)])

    def runs_node(self) -> bool:
        """Whether tasks make the node's elements, rather than copy rows that its own stage stored."""
        return not self.node.ends_stage

    @property
    def exhausted(self) -> bool:
        return self.source.ended and not self.runs

    def next_run(self, idle: Container[int]) -> Run | None:
        """Return the run that should start next, if one of the `idle` workers may take it."""
        if self.running >= self.most_running:
            return None
        for run in self.waiting:
            if (run.worker is None or run.worker in idle) and self._may_resume(run):
                return self._sized(run)
        if self.source.ended or not self.may_grow():
            return None
        if (refs := self.source.pull(self.run_length())) is None:
            self.scope.unfinished |= self.source.ended  # the stages after this one have yet to hear of it
            return None
        run = self.new_run(refs)
        self.runs.append(run)
        self.waiting.append(run)
        return self._sized(run) if run.worker is None or run.worker in idle else None

    def new_run(self, refs: Refs) -> Run:
        return Run(self, refs)

    def may_grow(self) -> bool:
        return not self.waiting and self.has_window(
            len(self.runs), stalled=bool(self.runs) and not self.runs[0].done
        )

    def has_window(self, outstanding: int, stalled: bool) -> bool:
        depth = self.scope.depth
        if outstanding and self.held_bytes + self.sizer.bytes_each > self.scope.read_ahead_bytes():
            return False
        return outstanding < (depth.most if stalled else depth.tasks)

    def run_length(self) -> int:
        left = self.source.remaining()
        # Near the end, leave something for every worker.
        length = self.sizer.length
        return min(length, max(length // 4, -(-left // self.most_running))) if left else length

    def start(self, run: Run, worker: int) -> None:
        self.waiting.remove(run)
        self.running += 1
        self.held_bytes += run.nbytes

    def put_back(self, run: Run) -> None:
        """The run's worker died, or had no memory."""
        self._stop(run)
        self.waiting.insert(0, run)

    def finish(self, run: Run, done: Done) -> None:
        assert run.refs is not None
        self._stop(run)
        self.sizer.record(done.consumed, done.seconds, done.size, self.scope.task_bytes, done.appetite)
        run.done, run.nbytes = done, done.size
        self.held_bytes += run.nbytes
        if done.consumed < len(run.refs):
            self.insert_after(run, self.new_run(run.refs[done.consumed :]))
        run.refs = None

    def insert_after(self, run: Run, later: Run) -> None:
        later.careful = run.careful
        self.runs.insert(self.runs.index(run) + 1, later)
        self.waiting.append(later)

    def record_crash(self, run: Run) -> None:
        run.careful = True

    def is_careful(self, run: Run) -> bool:
        return run.careful

    def worker_lost(self, worker: int) -> None:
        """Called after the run that the worker had, if any, is put back."""

    def close(self) -> None:
        self.closed = True
        self.runs.clear()
        self.waiting.clear()
        self.source.close()

    def _stop(self, run: Run) -> None:
        self.running -= 1
        self.held_bytes -= run.nbytes

    def _may_resume(self, run: Run) -> bool:
        return run is self.runs[0] or self.has_window(self.runs.index(run), stalled=not self.runs[0].done)

    def _sized(self, run: Run) -> Run:
        assert run.refs is not None
        length = self.sizer.length
        if len(run.refs) > 2 * length:  # it was cut when elements seemed cheaper
            self.insert_after(run, self.new_run(run.refs[length:]))
            run.refs = run.refs[:length]
        run.nbytes = max(run.least_bytes, int(len(run.refs) * self.sizer.bytes_each))
        return run


class StoringStage(Stage):
    """Makes a node's elements and leaves them in the heap."""

    action = Action.STORE

    def __init__(self, scope: Scope, node: Node, source: Stream) -> None:
        super().__init__(scope, node, source)
        scope.stages.append(self)

    def pop_finished(self) -> Run | None:
        if not self.runs or not self.runs[0].done:
            return None
        self.held_bytes -= self.runs[0].nbytes
        return self.runs.popleft()

    def close(self) -> None:
        if not self.closed:
            self.scope.stages.remove(self)
        super().close()


def rows_of(run: Run) -> Stored:
    assert run.done
    count, piece = run.done.produced, run.piece
    address = address_of(piece.heap.file, piece.offset) if piece else 0
    return Stored(np.full(count, address), np.arange(count), np.full(count, piece, object))


class StoredStream(Stream):
    """The rows of a storing stage, in order."""

    def __init__(self, stage: StoringStage) -> None:
        super().__init__()
        self.stage, self._rows = stage, Backlog()

    def pull(self, limit: int) -> Refs | None:
        while len(self._rows) < limit and (run := self.stage.pop_finished()):
            self._rows.add(rows_of(run))
        refs = self._rows.take(limit)
        self.ended = self.stage.exhausted and not self._rows
        return refs

    def close(self) -> None:
        super().close()
        self._rows = Backlog()
        self.stage.close()
