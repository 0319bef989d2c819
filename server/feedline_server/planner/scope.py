"""What the streams and stages of one job share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from feedline_server.autotune.depth import PrefetchDepth
from feedline_server.autotune.sizing import TASK_BYTES, TaskSizer

if TYPE_CHECKING:
    from feedline_server.planner.stage import Stage


@dataclass(eq=False)
class Scope:
    workers: int
    depth: PrefetchDepth
    read_ahead_bytes: Callable[[], int]
    #: The open stages that store rows, in the order in which they were made: upstream first.
    stages: list[Stage] = field(default_factory=list)
    #: By node and action. They outlive a stage, which `repeat` makes anew for each pass.
    sizers: defaultdict[tuple[int, int], TaskSizer] = field(default_factory=lambda: defaultdict(TaskSizer))
    #: The worker that holds the state of each sequential operator.
    homes: dict[int, int] = field(default_factory=dict)
    #: Set by a stream that moved on but has nothing to show yet, and must be asked again.
    unfinished: bool = False

    @property
    def task_bytes(self) -> int:
        return min(TASK_BYTES, self.read_ahead_bytes() // (2 * self.depth.least))
