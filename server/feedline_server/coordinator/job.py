"""A job: one epoch of one pipeline, and what has been sent to its trainer."""

from collections import defaultdict
from collections.abc import Callable, Container, Reversible
from dataclasses import dataclass
from functools import partial
from typing import Any

from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Delivery, Done, End, Forget, Message, Open, Warned
from feedline_protocol.operators.tuning import options_of
from feedline_protocol.overtaking import overtaking
from feedline_protocol.plan_codec import decode_plan, parcels_of
from feedline_server.autotune.depth import PrefetchDepth
from feedline_server.commands import Command, Send, worker_routing_id
from feedline_server.coordinator.crashes import CrashLog
from feedline_server.coordinator.pools import Pool
from feedline_server.memory.blocks import Block, State
from feedline_server.planner.caches import Caches
from feedline_server.planner.lowering import lower
from feedline_server.planner.output import OutputStage
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import Run, Stage

_MOST_LISTED_SKIPS = 10_000
_MOST_UNREAD_TEXT = 1 << 24  # characters that workers may print while the trainer is not reading


@dataclass(frozen=True)
class Services:
    """What a job needs of the coordinator."""

    workers: int
    caches: Caches
    memory_share: Callable[[], int]
    new_id: Callable[[], int]
    wake: Callable[[int], None]
    emit: Callable[[Command], None]


class Job:
    pool: Pool

    def __init__(self, number: int, client: int, request: Open, services: Services) -> None:
        self.id, self.client, self.skeleton, self.epoch = number, client, request.plan, request.epoch
        self._emit = services.emit
        self.token = b"j%d" % number
        self.parcels = parcels_of(self.skeleton)
        self.plan = decode_plan(self.skeleton)
        options = options_of(self.plan)
        self.most_running = min(services.workers, options.get("autotune.cpu_budget", services.workers))
        ram, share = options.get("autotune.ram_budget"), services.memory_share
        self.scope = Scope(
            self.most_running,
            PrefetchDepth(self.most_running, options.get("autotune.enabled", True)),
            (lambda: min(ram, share())) if ram else share,
            services.caches,
            services.new_id,
            partial(services.wake, number),
            {node.id for node in overtaking(self.plan)},
        )
        self.output = OutputStage(
            self.scope, self.plan, lower(self.plan, Pass.of_epoch(self.epoch), self.scope)
        )
        self.skipped: list[str] = []
        self.running = 0
        self.over = False  # it will start no more tasks
        self.starved = False  # its next delivery waits for memory
        self.used_seconds = 0.0  # of workers, for fair turns
        self.operator_seconds: defaultdict[int, float] = defaultdict(float)
        self.delivered = self.taken = self.unread_text = 0
        self.crashes = CrashLog()
        self._held_back: list[Message] | None = []  # until the trainer's socket has connected

    def next_run(self, idle: Container[int], room: int) -> Run | None:
        """`room` is the memory that a delivery may take."""
        self.scope.unfinished = self.starved = False
        if self.running >= self.most_running:
            return None
        for stage in self._stages_by_urgency():
            if not stage.closed and (run := stage.next_run(idle)):
                if stage is not self.output or run.nbytes <= room or self.output.is_awaited(run):
                    return run
                self.starved = True  # its other stages go on, as one may be filling a cache for another job
        return None

    def send(self, message: Message) -> None:
        if self._held_back is None:
            self._emit(Send(self.token, message))
        else:
            self._held_back.append(message)

    def may_print(self, text: str) -> bool:
        self.unread_text += len(text)
        return self.unread_text < _MOST_UNREAD_TEXT

    @property
    def awaits_a_worker(self) -> bool:
        """Whether it has a task that only one worker, now busy, may run."""
        return any(run.worker is not None for stage in self.scope.stages for run in stage.waiting)

    def _stages_by_urgency(self) -> list[Stage]:
        """Nearest to the trainer first. A cursor has only one worker, so it leads while another is delivering."""
        stages = [self.output, *reversed(self.scope.stages)]
        if len(stages) > 1 and self.output.running:
            stages.sort(key=lambda stage: not stage.pinned)
        return stages

    def choose_worker(self, idle: Reversible[int]) -> int:
        """The worker that rested last, unless a cursor needs it: that would hold up the work for all others."""
        homes = {run.worker for stage in self.scope.stages for run in stage.waiting}
        homes.update(self.scope.homes.values())
        return min(reversed(idle), key=homes.__contains__) if homes else next(reversed(idle))

    def finish(self, run: Run, done: Done, allowance: int) -> None:
        self.used_seconds += done.seconds
        for node, seconds in done.operator_seconds.items():
            self.operator_seconds[node] += seconds
        self.crashes.record_success()
        self.scope.skipped += done.skipped
        run.stage.finish(run, done)
        if run.stage is self.output:
            self._deliver(run, allowance)

    def worker_lost(self, worker: int) -> None:
        # A cursor that restarts closes the stages before it, so the last goes first.
        for stage in reversed(self.scope.stages.copy()):
            if not stage.closed:
                stage.worker_lost(worker)
        self.scope.homes = {node: home for node, home in self.scope.homes.items() if home != worker}

    def note_released(self, block: Block) -> None:
        """A release may overtake the credit for its delivery, as it comes on the other socket."""
        for run in self.output.sent:
            if run.block is block:
                run.block = None

    def _deliver(self, latest: Run, allowance: int) -> None:
        for run in self.output.send_finished(latest):
            assert run.done
            if run.block:
                run.block.move(State.LENT)
            block = run.block.id if run.block else None
            self.send(Delivery(run.done.tables, run.done.inline, block, run.done.size, allowance))
            self.delivered += run.done.produced

    def settle(self) -> None:
        """Pass on what the streams have noted, and end the job if they have no more."""
        if ends := not self.over and self.output.exhausted:
            self.output.close()  # the trainer may be long in taking the last deliveries
        for summary, warn in self.scope.skipped:
            if len(self.skipped) < _MOST_LISTED_SKIPS:
                self.skipped.append(summary)
            if warn and self.may_print(summary):
                self.send(Warned(f"Skipped an element: {summary}"))
        self.scope.skipped.clear()
        while self.scope.abandoned_cursors:
            cursor, worker = self.scope.abandoned_cursors.pop()
            self._emit(Send(worker_routing_id(worker), Forget(cursors=(cursor,))))
        if ends:
            self.over = True
            self.send(End(self.facts()))

    def credit(self, taken: int) -> None:
        held_back, self._held_back, self.unread_text = self._held_back or [], None, 0
        for message in held_back:
            self.send(message)
        while self.taken < taken and self.output.sent:
            self.output.take()
            self.taken += 1

    def stop(self) -> list[Block]:
        """Stop all stages. Return the finished blocks that will now never be sent."""
        self.over = True
        blocks = [run.block for run in self.output.runs if run.block and run.done]
        self.output.close()
        self.settle()
        return blocks

    def facts(self) -> dict[str, Any]:
        nodes = list(self.plan.walk())
        timed = sorted(self.operator_seconds.items())
        return {
            "id": self.id,
            "pipeline": self.plan.chain(),
            "epoch": self.epoch,
            "delivered": self.delivered,
            "prefetch": self.output.prefetch_elements(),
            "skipped": self.skipped,
            "operators": [{"name": nodes[node].short_label, "seconds": seconds} for node, seconds in timed],
        }
