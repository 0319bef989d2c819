"""What the streams and stages of one job share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from feedline_engine.meter import Meter
from feedline_engine.operators.trainers import Share
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Evicted, Printed, ProgressEvents, Refused, Warned
from feedline_server.autotune.estimates import Load
from feedline_server.autotune.tuner import Tuner
from feedline_server.memory.heap import ObjectStore
from feedline_server.planner.agenda import Agenda
from feedline_server.planner.caches import ByPositionCache, Caches
from feedline_server.planner.stage import Stage
from feedline_server.planner.stream import Stream


@dataclass(eq=False, slots=True)
class Scope:
    workers: int
    tuner: Tuner
    clock: Callable[[], float]
    read_ahead_bytes: Callable[[], int]
    caches: Caches
    new_cursor: Callable[[], int]
    #: Asks the scheduler to look at this job again, after another job has changed something for it.
    wake: Callable[[], None]
    #: Opens a reader of a shared computation. Its last argument starts that computation in a scope of its own.
    share: Callable[[Share, Pass, Callable[[Scope], Stream]], Stream]
    #: The ids of the nodes whose results may be passed on in the order in which they finish.
    unordered_nodes: set[int]
    #: Ray's object store, if the job's rows lie there and not in the heaps.
    store: ObjectStore | None = None
    #: Whether the plan has a cache that fills in any order.
    has_caches: bool = False
    #: What each such cache on disk has, by its payload's id.
    chunk_stores: dict[int, ByPositionCache] = field(default_factory=dict)
    #: The open stages that store rows, in the order in which they were made: upstream first.
    stages: dict[Stage, None] = field(default_factory=dict)
    agenda: Agenda[Stage] = field(default_factory=Agenda)
    #: The worker that holds the state of each sequential operator.
    assigned_workers: dict[int, int] = field(default_factory=dict)
    #: A stream sets this if it made progress but has nothing to give yet, so that it is pulled again.
    needs_another_pull: bool = False
    #: A stage sets this if it has a task that only one worker, now busy, may run.
    awaits_a_worker: bool = False
    #: The length of each chunk store that this job has finished.
    written: dict[int, int] = field(default_factory=dict)
    #: The job passes these on: cursors to close, with their workers, and dropped elements, with whether to warn.
    abandoned_cursors: list[tuple[int, int]] = field(default_factory=list)
    skipped: list[tuple[str, bool]] = field(default_factory=list)
    progress_events: ProgressEvents = field(default_factory=list)
    #: A shared computation reports here what it printed, and why this job cannot go on.
    printed: list[Printed | Warned] = field(default_factory=list)
    fault: Refused | Evicted | None = None
    made_bytes: int = 0
    meter: Meter = field(default_factory=Meter)
    load: Load = field(default_factory=Load)
    #: Under a small `prefetch(n)`: the last batch's node, and how many batches may have been begun so far.
    spread: tuple[int, Callable[[], int]] | None = None

    def skip(self, summary: str, warn: bool) -> None:
        self.skipped.append((summary, warn))
