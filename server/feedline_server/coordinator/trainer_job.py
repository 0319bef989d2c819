"""The job that delivers one epoch to a trainer."""

from math import inf
from typing import Any

from feedline_engine.operators.batching import Batch
from feedline_engine.operators.tuning import PassThrough, last_prefetch, prefetch_bound
from feedline_engine.plan import Node
from feedline_engine.plan_codec import decode_plan
from feedline_engine.reporting.statistics import judge, operator_stats
from feedline_engine.resume import Journal
from feedline_protocol import messages as m
from feedline_protocol.hashing import Pass
from feedline_server.autotune.tuner import Taken, Tuner
from feedline_server.commands import Send, Wake
from feedline_server.coordinator.job import Job, Services
from feedline_server.coordinator.pools import Pool
from feedline_server.coordinator.scheduler import Scheduler
from feedline_server.coordinator.split_progress import SplitProgress
from feedline_server.memory.blocks import Block, State
from feedline_server.planner.agenda import FEW_STAGES
from feedline_server.planner.lowering import filled, lower
from feedline_server.planner.output import OutputStage
from feedline_server.planner.stage import PlannedTask, Stage

_SLACK_SHARE = 0.2  # `slack_period` holds new tasks back for this share of a step.
_MOST_LISTED_SKIPS = 10_000
_MOST_UNREAD_TEXT = 1 << 24  # Workers may print so many characters while the trainer is not reading.


class TrainerJob(Job):
    """One epoch of one pipeline: what has been sent to its trainer, the trainer's pace, and the statistics."""

    def __init__(
        self, client: int, request: m.Open, pool: Pool, services: Services, tuner: Tuner | None = None
    ) -> None:
        plan = decode_plan(request.plan)
        super().__init__(client, request, plan, pool, services, tuner)
        self.token = b"j%d" % self.id
        if batch := _batch_to_spread(self.plan, self.most_running):
            self.scope.spread = batch.id, lambda: self.output.most_begun()
        if not request.position and SplitProgress.can_trace(plan):
            self.split_progress = SplitProgress(plan, request.epoch)
        rest = self.plan
        if not self.scope.unordered_nodes:
            rest = Journal(self.plan, request.epoch, request.position, request.operator_states).rest
        source = filled(lower(rest, Pass.of_epoch(request.epoch), self.scope), self.scope)
        self.output: OutputStage = OutputStage(self.scope, plan, source)
        prefetch = last_prefetch(self.output.node)
        self._slack_period = prefetch.slack_period if prefetch else None
        self._last_credit = services.clock()
        self.skipped: list[str] = []
        self.delivered = self.taken = self._unread_text = 0
        self.failed = self._prefetched = self._completed = False
        self.successor: TrainerJob | None = None
        #: Messages wait here until the trainer's socket has connected. From then on this is None.
        self._held_back: list[m.Message] | None = []

    @property
    def is_awaited(self) -> bool:
        return not self.output.speculative

    def has_more_for_trainer(self) -> bool:
        return bool(self.output.tasks or self.output.sent)

    def urgent_stages(self) -> list[Stage]:
        """The stage nearest to the trainer goes first, but a cursor leads while a delivery is under way."""
        if self.output.running and 0 < len(self.scope.stages) <= FEW_STAGES:
            return [self.output, *(stage for stage in self.scope.stages if stage.pinned)]
        return [self.output]

    def show(self, printed: m.Printed | m.Warned) -> None:
        self._unread_text += len(printed.text)
        if self._unread_text < _MOST_UNREAD_TEXT:
            self._send(printed)

    def report_fault(self, fault: m.Refused | m.Evicted) -> None:
        self.failed = True
        if isinstance(fault, m.Evicted) and fault.lost and (self.scope.unordered_nodes or self.output.splits):
            fault = m.Refused(
                "DaemonError",
                "rows between stages were lost with a Ray node. This pipeline cannot make them again, as its order "
                'is not fixed: it has deterministic=False or share(mode="split"). Start the epoch again.',
            )
        self._send(fault)

    def finish(self, planned: PlannedTask, done: m.Done, allowance: int) -> None:
        super().finish(planned, done, allowance)
        if planned.stage is self.output:
            self._deliver(planned, allowance)

    def note_released(self, block: Block) -> None:
        """A release may overtake the credit for its delivery, as it comes on the other socket."""
        if (place := block.delivery[1] - self.taken) >= 0:
            self.output.sent[place].block = None

    def flush(self) -> None:
        """Send what the streams have left, and end the job if they have no more elements."""
        ends = not self.over and self.output.exhausted
        if ends:
            self._completed = True
            self.output.close()  # The trainer may be long in taking the last deliveries.
        super().flush()
        if self.request.next_epoch_delay is not None and not self._prefetched and self._is_nearly_done():
            self._prefetched = True
            self.services.nearly_done(self)
        for summary, warn in self.scope.skipped:
            if len(self.skipped) < _MOST_LISTED_SKIPS:
                self.skipped.append(summary)
            if warn:
                self.show(m.Warned(f"Skipped an element: {summary}"))
        self.scope.skipped.clear()
        if ends:
            self.over = True
            self._send(m.End(self.status(), self._take_progress_events()))

    def credit(self, taken: int) -> None:
        """Note that the trainer has taken so many deliveries in all."""
        held_back, self._held_back, self._unread_text = self._held_back or [], None, 0
        for message in held_back:
            self._send(message)
        while self.taken < taken and self.output.sent:
            self.output.take()
            self.taken += 1
        if self.successor:
            self.successor.scope.wake()

    def stop(self) -> list[Block]:
        self.over = True
        blocks = [planned.block for planned in self.output.tasks if planned.block and planned.done]
        self.output.close()
        self.flush()
        if self.successor:
            self.successor.output.before = None
            self.successor.scope.wake()
        return blocks

    def give_back(self) -> None:
        """Return to each split what the trainer, which is leaving, has not received."""
        if not self.split_progress:
            return
        if not self.failed and (self.output.sent or not self._completed):
            self.split_progress.give_back(self.output.received)
        self.split_progress.close()

    def close(self, scheduler: Scheduler) -> None:
        """Remove the job, and free the deliveries that its trainer has not taken."""
        while self.output.sent:
            if block := self.output.sent.popleft().block:
                scheduler.free(block)
        scheduler.remove(self)

    def record_pace(self, credit: m.Credit) -> None:
        """Take in a credit from the trainer's socket, and tell the tuner of the trainer's pace."""
        output, now = self.output, self.scope.clock()
        used, before = output.in_hand - output.received, self.taken
        self.credit(credit.taken)
        used += output.received - output.in_hand  # The trainer has used all but the latest delivery.
        output.trainer_waits, self._last_credit = credit.waiting, now
        if not before or self.taken == before:  # Every trainer waits for its first delivery.
            return
        taken = Taken(used, credit.worked, credit.waited, len(output.sent), self.taken - before)
        self.scope.tuner.record_taken(now, taken)
        period = self._slack_period
        if period and credit.worked and not credit.waited and self.taken // period > before // period:
            pause = _SLACK_SHARE * credit.worked / max(1, used)
            output.paused_until = now + pause
            self.services.emit(Wake(pause, self.id))

    def status(self) -> dict[str, Any]:
        scope, tuner, wait_share = self.scope, self.scope.tuner, self._wait_share()
        status = {
            "epoch": self.request.epoch,
            "delivered": self.delivered,
            "skipped": self.skipped,
            "id": self.id,
            "pipeline": self.plan.chain(),
            "rate": tuner.pace.rate,
            "wait_share": wait_share,
            "prefetch": self.output.prefetch_elements(),
            "operators": operator_stats(self.plan, scope.meter, self.most_running, tuner.threads),
            "stages": [stage.stats() for stage in (*scope.stages, self.output)],
            "tokens": list(scope.meter.tokens.items()),
            "choices": list(tuner.choices),
            "cores": self.services.workers,
            "most_workers": self.most_running,
            "busy_workers": min(scope.load.workers(scope.clock()), self.most_running),
            "limit": self._limit(),
        }
        return status | judge(status, wait_share)

    def _wait_share(self) -> float:
        """This includes the present wait, which a credit will report only when it has ended."""
        output, pace = self.output, self.scope.tuner.pace
        overdue = self.scope.clock() - self._last_credit - output.in_hand / (pace.demand or inf)
        return pace.wait_share(0 if output.sent or self.over else max(0, overdue))

    def _limit(self) -> str | None:
        """Name the setting that keeps the job from using more workers, if one does."""
        bound = self.output.bound
        if self.most_running < self.services.workers:
            return f"cpu_budget={self.most_running}"
        if bound is not None and bound + 1 < self.most_running and not self.scope.spread:
            return f"prefetch({bound})"
        fits = self.scope.read_ahead_bytes() // max(1, int(self.output.sizer.bytes_each))
        return "the memory budget" if fits < self.most_running else None

    def _is_nearly_done(self) -> bool:
        if self._completed:
            return True
        return not self.request.next_epoch_delay and not self.over and self.output.source.ended

    def _deliver(self, latest: PlannedTask, allowance: int) -> None:
        for planned in self.output.send_finished(latest):
            assert planned.done
            if planned.block:
                planned.block.move(State.LEASED)
                planned.block.delivery = self.id, self.taken + len(self.output.sent) - 1
            done, block = planned.done, planned.block.id if planned.block else None
            events = self._take_progress_events()
            self._send(m.Delivery(done.tables, done.inline, block, done.size, allowance, events))
            self.delivered += done.produced

    def _take_progress_events(self) -> m.ProgressEvents:
        progress_events, self.scope.progress_events = self.scope.progress_events, []
        if self.split_progress:
            self.split_progress.note_sent(progress_events, self.output.received)
        return progress_events

    def _send(self, message: m.Message) -> None:
        if self._held_back is None:
            self.services.emit(Send(self.token, message))
        else:
            self._held_back.append(message)


def _batch_to_spread(plan: Node, workers: int) -> Batch | None:
    """Return the final `batch`, if a small `prefetch` would leave workers idle unless they share each batch."""
    bound, last = prefetch_bound(plan), plan
    while isinstance(last, PassThrough) and not last.ends_stage:
        last = last.input
    if bound is None or bound + 1 >= workers or not isinstance(last, Batch) or last.sequential:
        return None
    return last if any(node.calls_user for node in last.input.fused()) else None
