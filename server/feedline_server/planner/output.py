"""A job's last stage, whose results go to the trainer."""

from collections import deque
from collections.abc import Iterator

from feedline_protocol.messages import Action
from feedline_protocol.operators.trainers import Share
from feedline_protocol.operators.tuning import PassThrough, Prefetch
from feedline_protocol.overtaking import delivers_as_finished
from feedline_protocol.plan import AUTOTUNE, Node
from feedline_server.autotune.portion import Portion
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
        #: That of the epoch before, while the trainer has yet to take its results. They share one window.
        self.before: OutputStage | None = None
        self.speculative = False  # no trainer has asked for this epoch yet
        #: For a reader of a split, which must not take elements that another could use sooner.
        splits = any(isinstance(node, Share) and node.mode == "split" for node in plan.walk())
        self.portion = Portion() if splits else None

    @property
    def pinned(self) -> bool:
        return False

    def is_awaited(self, run: Run) -> bool:
        """Whether the trainer can get nothing until this run is done. Such a run always has memory."""
        return not self.sent and run is self.runs[0] and not self.speculative

    def may_take_memory(self, run: Run, room: int) -> bool:
        return run.nbytes <= room or self.is_awaited(run)

    def may_grow(self) -> bool:
        if self.waiting:
            return False
        if self._bound is not None and self.ready_elements() >= self._bound:
            return False
        outstanding = sum(len(stage.runs) + len(stage.sent) for stage in (self, self.before) if stage)
        if self.portion and outstanding >= self.portion.TASKS:
            return False
        if self.has_window(outstanding, stalled=not self.sent and not self.before):
            return True
        self.scope.depth.record_full()
        return False

    def ready_elements(self) -> int:
        own = sum(run.done.produced for runs in (self.sent, self.runs) for run in runs if run.done)
        return own + (self.before.ready_elements() if self.before else 0)

    def prefetch_elements(self) -> int:
        return self._bound or self.scope.depth.tasks * self.sizer.length

    def run_length(self) -> int:
        length = super().run_length()
        if self.portion:
            length = min(length, self.portion.length)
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
