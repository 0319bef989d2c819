"""A stage cuts a stream of references into runs, each of which is one task, and keeps the results in order."""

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
from feedline_server.planner.stream import Nothing, Stream

_DIVISIONS = 16  # A run whose results are too large is cut into this many.


class JobScope(Protocol):
    """The part of a job's Scope that every stage uses. The Scope lists its stages, so it imports this module."""

    workers: int
    tuner: Tuner
    pinned_workers: dict[int, int]
    unfinished: bool
    made_bytes: int

    @property
    def read_ahead_bytes(self) -> Callable[[], int]: ...


@dataclass(eq=False)
class Run:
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
    """Pulls runs from its source while its window of unfinished and untaken runs has room."""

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
        self.runs: deque[Run] = deque()
        self.waiting: list[Run] = []  # Those of `runs` that need a worker.
        self.running = 0
        self.held_bytes = 0
        self.position = 0
        self.closed = False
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
        return self.source.ended and not self.runs

    @property
    def task_bytes(self) -> int:
        return min(self.most_task_bytes, self.scope.read_ahead_bytes() // (2 * self.scope.workers + 4))

    @property
    def task_seconds(self) -> float:
        return max(self.least_task_seconds, self.scope.tuner.task_seconds)

    @property
    def depth(self) -> int:
        return self.scope.tuner.inner_depth

    @property
    def pinned(self) -> bool:
        """Whether it has work that only one worker may do."""
        return self.node.id in self.scope.pinned_workers or any(
            run.worker is not None for run in self.waiting
        )

    def next_run(self, idle: Container[int]) -> Run | None:
        """Return the run that should start next, if one of the `idle` workers may take it."""
        if self.running >= min(self.most_running, self.tuning.workers):
            return None
        for run in self.waiting:
            if (run.worker is None or run.worker in idle) and self.may_resume(run):
                return self._sized(run)
        if self.source.ended or not self.may_grow():
            return None
        if (refs := self.source.pull(self.run_length())) is None:
            if self.source.ended:  # The later stages must be pulled again to see the end.
                self.scope.unfinished = True
                self._announce()
            return None
        run = self.enqueue(refs)
        return self._sized(run) if run.worker is None or run.worker in idle else None

    def may_take_memory(self, run: Run, room: int) -> bool:
        return True

    def enqueue(self, refs: Refs) -> Run:
        run = self.new_run(refs, self.position)
        self.position += len(refs)
        self.runs.append(run)
        self.waiting.append(run)
        return run

    def new_run(self, refs: Refs, position: int) -> Run:
        return Run(self, refs, position)

    def may_grow(self) -> bool:
        stalled = bool(self.runs) and not self.runs[0].done
        return not self.waiting and self.has_window(len(self.runs), stalled)

    def has_window(self, outstanding: int, stalled: bool) -> bool:
        """Whether another run may start. A stage that is `stalled` on its oldest run gets a deeper window."""
        if outstanding and self.held_bytes + self.sizer.bytes_each > self.scope.read_ahead_bytes():
            return False
        return outstanding < (max(self.scope.tuner.stalled_depth, self.depth) if stalled else self.depth)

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
        """Queue a run again, because its worker died or had no memory."""
        self._stop(run)
        self._wait(run)

    def divide(self, run: Run) -> None:
        """Keep only the start of a run whose results are too large together."""
        assert run.refs is not None
        length = -(-len(run.refs) // _DIVISIONS)
        for start in reversed(range(length, len(run.refs), length)):
            self._insert_after(run, self.new_run(run.refs[start : start + length], run.position + start))
        run.refs, run.least_bytes = run.refs[:length], 0

    def finish(self, run: Run, done: Done) -> None:
        assert run.refs is not None
        self._stop(run)
        if inputs := done.consumed + done.cursor_open:
            self.sizer.record(
                inputs, done.seconds, done.size, self.task_seconds, self.task_bytes, done.min_inputs
            )
        run.done, run.nbytes = done, done.size
        self.tuning.busy_seconds += done.seconds
        self.scope.made_bytes += done.size
        self.held_bytes += run.nbytes
        for later in reversed(self.unfinished(run, done)):
            self._insert_after(run, later)
        run.kept = None if done.kept is None else run.refs[done.kept]
        run.refs = None
        self._announce()

    def unfinished(self, run: Run, done: Done) -> list[Run]:
        """Return the runs for the work that a task left undone."""
        assert run.refs is not None
        at = done.consumed
        return [self.new_run(run.refs[at:], run.position + at)] if at < len(run.refs) else []

    def _insert_after(self, run: Run, later: Run) -> None:
        later.announces_calls = run.announces_calls
        self.runs.insert(self.runs.index(run) + 1, later)
        self._wait(later)

    def _wait(self, run: Run) -> None:
        insort(self.waiting, run, key=lambda other: other.position)

    def _announce(self) -> None:
        if self.on_progress:
            self.on_progress()

    def parts_of(self, run: Run) -> tuple[Any, ...]:
        """Return the task's `parts`: the outputs that a resume still wants from each begun input."""
        return ()

    def needs(self, worker: int) -> bool:
        return any(run.worker == worker for run in self.waiting)

    def record_crash(self, run: Run) -> None:
        run.announces_calls = True

    def must_announce_calls(self, run: Run) -> bool:
        return run.announces_calls

    def worker_lost(self, worker: int) -> None:
        """Called after the run that the worker had, if any, is put back."""

    def close(self) -> None:
        self.closed = True
        self.runs.clear()
        self.waiting.clear()
        self.source.close()
        self.source = Nothing()  # This frees the rows that the source held.

    def _stop(self, run: Run) -> None:
        self.running -= 1
        self.held_bytes -= run.nbytes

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
        return sum(run.done.produced for run in self.runs if run.done)

    def may_resume(self, run: Run) -> bool:
        return run is self.runs[0] or self.has_window(self.runs.index(run), stalled=not self.runs[0].done)

    def _sized(self, run: Run) -> Run:
        assert run.refs is not None
        length = self.sizer.length
        if len(run.refs) > 2 * length:  # It was cut when elements seemed cheaper.
            self._insert_after(run, self.new_run(run.refs[length:], run.position + length))
            run.refs = run.refs[:length]
        run.nbytes = max(run.least_bytes, int(len(run.refs) * self.sizer.bytes_each))
        return run
