"""Stages in which each input gives any number of rows, which come in order or, for `interleave`, in turn."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline_engine.kinds import Expanding
from feedline_engine.operators.expanding import Interleave
from feedline_engine.operators.reading import InterleaveSplits
from feedline_engine.order.resume_states import InterleaveResumeState
from feedline_engine.plan import Node
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Action, Done
from feedline_protocol.refs import Refs, join
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import PlannedTask
from feedline_server.planner.storing import StoringStage, rows_of
from feedline_server.planner.stream import Backlog, Stream

_TURNS_PER_PULL = 2048


class ExpandingStage(StoringStage):
    """A task that stops among one input's rows leaves a cursor on its worker, and a task that continues it.

    If that worker dies, another starts the input again and skips the rows that are already stored.
    """

    action = Action.EXPAND

    def __init__(self, scope: Scope, node: Expanding, source: Stream, pass_: Pass) -> None:
        super().__init__(scope, node, source)
        self.pass_ = pass_
        self._sequential, self._state = node.sequential, node.resume_state
        self._rows_given = 0
        self._open_cursors: dict[int, int] = {}  # The worker of each cursor.

    def made_nodes(self) -> list[Node]:
        return [self.node, *self.node.input.fused()]

    def new_task(self, refs: Refs, position: int) -> PlannedTask:
        worker = self.scope.assigned_workers.get(self.node.id)
        return PlannedTask(self, refs, position, worker, self.scope.new_cursor())

    def parts_of(self, planned: PlannedTask) -> tuple[Any, ...]:
        assert planned.refs is not None
        if not self._state or planned.position >= len(self._state.parts):
            return ()
        parts = self._state.parts
        numbers = range(planned.position, min(len(parts), planned.position + len(planned.refs)))
        return tuple((n - planned.position, parts[n].held, parts[n].start, parts[n].stop) for n in numbers)

    def pop_finished(self) -> PlannedTask | None:
        planned = super().pop_finished()
        if planned and planned.done and planned.done.counts is not None and (state := self._state):
            state.report_counts(
                self.scope.progress_events, planned.position, planned.done.counts, self._rows_given
            )
            self._rows_given += planned.done.produced
        return planned

    def start(self, planned: PlannedTask, worker: int) -> None:
        super().start(planned, worker)
        self._open_cursors[planned.cursor] = worker
        if self._sequential:
            self.pin_to(worker)

    def unfinished(self, planned: PlannedTask, done: Done) -> list[PlannedTask]:
        if not done.cursor_open:
            del self._open_cursors[planned.cursor]
            return super().unfinished(planned, done)
        assert planned.refs is not None and done.counts is not None
        at, refs = done.consumed, planned.refs
        continued = PlannedTask(
            self,
            refs[at : at + 1],
            planned.position + at,
            worker=self._open_cursors[planned.cursor],
            cursor=planned.cursor,
            skip=planned.skip + int(done.counts[-1]),
        )
        if at + 1 < len(refs):
            return [continued, self.new_task(refs[at + 1 :], planned.position + at + 1)]
        return [continued]

    def worker_lost(self, worker: int) -> None:
        for planned in self.waiting:
            if planned.worker == worker:
                planned.worker = None

    def close(self) -> None:
        self.scope.abandoned_cursors += self._open_cursors.items()
        self._open_cursors.clear()
        super().close()


@dataclass
class InnerRows:
    """The rows of one inner dataset."""

    rows: Backlog = field(default_factory=Backlog)
    whole: bool = False
    last_count: int = 0
    made: int = 0


class InterleaveStage(ExpandingStage):
    """Keeps each inner dataset's rows apart, for the InterleavedStream to take in turn."""

    def __init__(self, scope: Scope, node: Interleave, source: Stream, pass_: Pass) -> None:
        super().__init__(scope, node, source, pass_)
        self.inners: defaultdict[int, InnerRows] = defaultdict(InnerRows)  # By the input's position.
        #: So many inputs have entered the cycle.
        self.opened = len(node.resume_state.parts) if node.resume_state else 0
        self._block_length, self._cycle_length = node.block_length, node.cycle_length
        # A shuffle's first block should not wait for files, or have them fetched, that only later ones need.
        self._starts_slowly = isinstance(node, InterleaveSplits) and node.gives_sizes

    def may_grow(self) -> bool:
        return all(planned.skip for planned in self.waiting) and self._is_near(self.position)

    def may_resume(self, planned: PlannedTask) -> bool:
        if not planned.skip:
            return self._is_near(planned.position)
        inner = self.inners[planned.position]
        return planned.position < self.opened and len(inner.rows) <= max(self._block_length, inner.last_count)

    def _is_near(self, position: int) -> bool:
        opened, ahead = max(self.opened, self._cycle_length), self.depth * self.sizer.length
        return position < opened + (min(ahead, opened // 2) if self._starts_slowly else ahead)

    def task_length(self) -> int:
        length = super().task_length()
        return max(1, min(length, self.opened // (2 * self.depth))) if self._starts_slowly else length

    def finish(self, planned: PlannedTask, done: Done) -> None:
        super().finish(planned, done)
        self.remove(planned)
        rows, start = rows_of(planned), 0
        assert done.counts is not None
        for number, count in enumerate(done.counts.tolist()):
            inner = self.inners[planned.position + number]
            inner.rows.add(rows[start : start + count])
            inner.whole, inner.last_count = number < done.consumed, count
            start, inner.made = start + count, inner.made + count
            if inner.whole and isinstance(self._state, InterleaveResumeState):
                self._state.report_length(self.scope.progress_events, planned.position + number, inner.made)


class InterleavedStream(Stream):
    def __init__(self, node: Interleave, stage: InterleaveStage, scope: Scope) -> None:
        super().__init__()
        self._stage, self._scope, self._block = stage, scope, node.block_length
        self._cycle: list[int | None] = [None] * node.cycle_length
        self._slot = self._given = 0  # Whose turn it is, and how many it has given in this turn.
        self._unordered = node.id in scope.unordered_nodes
        self._ready = Backlog()
        self._lead: deque[int] = deque()  # The inputs of the elements that a buffer held at a checkpoint.
        if isinstance(state := node.resume_state, InterleaveResumeState):
            self._lead, self._cycle = deque(state.lead_inputs), list(state.cycle)
            self._slot, self._given = state.slot, state.given

    def pull(self, limit: int) -> Refs | None:
        self._stage.note_asked()
        self._scope.agenda.add(self._stage)
        # An unordered stream passes over the slots that must wait, until it has been round them all.
        most_stuck = len(self._cycle) if self._unordered else 0
        stuck = 0
        for _ in range(_TURNS_PER_PULL):
            missing = limit - len(self._ready)
            if missing <= 0 or self._is_over() or stuck > most_stuck:
                break
            moved = self._take_lead() if self._lead else self._whole_rounds(missing) or self._turn()
            stuck = 0 if moved else stuck + 1
            if stuck and self._unordered:
                self._next_slot()
        else:
            self._scope.needs_another_pull = True
        refs = self._ready.take(limit)
        self.ended = self._is_over() and not self._ready
        return refs

    def close(self) -> None:
        super().close()
        self._ready = Backlog()
        self._stage.inners.clear()
        self._stage.close()

    def _inputs_are_used(self) -> bool:
        return self._stage.source.ended and self._stage.opened >= self._stage.position

    def _is_over(self) -> bool:
        return not self._lead and self._inputs_are_used() and all(slot is None for slot in self._cycle)

    def _take_lead(self) -> bool:
        inner = self._stage.inners[self._lead[0]]
        if (row := inner.rows.take(1)) is not None:
            self._ready.add(row)
        elif not inner.whole:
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
        inner = stage.inners[position]
        if (rows := inner.rows.take(self._block - self._given)) is not None:
            self._ready.add(rows)
            self._given += len(rows)
        if self._given < self._block:
            if not inner.whole:
                return False
            del stage.inners[position]
            self._cycle[self._slot] = None
        self._next_slot()
        return True

    def _whole_rounds(self, wanted: int) -> bool:
        """Take several rounds of the cycle at once, if every open dataset has the rows."""
        if self._slot or self._given or (None in self._cycle and not self._inputs_are_used()):
            return False
        queues = [self._stage.inners[position].rows for position in self._cycle if position is not None]
        rounds = min(min(map(len, queues)) // self._block, -(-wanted // (len(queues) * self._block)))
        if rounds:
            rows = join([part for queue in queues if (part := queue.take(rounds * self._block)) is not None])
            order = np.arange(len(rows)).reshape(len(queues), rounds, -1).swapaxes(0, 1).ravel()
            self._ready.add(rows[order])
        return rounds > 0

    def _next_slot(self) -> None:
        self._slot, self._given = (self._slot + 1) % len(self._cycle), 0
