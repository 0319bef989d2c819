"""A job that has no trainer: it computes what the readers of one window share."""

from collections.abc import Callable, Container
from typing import Any

from feedline_engine.operators.trainers import AMONG_RANKS, Share
from feedline_protocol.messages import Done, Evicted, Printed, Refused, Warned
from feedline_server.coordinator.job import Job
from feedline_server.coordinator.pools import Pool
from feedline_server.memory.blocks import Block
from feedline_server.planner.scope import Scope
from feedline_server.planner.shared_rows import SharedRows
from feedline_server.planner.stage import Run

NO_CLIENT = 0


class SharedJob(Job):
    def __init__(self, opener: Job, node: Share, pool: Pool, most_bytes: Callable[[], int]) -> None:
        super().__init__(NO_CLIENT, opener.skeleton, opener.plan, opener.context, pool, opener.services)
        self.scope.tuner.threads = opener.scope.tuner.threads
        self._node = node
        wake_stages = self.scope.wake
        self.rows = SharedRows(node, self.scope, wake_stages, most_bytes)

        def wake() -> None:
            wake_stages()
            self.rows.wake_readers()

        self.scope.wake = wake

    def next_run(self, idle: Container[int], room: int) -> Run | None:
        run = super().next_run(idle, room)
        if self.scope.unfinished:  # only a reader's pull moves the last stream on
            self.rows.wake_readers()
        return run

    def finish(self, run: Run, done: Done, allowance: int) -> None:
        super().finish(run, done, allowance)
        self.rows.wake_readers()

    def beneficiaries(self) -> list[Scope]:
        return [reader.scope for reader in self.rows.readers]

    def facts(self) -> dict[str, Any]:
        node = self._node
        return {
            "id": self.id,
            "name": "the ranks' common stages" if node.mode == AMONG_RANKS else node.group,
            "pipeline": node.input.chain(),
            "readers": len(self.rows.readers),
            "stages": [stage.facts() for stage in self.scope.stages],
        }

    def show(self, printed: Printed | Warned) -> None:
        for scope in self.beneficiaries()[:1]:
            scope.printed.append(printed)
            scope.wake()

    def report_fault(self, fault: Refused | Evicted) -> None:
        self.rows.fail(fault)

    def stop(self) -> list[Block]:
        self.over = True
        self.rows.source.close()
        self.settle()
        return []
