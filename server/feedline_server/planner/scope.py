"""What the streams and stages of one job share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from feedline_engine.meter import Meter
from feedline_engine.operators.trainers import Share
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Evicted, Printed, ProgressEvents, Refused, Warned
from feedline_server.autotune.estimates import Load
from feedline_server.autotune.tuner import Tuner
from feedline_server.memory.heap import ObjectStore
from feedline_server.planner.stream import Stream

if TYPE_CHECKING:
    from feedline_server.planner.caches import Caches
    from feedline_server.planner.stage import Stage


@dataclass(eq=False)
class Scope:
    workers: int
    tuner: Tuner
    clock: Callable[[], float]
    read_ahead_bytes: Callable[[], int]
    caches: Caches
    new_cursor: Callable[[], int]
    #: Asks for the job to be looked at again, when another job has changed something for it.
    wake: Callable[[], None]
    #: Opens a reader of a shared computation, given how to start that in a scope of its own.
    share: Callable[[Share, Pass, Callable[[Scope], Stream]], Stream]
    #: The nodes whose finished work may overtake slower work.
    unordered_nodes: set[int]
    #: Where its rows lie, if not in the heaps.
    store: ObjectStore | None = None
    #: The open stages that store rows, in the order in which they were made: upstream first.
    stages: list[Stage] = field(default_factory=list)
    #: The worker that holds the state of each sequential operator.
    homes: dict[int, int] = field(default_factory=dict)
    #: Set by a stream that moved on but has nothing to show yet, and must be asked again.
    unfinished: bool = False
    #: The length of each shelf that this job has finished.
    written: dict[int, int] = field(default_factory=dict)
    #: For the job to pass on: cursors with their workers, and dropped elements with whether to warn of each.
    abandoned_cursors: list[tuple[int, int]] = field(default_factory=list)
    skipped: list[tuple[str, bool]] = field(default_factory=list)
    progress_events: ProgressEvents = field(default_factory=list)
    #: Likewise from a shared computation: what it printed, and why the job cannot go on.
    printed: list[Printed | Warned] = field(default_factory=list)
    fault: Refused | Evicted | None = None
    made_bytes: int = 0
    meter: Meter = field(default_factory=Meter)
    load: Load = field(default_factory=Load)
    #: Under a small `prefetch(n)`: the last batch's node, and how many batches may have been begun so far.
    spread: tuple[int, Callable[[], int]] | None = None

    def skip(self, summary: str, warn: bool) -> None:
        self.skipped.append((summary, warn))
