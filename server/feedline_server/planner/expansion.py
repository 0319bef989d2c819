"""Stages in which each input gives any number of rows."""

from feedline_protocol.hashing import Pass
from feedline_protocol.kinds import Expanding
from feedline_protocol.messages import Action, Done
from feedline_protocol.plan import Node
from feedline_protocol.refs import Refs
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import Run
from feedline_server.planner.storing import StoringStage
from feedline_server.planner.stream import Stream


class ExpandingStage(StoringStage):
    """A task that stops among one input's rows leaves a cursor on its worker, and a run that continues it.

    If that worker dies, another starts the input again and skips the rows that are already stored.
    """

    action = Action.EXPAND

    def __init__(self, scope: Scope, node: Expanding, source: Stream, reading: Pass) -> None:
        super().__init__(scope, node, source)
        self.reading = reading
        self._sequential = node.sequential
        self._open_cursors: dict[int, int] = {}  # each one's worker

    def made_nodes(self) -> list[Node]:
        return [self.node, *self.node.input.fused()]

    def new_run(self, refs: Refs, position: int) -> Run:
        run = super().new_run(refs, position)
        run.cursor = self.scope.new_cursor()
        run.worker = self.scope.homes.get(self.node.id)
        return run

    def start(self, run: Run, worker: int) -> None:
        super().start(run, worker)
        self._open_cursors[run.cursor] = worker
        if self._sequential:
            self.scope.homes[self.node.id] = worker
            for waiting in self.waiting:
                waiting.worker = worker

    def unfinished(self, run: Run, done: Done) -> list[Run]:
        if not done.parked:
            del self._open_cursors[run.cursor]
            return super().unfinished(run, done)
        assert run.refs is not None
        at = done.consumed
        going_on = Run(self, run.refs[at : at + 1], run.position + at, self._open_cursors[run.cursor])
        going_on.cursor, going_on.skip = run.cursor, run.skip + done.measures[-1]
        rest = [self.new_run(run.refs[at + 1 :], run.position + at + 1)] if at + 1 < len(run.refs) else []
        return [going_on, *rest]

    def worker_lost(self, worker: int) -> None:
        for run in self.waiting:
            if run.worker == worker:
                run.worker = None

    def close(self) -> None:
        self.scope.abandoned_cursors += self._open_cursors.items()
        self._open_cursors.clear()
        super().close()
