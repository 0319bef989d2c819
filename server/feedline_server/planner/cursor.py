"""Stages for operators that keep state: one worker runs them, one task at a time, in order."""

from collections.abc import Callable

from feedline_protocol.plan import Node
from feedline_protocol.refs import Refs
from feedline_protocol.transport.messages import Done
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import Run
from feedline_server.planner.storing import StoringStage
from feedline_server.planner.stream import Stream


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
