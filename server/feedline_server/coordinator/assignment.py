"""A task that a worker is running: the memory for its results, and its entry in a client's timeline."""

from dataclasses import dataclass
from typing import Any

from feedline_engine.meter import Meter
from feedline_engine.process.crashes import Call
from feedline_engine.reporting.statistics import first_shown, is_shown
from feedline_protocol.messages import Abandoned, Done, File, Refused
from feedline_protocol.shm.writing import INLINE
from feedline_server.coordinator.job import Job
from feedline_server.coordinator.pools import Worker
from feedline_server.memory.budget import Memory
from feedline_server.planner.output import OutputStage
from feedline_server.planner.stage import PlannedTask

_OFFER_MARGIN = 1.15  # An offer is this many times the bytes that its task is expected to store.
_MOST_TIMELINE_ENTRIES = 50_000  # Each task is an entry, and so is each of its operators.
_RETRY_LATER = Refused("", "")


@dataclass(eq=False, slots=True)
class Assignment:
    worker: Worker
    job: Job
    planned: PlannedTask
    announces_calls: bool  # Whether the worker reports each call first, so that a crash can be traced to one.
    began: float
    heard_at: float  # The worker last gave a sign of life at this time.
    call: Call | None = None  # The call that was announced last.
    loading: bool = False  # Whether the worker is importing or unpickling, which is never timed out.
    stack_asked_at: float | None = None
    awaits_stack: bool = False
    timeout_report: str | None = None  # This is set once the worker is being killed for a timeout.
    orphaned_at: float | None = None  # Its stage was first seen closed at this time.

    def offer(self, memory: Memory) -> File | None:
        """Return room for results like the recent ones. It goes with the task, which then seldom has to ask."""
        planned = self.planned
        if isinstance(planned.stage, OutputStage):
            if planned.nbytes <= INLINE:
                return None
            return self._block(memory, min(planned.nbytes, memory.budget))
        nbytes = int(planned.nbytes * _OFFER_MARGIN)
        if not planned.stage.takes_offers or self.worker.pool.store or not memory.heap_has_room(nbytes):
            return None
        return self._segment(memory, nbytes)

    def reserve(self, memory: Memory, nbytes: int) -> File | Refused:
        """Answer the worker's Reserve, with a block for a delivery or a segment for rows."""
        planned = self.planned
        if planned.stage.closed:
            return _RETRY_LATER
        if not isinstance(planned.stage, OutputStage):
            return self._segment(memory, nbytes)
        if nbytes > memory.budget and planned.refs is not None and len(planned.refs) > 1:
            planned.stage.divide(planned)  # The task was cut when elements were smaller.
            return _RETRY_LATER
        if nbytes > memory.budget:
            return Refused(
                "DaemonError",
                f"an element of {self.job.plan.short_label} needs {nbytes:,} bytes, but the daemon's whole memory "
                f"budget is {memory.budget:,}. Use smaller batches, or raise `feedline serve --memory`.",
            )
        if planned.block and planned.block.size >= nbytes:
            return File(planned.block.id, planned.block.size)
        first = planned.stage.tasks[0]
        # The oldest task will need as much, and it has no block if it started before sizes were known.
        for_first = nbytes if first is not planned and not first.block and not first.done else 0
        growth = nbytes - (planned.block.size if planned.block else 0)
        if growth + for_first > memory.room and not planned.stage.is_awaited(planned):
            planned.least_bytes = nbytes
            return _RETRY_LATER
        return self._block(memory, nbytes)

    def _block(self, memory: Memory, nbytes: int) -> File:
        planned = self.planned
        block = planned.block = memory.provide(self.job.client, planned.block, nbytes, self.worker.id)
        block.writers.add(self.worker.id)
        return File(block.id, block.size)

    def _segment(self, memory: Memory, nbytes: int) -> File:
        segment = self.planned.segment = memory.store(nbytes)
        return File(segment.heap.file, segment.size, segment.offset)


class Timeline:
    """The tasks that were run for a client, kept until it collects them."""

    def __init__(self) -> None:
        self._tasks: list[dict[str, Any]] = []
        self._entries = self._dropped = 0

    def record(self, task: Assignment, ended: float, outcome: Done | Abandoned | None) -> None:
        """Add a task that has ended. With no `outcome`, its worker died."""
        if self._entries >= _MOST_TIMELINE_ENTRIES:
            self._dropped += 1
            return
        if isinstance(outcome, Done):
            done, label = outcome, "done"
        else:
            done, label = Done(0, 0), "abandoned" if outcome else "worker died"
        meter = Meter()
        meter.add(done.readings)
        operators = [
            (node.short_label, cost.seconds, cost.cpu_seconds, cost.bytes, cost.elements)
            for node in task.job.plan.walk()
            if (cost := meter.costs.get(node.id)) and is_shown(node)
        ]
        self._entries += 1 + len(operators)
        self._tasks.append(
            {
                "worker": task.worker.pid,
                "job": task.job.id,
                "stage": first_shown(task.planned.stage.node).short_label,
                "began": task.began,
                "ended": ended,
                "outcome": label,
                "elements": done.produced,
                "operators": operators,
            }
        )

    def collect(self) -> dict[str, Any]:
        report = {"tasks": self._tasks, "dropped": self._dropped}
        self._tasks, self._entries, self._dropped = [], 0, 0
        return report
