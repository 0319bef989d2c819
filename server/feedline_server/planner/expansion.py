"""Stages in which each input gives any number of rows, which come in order or, for `interleave`, in turn."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline_engine.kinds import Expanding
from feedline_engine.operators.expanding import Interleave
from feedline_engine.order.resume_states import InterleaveResumeState
from feedline_engine.plan import Node
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Action, Done
from feedline_protocol.refs import Refs, join
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import Run
from feedline_server.planner.storing import StoringStage, rows_of
from feedline_server.planner.stream import Backlog, Stream


class ExpandingStage(StoringStage):
    """A task that stops among one input's rows leaves a cursor on its worker, and a run that continues it.

    If that worker dies, another starts the input again and skips the rows that are already stored.
    """

    action = Action.EXPAND

    def __init__(self, scope: Scope, node: Expanding, source: Stream, reading: Pass) -> None:
        super().__init__(scope, node, source)
        self.reading = reading
        self._sequential, self._resume_state = node.sequential, node.resume_state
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
        parts = self._resume_state.parts if self._resume_state else {}
        numbers = range(run.position, min(len(parts), run.position + len(run.refs)))
        return tuple((n - run.position, parts[n].held, parts[n].start, parts[n].stop) for n in numbers)

    def pop_finished(self) -> Run | None:
        run = super().pop_finished()
        if run and run.done and run.done.counts is not None and self._resume_state:
            self._resume_state.report_counts(
                self.scope.progress_events, run.position, run.done.counts, self._rows_given
            )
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


_TURNS_PER_PULL = 2048


@dataclass
class Lane:
    """The rows of one inner dataset."""

    rows: Backlog = field(default_factory=Backlog)
    whole: bool = False
    last_chunk: int = 0
    made: int = 0


class LaneStage(ExpandingStage):
    def __init__(self, scope: Scope, node: Interleave, source: Stream, reading: Pass) -> None:
        super().__init__(scope, node, source, reading)
        self.lanes: defaultdict[int, Lane] = defaultdict(Lane)  # by the input's position
        self.opened = (
            len(node.resume_state.parts) if node.resume_state else 0
        )  # inputs that have entered the cycle
        self._block_length, self._cycle_length = node.block_length, node.cycle_length

    def may_grow(self) -> bool:
        return all(run.skip for run in self.waiting) and self._is_near(self.position)

    def may_resume(self, run: Run) -> bool:
        if not run.skip:
            return self._is_near(run.position)
        lane = self.lanes[run.position]
        return run.position < self.opened and len(lane.rows) <= max(self._block_length, lane.last_chunk)

    def _is_near(self, position: int) -> bool:
        return position < max(self.opened, self._cycle_length) + self.depth * self.sizer.length

    def finish(self, run: Run, done: Done) -> None:
        super().finish(run, done)
        self.runs.remove(run)
        self.held_bytes -= run.nbytes
        rows, start = rows_of(run), 0
        assert done.counts is not None
        for number, count in enumerate(done.counts.tolist()):
            lane = self.lanes[run.position + number]
            lane.rows.add(rows[start : start + count])
            lane.whole, lane.last_chunk = number < done.consumed, count
            start, lane.made = start + count, lane.made + count
            if lane.whole and isinstance(self._resume_state, InterleaveResumeState):
                self._resume_state.report_length(self.scope.progress_events, run.position + number, lane.made)


class InterleavedStream(Stream):
    def __init__(self, node: Interleave, stage: LaneStage, scope: Scope) -> None:
        super().__init__()
        self._stage, self._scope, self._block = stage, scope, node.block_length
        self._cycle: list[int | None] = [None] * node.cycle_length
        self._slot = self._given = 0  # whose turn it is, and how much of its block it has given
        self._unordered = node.id in scope.unordered_nodes
        self._ready = Backlog()
        self._lead: deque[int] = deque()  # the lanes of elements that a buffer held at a checkpoint
        if isinstance(resume_state := node.resume_state, InterleaveResumeState):
            self._lead, self._cycle = deque(resume_state.lanes), list(resume_state.cycle)
            self._slot, self._given = resume_state.slot, resume_state.given

    def pull(self, limit: int) -> Refs | None:
        stuck = 0
        for _ in range(_TURNS_PER_PULL):
            if (
                len(self._ready) >= limit
                or self._is_over()
                or stuck > (len(self._cycle) if self._unordered else 0)
            ):
                break
            if (
                self._lead_on()
                if self._lead
                else self._whole_rounds(limit - len(self._ready)) or self._turn()
            ):
                stuck = 0
            else:
                stuck += 1
                if self._unordered:
                    self._next_slot()
        else:
            self._scope.unfinished = True
        refs = self._ready.take(limit)
        self.ended = self._is_over() and not self._ready
        return refs

    def close(self) -> None:
        super().close()
        self._ready = Backlog()
        self._stage.lanes.clear()
        self._stage.close()

    def _inputs_are_used(self) -> bool:
        return self._stage.source.ended and self._stage.opened >= self._stage.position

    def _is_over(self) -> bool:
        return (
            not self._lead and self._inputs_are_used() and all(position is None for position in self._cycle)
        )

    def _lead_on(self) -> bool:
        lane = self._stage.lanes[self._lead[0]]
        if (row := lane.rows.take(1)) is not None:
            self._ready.add(row)
        elif not lane.whole:
            return False
        self._lead.popleft()
        return True

    def _turn(self) -> bool:
        """Take from the current slot. Return False if that must wait for a worker."""
        stage, position = self._stage, self._cycle[self._slot]
        if position is None:
            if self._inputs_are_used() and not self._unordered:
                self._next_slot()
                return True
            if stage.opened >= stage.position:
                return False
            position = self._cycle[self._slot] = stage.opened
            stage.opened += 1
        lane = stage.lanes[position]
        if (rows := lane.rows.take(self._block - self._given)) is not None:
            self._ready.add(rows)
            self._given += len(rows)
        if self._given < self._block:
            if not lane.whole:
                return False
            del stage.lanes[position]
            self._cycle[self._slot] = None
        self._next_slot()
        return True

    def _whole_rounds(self, wanted: int) -> bool:
        """Take several rounds of the cycle at once, if every lane has the rows."""
        if self._slot or self._given or (None in self._cycle and not self._inputs_are_used()):
            return False
        lanes = [self._stage.lanes[position].rows for position in self._cycle if position is not None]
        rounds = min(min(map(len, lanes)) // self._block, -(-wanted // (len(lanes) * self._block)))
        if rounds:
            rows = join([taken for lane in lanes if (taken := lane.take(rounds * self._block)) is not None])
            self._ready.add(rows[np.arange(len(rows)).reshape(len(lanes), rounds, -1).swapaxes(0, 1).ravel()])
        return rounds > 0

    def _next_slot(self) -> None:
        self._slot, self._given = (self._slot + 1) % len(self._cycle), 0
