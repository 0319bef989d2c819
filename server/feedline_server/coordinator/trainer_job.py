"""One epoch of one pipeline: what has been sent to its trainer, its pace and its statistics."""

from collections import deque
from math import inf
from typing import Any

from feedline_engine.operators.batching import Batch
from feedline_engine.operators.tuning import PassThrough, last_prefetch, prefetch_bound
from feedline_engine.plan import Node
from feedline_engine.plan_codec import decode_plan
from feedline_engine.reporting.statistics import judge, operator_facts
from feedline_engine.resume import Journal
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import (
    Credit,
    Delivery,
    Done,
    End,
    Evicted,
    Message,
    Open,
    Printed,
    ProgressEvents,
    Refused,
    Warned,
)
from feedline_server.autotune.tuner import Taken, Tuner
from feedline_server.commands import Send, Wake
from feedline_server.coordinator.job import Job, Services
from feedline_server.coordinator.pools import Pool
from feedline_server.memory.blocks import Block, State
from feedline_server.planner.lowering import lower
from feedline_server.planner.output import OutputStage
from feedline_server.planner.stage import Run, Stage

_SLACK_SHARE = 0.2  # of a step, for which `slack_period` holds refills back


class Pacing:
    def __init__(self, output: OutputStage) -> None:
        self._output, self._tuner, self._clock = output, output.scope.tuner, output.scope.clock
        self._period = prefetch.slack_period if (prefetch := last_prefetch(output.node)) else None
        self._last_credit = self._clock()

    def handle_event(self, credit: Credit, used: int, before: int, taken: int) -> float:
        """The trainer has used so many elements, and gone from `before` deliveries to `taken`.

        Return the seconds for which refills are now held back.
        """
        output, now = self._output, self._clock()
        output.trainer_waits, self._last_credit = credit.waiting, now
        if not before or taken == before:  # every trainer waits for its first delivery
            return 0.0
        self._tuner.record_taken(now, Taken(used, credit.worked, credit.waited, len(output.sent)))
        if not self._period or credit.waited or taken % self._period:
            return 0.0
        pause = _SLACK_SHARE * credit.worked / max(1, used)
        output.paused_until = now + pause
        return pause

    def wait_share(self, over: bool) -> float:
        """This includes the present wait, which a credit will report only when it has ended."""
        output, pace = self._output, self._tuner.pace
        overdue = self._clock() - self._last_credit - output.in_hand / (pace.appetite or inf)
        return pace.wait_share(0 if output.sent or over else max(0, overdue))


def job_facts(job: Job, output: OutputStage, wait_share: float) -> dict[str, Any]:
    scope, tuner = job.scope, job.scope.tuner
    facts = {
        "id": job.id,
        "pipeline": job.plan.chain(),
        "rate": tuner.pace.rate,
        "wait_share": wait_share,
        "prefetch": output.prefetch_elements(),
        "operators": operator_facts(job.plan, scope.meter, job.most_running, tuner.threads),
        "stages": [stage.facts() for stage in (*scope.stages, output)],
        "choices": list(tuner.choices),
        "cores": job.services.workers,
        "most_workers": job.most_running,
        "busy_workers": min(scope.load.workers(scope.clock()), job.most_running),
        "limit": _limit(job, output),
    }
    return facts | judge(facts, wait_share)


def _limit(job: Job, output: OutputStage) -> str | None:
    """The setting that keeps it from using more workers, if one does."""
    if job.most_running < job.services.workers:
        return f"cpu_budget={job.most_running}"
    if output.bound is not None and output.bound + 1 < job.most_running and not job.scope.spread:
        return f"prefetch({output.bound})"
    fits = job.scope.read_ahead_bytes() // max(1, int(output.sizer.bytes_each))
    return "the memory budget" if fits < job.most_running else None


_MOST_LISTED_SKIPS = 10_000
_MOST_UNREAD_TEXT = 1 << 24  # characters that workers may print while the trainer is not reading


class TrainerJob(Job):
    def __init__(
        self, client: int, request: Open, pool: Pool, services: Services, tuner: Tuner | None = None
    ) -> None:
        super().__init__(
            client, request.plan, decode_plan(request.plan), request.context, pool, services, tuner
        )
        self.request, self.token = request, b"j%d" % self.id
        if batch := _batch_to_spread(self.plan, self.most_running):
            self.scope.spread = batch.id, lambda: self.output.most_begun()
        rest = self.plan
        if not self.scope.unordered_nodes:
            rest = Journal(self.plan, request.epoch, request.position, request.operator_states).rest
        self.output: OutputStage = OutputStage(
            self.scope, self.plan, lower(rest, Pass.of_epoch(request.epoch), self.scope)
        )
        self.pacing = Pacing(self.output)
        self.skipped: list[str] = []
        self.delivered = self.taken = self._unread_text = 0
        self.failed = self._prefetched = self._completed = False
        self.successor: TrainerJob | None = None
        self._held_back: list[Message] | None = []  # until the trainer's socket has connected

    def stages_by_urgency(self) -> list[Stage]:
        """Nearest to the trainer first. A cursor has only one worker, so it leads while another is delivering."""
        stages = [self.output, *reversed(self.scope.stages)]
        if len(stages) > 1 and self.output.running:
            stages.sort(key=lambda stage: not stage.pinned)
        return stages

    def show(self, printed: Printed | Warned) -> None:
        self._unread_text += len(printed.text)
        if self._unread_text < _MOST_UNREAD_TEXT:
            self._send(printed)

    def report_fault(self, fault: Refused | Evicted) -> None:
        self.failed = True
        if isinstance(fault, Evicted) and fault.lost and (self.scope.unordered_nodes or self.output.splits):
            fault = Refused(
                "DaemonError",
                "rows between stages were lost with a Ray node. This pipeline cannot make them again, as its order "
                'is not fixed: it has deterministic=False or share(mode="split"). Start the epoch again.',
            )
        self._send(fault)

    def finish(self, run: Run, done: Done, allowance: int) -> None:
        super().finish(run, done, allowance)
        if run.stage is self.output:
            self._deliver(run, allowance)

    def note_released(self, block: Block) -> None:
        """A release may overtake the credit for its delivery, as it comes on the other socket."""
        if (place := block.delivery[1] - self.taken) >= 0:
            self.output.sent[place].block = None

    def settle(self) -> None:
        """This also ends the job if its streams have no more."""
        if ends := not self.over and self.output.exhausted:
            self._completed = True
            self.output.close()  # the trainer may be long in taking the last deliveries
        super().settle()
        if self.request.next_epoch_delay is not None and not self._prefetched and self._is_nearly_done():
            self._prefetched = True
            self.services.nearly_done(self)
        for summary, warn in self.scope.skipped:
            if len(self.skipped) < _MOST_LISTED_SKIPS:
                self.skipped.append(summary)
            if warn:
                self.show(Warned(f"Skipped an element: {summary}"))
        self.scope.skipped.clear()
        if ends:
            self.over = True
            self._send(End(self.facts(), self._take_progress_events()))

    def credit(self, taken: int) -> None:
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
        blocks = [run.block for run in self.output.runs if run.block and run.done]
        self.output.close()
        self.settle()
        if self.successor:
            self.successor.output.before = None
            self.successor.scope.wake()
        return blocks

    def untaken_blocks(self) -> list[Block]:
        sent, self.output.sent = self.output.sent, deque()
        return [run.block for run in sent if run.block]

    def record_pace(self, credit: Credit) -> None:
        """Take in a credit from the trainer's socket."""
        used, before = self.output.in_hand, self.taken
        self.credit(credit.taken)
        if pause := self.pacing.handle_event(credit, used, before, self.taken):
            self.services.emit(Wake(pause, self.id))

    def facts(self) -> dict[str, Any]:
        own = {"epoch": self.request.epoch, "delivered": self.delivered, "skipped": self.skipped}
        return own | job_facts(self, self.output, self.pacing.wait_share(self.over))

    def _is_nearly_done(self) -> bool:
        return self._completed or (
            not self.request.next_epoch_delay and not self.over and self.output.source.ended
        )

    def _deliver(self, latest: Run, allowance: int) -> None:
        for run in self.output.send_finished(latest):
            assert run.done
            if run.block:
                run.block.move(State.LEASED)
                run.block.delivery = self.id, self.taken + len(self.output.sent) - 1
            done, block = run.done, run.block.id if run.block else None
            self._send(
                Delivery(done.tables, done.inline, block, done.size, allowance, self._take_progress_events())
            )
            self.delivered += done.produced

    def _take_progress_events(self) -> ProgressEvents:
        progress_events, self.scope.progress_events = self.scope.progress_events, []
        return progress_events

    def _send(self, message: Message) -> None:
        if self._held_back is None:
            self.services.emit(Send(self.token, message))
        else:
            self._held_back.append(message)


def _batch_to_spread(plan: Node, workers: int) -> Batch | None:
    bound, last = prefetch_bound(plan), plan
    while isinstance(last, PassThrough) and not last.ends_stage:
        last = last.input
    if bound is None or bound + 1 >= workers or not isinstance(last, Batch) or last.sequential:
        return None
    return last if any(node.calls_user for node in last.input.fused()) else None
