"""Interleave: workers read many inner datasets at once, and the coordinator takes their rows in turn."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from feedline_protocol.courses import InterleaveCourse
from feedline_protocol.hashing import Pass
from feedline_protocol.operators.expanding import Interleave
from feedline_protocol.refs import Refs, join
from feedline_protocol.transport.messages import Done
from feedline_server.planner.expansion import ExpandingStage
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import Run
from feedline_server.planner.storing import rows_of
from feedline_server.planner.stream import Backlog, Stream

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
        self.opened = len(node.course.parts) if node.course else 0  # inputs that have entered the cycle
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
            if lane.whole and isinstance(self._course, InterleaveCourse):
                self._course.report_length(self.scope.news, run.position + number, lane.made)


class InterleavedStream(Stream):
    def __init__(self, node: Interleave, stage: LaneStage, scope: Scope) -> None:
        super().__init__()
        self._stage, self._scope, self._block = stage, scope, node.block_length
        self._cycle: list[int | None] = [None] * node.cycle_length
        self._slot = self._given = 0  # whose turn it is, and how much of its block it has given
        self._overtakes = node.id in scope.overtaking
        self._ready = Backlog()
        self._lead: deque[int] = deque()  # the lanes of elements that a buffer held at a checkpoint
        if isinstance(course := node.course, InterleaveCourse):
            self._lead, self._cycle = deque(course.lanes), list(course.cycle)
            self._slot, self._given = course.slot, course.given

    def pull(self, limit: int) -> Refs | None:
        stuck = 0
        for _ in range(_TURNS_PER_PULL):
            if (
                len(self._ready) >= limit
                or self._is_over()
                or stuck > (len(self._cycle) if self._overtakes else 0)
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
                if self._overtakes:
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
            if self._inputs_are_used() and not self._overtakes:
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
