"""A job's last stage, whose results go to the trainer."""

from collections import deque
from collections.abc import Iterator

from feedline_engine.operators.trainers import split_in
from feedline_engine.operators.tuning import prefetch_bound
from feedline_engine.plan import MAX_DEPTH, Node
from feedline_engine.unordered import delivers_as_finished
from feedline_protocol.messages import Action
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import PlannedTask, Stage
from feedline_server.planner.stream import Stream

# A reader of a split must not claim elements that another could use sooner.
_SPLIT_TASKS, _SPLIT_SECONDS = 2, 0.01


class OutputStage(Stage):
    action = Action.DELIVER
    pinned = False
    scope: Scope

    def __init__(self, scope: Scope, plan: Node, source: Stream) -> None:
        super().__init__(scope, plan, source)
        self.sent: deque[PlannedTask] = deque()  # Sent to the trainer, and not yet taken.
        self.bound = prefetch_bound(plan)
        #: The previous epoch's stage, until the trainer has taken its results. The two share one read-ahead limit.
        self.before: OutputStage | None = None
        self.speculative = False  # True while this is a next-epoch prefetch that no trainer has asked for.
        self.paused_until = 0.0  # `slack_period` holds new tasks back until this time.
        self.in_hand = 0  # The number of elements in the delivery that the trainer took last.
        self.trainer_waits = False
        self.received = 0  # The number of elements that the trainer has taken.
        self._unordered = delivers_as_finished(plan)
        self.splits = split_in(plan) is not None
        self.urgency = 2 * MAX_DEPTH + 1

    @property
    def depth(self) -> int:
        return self.scope.tuner.depth

    def is_awaited(self, planned: PlannedTask) -> bool:
        """Whether the trainer can get nothing until this task is done. Such a task always has memory."""
        return not self.sent and planned is self.tasks[0] and not self.speculative

    def may_take_memory(self, planned: PlannedTask, room: int) -> bool:
        return planned.nbytes <= room or self.is_awaited(planned)

    def may_grow(self) -> bool:
        if self.waiting or (self.sent and self.scope.clock() < self.paused_until):
            return False
        if self.bound is not None:
            return self.most_begun() > self.position and self.has_window(len(self.tasks), stalled=True)
        outstanding = len(self.tasks) + len(self.sent)
        if self.before:
            outstanding += len(self.before.tasks) + len(self.before.sent)
        if self.splits:
            return outstanding < _SPLIT_TASKS
        if self.has_window(outstanding, stalled=not self.sent and not self.before):
            return True
        self.scope.tuner.record_full(self.scope.clock())
        return False

    def most_begun(self) -> int:
        """Return how many elements may be begun under `prefetch(n)`: n past the one the trainer has or awaits."""
        if self.before:
            return self.before.most_begun() - self.before.position
        reached = self.received + 1 if self.trainer_waits else self.received - max(0, self.in_hand - 1)
        return reached + (self.bound or 0)

    def ready_elements(self) -> int:
        return super().ready_elements() + sum(planned.done.produced for planned in self.sent if planned.done)

    def prefetch_elements(self) -> int:
        return self.depth * self.task_length() if self.bound is None else self.bound

    def task_length(self) -> int:
        length, tuner = super().task_length(), self.scope.tuner
        if self.bound is not None:
            share = self.bound // (self.most_running + 1)
            return max(1, min(length, self.most_begun() - self.position, share))
        if self.splits:
            return max(1, min(length, int((tuner.pace.demand or 0) * _SPLIT_SECONDS), 2 * self.in_hand))
        if (most := tuner.most_in_a_delivery()) is None:
            return length
        return min(length, max(most, self.sizer.min_inputs if tuner.pace.wait_share() > 0.01 else 1))

    def send_finished(self, latest: PlannedTask) -> Iterator[PlannedTask]:
        while self.tasks and (self.tasks[0].done or (self._unordered and latest in self.tasks)):
            planned = self.tasks[0] if self.tasks[0].done else latest
            self.tasks.remove(planned)
            self.sent.append(planned)
            yield planned

    def take(self) -> None:
        planned = self.sent.popleft()
        assert planned.done
        self.held_bytes -= planned.nbytes
        self.in_hand, self.received = planned.done.produced, self.received + planned.done.produced
