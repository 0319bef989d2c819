"""The tasks that were run for a client, kept until it collects them."""

from typing import Any

from feedline_engine.meter import Meter
from feedline_engine.reporting.statistics import first_shown, is_shown
from feedline_protocol.messages import Abandoned, Done
from feedline_server.coordinator.job import Job
from feedline_server.planner.stage import Run

_MOST_ENTRIES = 50_000  # tasks and their operators, between two collections


class Timeline:
    def __init__(self) -> None:
        self._tasks: list[dict[str, Any]] = []
        self._entries = self._dropped = 0

    def record(
        self,
        job: Job,
        run: Run,
        pid: int | None,
        began: float,
        ended: float,
        outcome: Done | Abandoned | None,
    ) -> None:
        """With no `outcome`, the worker died."""
        if self._entries >= _MOST_ENTRIES:
            self._dropped += 1
            return
        done = outcome if isinstance(outcome, Done) else Done(0, 0)
        meter = Meter()
        meter.add(done.readings)
        operators = [
            (node.short_label, cost.seconds, cost.cpu_seconds, cost.bytes, cost.elements)
            for node in job.plan.walk()
            if (cost := meter.costs.get(node.id)) and is_shown(node)
        ]
        self._entries += 1 + len(operators)
        self._tasks.append(
            {
                "worker": pid,
                "job": job.id,
                "stage": first_shown(run.stage.node).short_label,
                "began": began,
                "ended": ended,
                "outcome": "done" if done is outcome else "abandoned" if outcome else "worker died",
                "elements": done.produced,
                "operators": operators,
            }
        )

    def collect(self) -> dict[str, Any]:
        facts = {"tasks": self._tasks, "dropped": self._dropped}
        self._tasks, self._entries, self._dropped = [], 0, 0
        return facts
