"""One epoch of one pipeline, and what has been sent to its trainer."""

from collections import deque
from typing import Any

from feedline_protocol.courses import News
from feedline_protocol.hashing import Pass
from feedline_protocol.operators.batching import Batch
from feedline_protocol.operators.tuning import PassThrough, prefetch_bound
from feedline_protocol.plan import Node
from feedline_protocol.resuming import Journal
from feedline_protocol.transport.messages import (
    Credit,
    Delivery,
    Done,
    End,
    Lapsed,
    Message,
    Open,
    Printed,
    Refused,
    Warned,
)
from feedline_protocol.transport.plan_codec import decode_plan
from feedline_server.autotune.tuner import Tuner
from feedline_server.commands import Send, Wake
from feedline_server.coordinator.job import Job, Services
from feedline_server.coordinator.job_facts import job_facts
from feedline_server.coordinator.pacing import Pacing
from feedline_server.coordinator.pools import Pool
from feedline_server.memory.blocks import Block, State
from feedline_server.planner.lowering import lower
from feedline_server.planner.output import OutputStage
from feedline_server.planner.stage import Run, Stage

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
        if not self.scope.overtaking:
            rest = Journal(self.plan, request.epoch, request.position, request.marks).rest
        self.output: OutputStage = OutputStage(
            self.scope, self.plan, lower(rest, Pass.of_epoch(request.epoch), self.scope)
        )
        self.pacing = Pacing(self.output)
        self.skipped: list[str] = []
        self.delivered = self.taken = self._unread_text = 0
        self.failed = self._ran_on = self._completed = False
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

    def report_fault(self, fault: Refused | Lapsed) -> None:
        self.failed = True
        if isinstance(fault, Lapsed) and fault.lost and (self.scope.overtaking or self.output.splits):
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
        if self.request.run_on is not None and not self._ran_on and self._is_nearly_done():
            self._ran_on = True
            self.services.nearly_done(self)
        for summary, warn in self.scope.skipped:
            if len(self.skipped) < _MOST_LISTED_SKIPS:
                self.skipped.append(summary)
            if warn:
                self.show(Warned(f"Skipped an element: {summary}"))
        self.scope.skipped.clear()
        if ends:
            self.over = True
            self._send(End(self.facts(), self._take_news()))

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

    def hear_pace(self, credit: Credit) -> None:
        """Take in a credit from the trainer's socket."""
        used, before = self.output.in_hand, self.taken
        self.credit(credit.taken)
        if pause := self.pacing.hear(credit, used, before, self.taken):
            self.services.emit(Wake(pause, self.id))

    def facts(self) -> dict[str, Any]:
        own = {"epoch": self.request.epoch, "delivered": self.delivered, "skipped": self.skipped}
        return own | job_facts(self, self.output, self.pacing.wait_share(self.over))

    def _is_nearly_done(self) -> bool:
        return self._completed or (not self.request.run_on and not self.over and self.output.source.ended)

    def _deliver(self, latest: Run, allowance: int) -> None:
        for run in self.output.send_finished(latest):
            assert run.done
            if run.block:
                run.block.move(State.LENT)
                run.block.delivery = self.id, self.taken + len(self.output.sent) - 1
            done, block = run.done, run.block.id if run.block else None
            self._send(Delivery(done.tables, done.inline, block, done.size, allowance, self._take_news()))
            self.delivered += done.produced

    def _take_news(self) -> News:
        news, self.scope.news = self.scope.news, []
        return news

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
