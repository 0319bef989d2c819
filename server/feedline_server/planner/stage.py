"""A stage cuts a stream of references into tasks, and keeps the results in order."""

from bisect import insort
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Protocol

from feedline_engine.kinds import Parallel
from feedline_engine.plan import Node
from feedline_engine.reporting.statistics import first_shown
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Action, Done
from feedline_protocol.refs import Refs
from feedline_server.autotune.estimates import TASK_BYTES
from feedline_server.autotune.tuner import Tuner
from feedline_server.memory.blocks import Block
from feedline_server.memory.heap import Segment
from feedline_server.planner.agenda import Agenda
from feedline_server.planner.stream import EmptyStream, Stream

_DIVISIONS = 16  # A task whose results are too large is cut into this many.


class JobScope(Protocol):
    """The part of a job's Scope that every stage uses. The Scope lists its stages, so it imports this module."""

    workers: int
    tuner: Tuner
    assigned_workers: dict[int, int]
    needs_another_pull: bool
    awaits_a_worker: bool
    made_bytes: int
    agenda: Agenda["Stage"]

    @property
    def read_ahead_bytes(self) -> Callable[[], int]: ...


@dataclass(eq=False, slots=True)
class PlannedTask:
    """The coordinator's record of one task, from when it is cut until its results are taken."""

    stage: "Stage"
    refs: Refs | None  # None once it is done.
    position: int  # The position of its first reference in the stage's input.
    worker: int | None = None  # If set, only this worker may run it.
    cursor: int = 0
    skip: int = 0  # The rows that its cursor has already stored.
    nbytes: int = 0  # An estimate until it is done.
    block: Block | None = None
    segment: Segment | None = None
    kept: Refs | None = None  # The input rows that a filter kept, if it wrote no segment.
    done: Done | None = None
    least_bytes: int = 0  # What it asked for when it was refused memory.
    announces_calls: bool = False  # A worker died on it, so the next announces each call.


class Stage:
    """Cuts its source into tasks, until those that are unfinished or untaken reach its read-ahead limit."""

    action: Action
    pass_ = Pass(0, 0)
    most_task_bytes = TASK_BYTES
    least_task_seconds = 0.0
    #: Whether a task should come with a segment of the heap, which may prove larger than its rows.
    takes_offers = False

    def __init__(self, scope: JobScope, node: Node, source: Stream) -> None:
        self.scope, self.node, self.source = scope, node, source
        self.tuning = scope.tuner.stage((node.id, self.action), first_shown(node).short_label)
        self.sizer = self.tuning.sizer
        self.tasks: deque[PlannedTask] = deque()
        self.waiting: list[PlannedTask] = []  # Those of `tasks` that need a worker.
        self.running = 0
        self.held_bytes = 0
        self.position = 0
        self.closed = False
        self.urgency = node.depth
        #: The stage that takes its rows, once one has asked for them.
        self.consumer: Stage | None = None
        #: Called when the stage may have more to give, for readers in other jobs.
        self.on_progress: Callable[[], None] | None = None
        callers = (n for n in self.made_nodes() if isinstance(n, Parallel) and n.calls_user)
        limits = (n.parallel_calls for n in callers if n.parallel_calls and n.parallel_calls > 0)
        self.most_running = min([scope.workers, *limits])

    def made_nodes(self) -> list[Node]:
        """Return the operators that its tasks run."""
        return list(self.node.fused())

    @property
    def exhausted(self) -> bool:
        return self.source.ended and not self.tasks

    @property
    def task_bytes(self) -> int:
        return min(self.most_task_bytes, self.read_ahead_bytes // (2 * self.scope.workers + 4))

    @property
    def read_ahead_bytes(self) -> int:
        return self.scope.read_ahead_bytes()

    @property
    def stalled_depth(self) -> int:
        return self.scope.tuner.stalled_depth

    @property
    def task_seconds(self) -> float:
        return max(self.least_task_seconds, self.scope.tuner.task_seconds)

    @property
    def depth(self) -> int:
        return self.scope.tuner.inner_depth

    @property
    def pinned(self) -> bool:
        """Whether it has work that only one worker may do."""
        has_state = self.node.id in self.scope.assigned_workers
        return has_state or any(planned.worker is not None for planned in self.waiting)

    def next_task(self, idle: Container[int]) -> PlannedTask | None:
        """Return the task that should start next, if one of the `idle` workers may take it."""
        if self.running >= min(self.most_running, self.tuning.workers):
            return None
        for planned in self.waiting:
            if self.may_resume(planned):
                if planned.worker is None or planned.worker in idle:
                    return self._sized(planned)
                self.scope.awaits_a_worker = self.scope.agenda.ask_again = True
        if self.source.ended or not self.may_grow():
            return None
        if (refs := self.source.pull(self.task_length())) is None:
            if self.source.ended:  # The later stages must be pulled again to see the end.
                self.scope.needs_another_pull = True
                self._notify_readers()
            return None
        planned = self.enqueue(refs)
        if planned.worker is None or planned.worker in idle:
            return self._sized(planned)
        self.scope.awaits_a_worker = self.scope.agenda.ask_again = True
        return None

    def may_take_memory(self, planned: PlannedTask, room: int) -> bool:
        return True

    def enqueue(self, refs: Refs) -> PlannedTask:
        planned = self.new_task(refs, self.position)
        self.position += len(refs)
        self.tasks.append(planned)
        self.waiting.append(planned)
        return planned

    def new_task(self, refs: Refs, position: int) -> PlannedTask:
        return PlannedTask(self, refs, position)

    def may_grow(self) -> bool:
        stalled = bool(self.tasks) and not self.tasks[0].done
        return not self.waiting and self.has_window(len(self.tasks), stalled)

    def may_resume(self, planned: PlannedTask) -> bool:
        """Whether a task that was cut earlier may start now."""
        oldest = self.tasks[0]
        return planned is oldest or self.has_window(self.tasks.index(planned), stalled=not oldest.done)

    def has_window(self, outstanding: int, stalled: bool) -> bool:
        """Whether another task may start. A stage that is `stalled` on its oldest task may read further ahead."""
        if outstanding and self.held_bytes + self.sizer.bytes_each > self.read_ahead_bytes:
            return False
        return outstanding < (max(self.stalled_depth, self.depth) if stalled else self.depth)

    def task_length(self) -> int:
        left = self.source.remaining()
        # Near the end, leave something for every worker.
        length = self.sizer.length
        return min(length, max(length // 4, -(-left // self.most_running))) if left else length

    def start(self, planned: PlannedTask, worker: int) -> None:
        self.waiting.remove(planned)
        self.running += 1
        self.held_bytes += planned.nbytes

    def put_back(self, planned: PlannedTask) -> None:
        """Queue a task again, because its worker died or had no memory."""
        self._stop(planned)
        self._wait(planned)

    def divide(self, planned: PlannedTask) -> None:
        """Keep only the start of a task whose results are too large together."""
        assert planned.refs is not None
        length = -(-len(planned.refs) // _DIVISIONS)
        for start in reversed(range(length, len(planned.refs), length)):
            later = self.new_task(planned.refs[start : start + length], planned.position + start)
            self._insert_after(planned, later)
        planned.refs, planned.least_bytes = planned.refs[:length], 0

    def finish(self, planned: PlannedTask, done: Done) -> None:
        assert planned.refs is not None
        self._stop(planned)
        was_unsized = not self.sizer.bytes_each
        if inputs := done.consumed + done.cursor_open:
            self.sizer.record(
                inputs, done.seconds, done.size, self.task_seconds, self.task_bytes, done.min_inputs
            )
        planned.done, planned.nbytes = done, done.size
        if was_unsized and self.sizer.bytes_each:
            self._size_running_tasks()
        self.tuning.busy_seconds += done.seconds
        self.scope.made_bytes += done.size
        self.held_bytes += planned.nbytes
        for later in reversed(self.unfinished(planned, done)):
            self._insert_after(planned, later)
        planned.kept = None if done.kept is None else planned.refs[done.kept]
        planned.refs = None
        self._notify_readers()

    def _size_running_tasks(self) -> None:
        """Count the tasks that started before any result had a size, or the stage would read too far ahead."""
        for planned in self.tasks:
            if planned.refs is not None and not (planned.done or planned.nbytes or planned in self.waiting):
                planned.nbytes = int(len(planned.refs) * self.sizer.bytes_each)
                self.held_bytes += planned.nbytes

    def unfinished(self, planned: PlannedTask, done: Done) -> list[PlannedTask]:
        """Return the tasks for the work that a task left undone."""
        assert planned.refs is not None
        at = done.consumed
        return [self.new_task(planned.refs[at:], planned.position + at)] if at < len(planned.refs) else []

    def _insert_after(self, planned: PlannedTask, later: PlannedTask) -> None:
        later.announces_calls = planned.announces_calls
        self.tasks.insert(self.tasks.index(planned) + 1, later)
        self._wait(later)

    def _wait(self, planned: PlannedTask) -> None:
        insort(self.waiting, planned, key=lambda other: other.position)

    def _notify_readers(self) -> None:
        self.scope.agenda.add(self.consumer)
        if self.on_progress:
            self.on_progress()

    def parts_of(self, planned: PlannedTask) -> tuple[Any, ...]:
        """Return the task's `parts`: the outputs that a resume still wants from each begun input."""
        return ()

    def needs(self, worker: int) -> bool:
        return any(planned.worker == worker for planned in self.waiting)

    def record_crash(self, planned: PlannedTask) -> None:
        planned.announces_calls = True

    def must_announce_calls(self, planned: PlannedTask) -> bool:
        return planned.announces_calls

    def worker_lost(self, worker: int) -> None:
        """Called after the task that the worker had, if any, is put back."""

    def close(self) -> None:
        self.closed = True
        self.tasks.clear()
        self.waiting.clear()
        self.source.close()
        self.source = EmptyStream()  # This frees the rows that the source held.

    def _stop(self, planned: PlannedTask) -> None:
        self.running -= 1
        self.held_bytes -= planned.nbytes
        self.scope.agenda.add(self)

    def stats(self) -> dict[str, Any]:
        return {
            "name": self.tuning.name,
            "running": self.running,
            "workers": min(self.most_running, self.tuning.workers),
            "task_elements": self.sizer.length,
            "depth": self.depth,
            "ready": self.ready_elements(),
            "bytes": self.held_bytes,
        }

    def ready_elements(self) -> int:
        return sum(planned.done.produced for planned in self.tasks if planned.done)

    def _sized(self, planned: PlannedTask) -> PlannedTask:
        assert planned.refs is not None
        length = self.sizer.length
        if len(planned.refs) > 2 * length:  # It was cut when elements seemed cheaper.
            self._insert_after(planned, self.new_task(planned.refs[length:], planned.position + length))
            planned.refs = planned.refs[:length]
        planned.nbytes = max(planned.least_bytes, int(len(planned.refs) * self.sizer.bytes_each))
        return planned
