"""Stages in which each input gives any number of rows."""

from typing import Any

from feedline_protocol.hashing import Pass
from feedline_protocol.kinds import Expanding
from feedline_protocol.plan import Node
from feedline_protocol.refs import Refs
from feedline_protocol.transport.messages import Action, Done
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
        self._sequential, self._course = node.sequential, node.course
        self._rows_given = 0
        self._open_cursors: dict[int, int] = {}  # each one's worker

    def made_nodes(self) -> list[Node]:
        return [self.node, *self.node.input.fused()]

    def new_run(self, refs: Refs, position: int) -> Run:
        run = super().new_run(refs, position)
        run.cursor = self.scope.new_cursor()
        run.worker = self.scope.homes.get(self.node.id)
        return run

    def parts_of(self, run: Run) -> tuple[Any, ...]:
        assert run.refs is not None
        parts = self._course.parts if self._course else {}
        numbers = range(run.position, min(len(parts), run.position + len(run.refs)))
        return tuple((n - run.position, parts[n].held, parts[n].start, parts[n].stop) for n in numbers)

    def pop_finished(self) -> Run | None:
        run = super().pop_finished()
        if run and run.done and run.done.counts is not None and self._course:
            self._course.report_counts(self.scope.news, run.position, run.done.counts, self._rows_given)
            self._rows_given += run.done.produced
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
        assert run.refs is not None and done.counts is not None
        at = done.consumed
        going_on = Run(self, run.refs[at : at + 1], run.position + at, self._open_cursors[run.cursor])
        going_on.cursor, going_on.skip = run.cursor, run.skip + int(done.counts[-1])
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
