"""A job's last stage, whose results go to the trainer."""

from collections import deque
from collections.abc import Iterator

from feedline_protocol.messages import Action
from feedline_protocol.operators.tuning import PassThrough, Prefetch
from feedline_protocol.overtaking import delivers_as_finished
from feedline_protocol.plan import AUTOTUNE, Node
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import Run, Stage
from feedline_server.planner.stream import Stream


class OutputStage(Stage):
    action = Action.DELIVER

    def __init__(self, scope: Scope, plan: Node, source: Stream) -> None:
        super().__init__(scope, plan, source)
        self.sent: deque[Run] = deque()  # to the trainer, which has not taken them yet
        self._overtakes = delivers_as_finished(plan)
        self._bound = _prefetch_bound(plan)

    @property
    def pinned(self) -> bool:
        return False

    def is_awaited(self, run: Run) -> bool:
        """Whether the trainer can get nothing until this run is done. Such a run always has memory."""
        return not self.sent and run is self.runs[0]

    def may_grow(self) -> bool:
        if self.waiting:
            return False
        if self._bound is not None and self.ready_elements() >= self._bound:
            return False
        if self.has_window(len(self.runs) + len(self.sent), stalled=not self.sent):
            return True
        self.scope.depth.record_full()
        return False

    def ready_elements(self) -> int:
        return sum(run.done.produced for runs in (self.sent, self.runs) for run in runs if run.done)

    def prefetch_elements(self) -> int:
        return self._bound or self.scope.depth.tasks * self.sizer.length

    def run_length(self) -> int:
        length = super().run_length()
        return length if self._bound is None else min(length, max(1, self._bound // self.most_running))

    def send_finished(self, latest: Run) -> Iterator[Run]:
        while self.runs and (self.runs[0].done or (self._overtakes and latest in self.runs)):
            run = self.runs[0] if self.runs[0].done else latest
            self.runs.remove(run)
            self.sent.append(run)
            yield run

    def take(self) -> None:
        self.held_bytes -= self.sent.popleft().nbytes


def _prefetch_bound(plan: Node) -> int | None:
    while isinstance(plan, PassThrough):
        if isinstance(plan, Prefetch):
            return None if plan.size == AUTOTUNE else max(1, plan.size)
        plan = plan.input
    return None
