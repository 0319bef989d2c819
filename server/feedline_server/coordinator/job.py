"""A job: stages that want workers, for a trainer or for the readers of a shared computation."""

from collections.abc import Callable, Container, Reversible
from dataclasses import dataclass
from functools import partial
from typing import Any

from feedline_engine.operators.trainers import Share
from feedline_engine.operators.tuning import options_of
from feedline_engine.plan import Node
from feedline_engine.plan_codec import payload_ids
from feedline_engine.process.crashes import CrashLog
from feedline_engine.unordered import unordered_nodes
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Done, Evicted, Forget, Open, Printed, Refused, Warned
from feedline_server.autotune.tuner import Tuner, tuner_for
from feedline_server.commands import CallLimits, Command, Send, worker_routing_id
from feedline_server.coordinator.pools import Pool
from feedline_server.coordinator.split_progress import SplitProgress
from feedline_server.memory.blocks import Block
from feedline_server.planner.caches import Caches
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import PlannedTask, Stage
from feedline_server.planner.stream import Stream

NO_CLIENT = 0  # the client of a job that has no trainer
_MOST_STAGES_TO_SPARE = 16  # With more stages, every worker has cursors, so none can be spared.


@dataclass(frozen=True)
class Services:
    """What a job needs of the coordinator."""

    workers: int
    caches: Caches
    memory_share: Callable[[], int]
    clock: Callable[[], float]
    new_id: Callable[[], int]
    wake: Callable[[int], None]
    share: Callable[["Job", Share, Pass, Callable[[Scope], Stream]], Stream]
    nearly_done: Callable[[Any], None]
    emit: Callable[[Command], None]


class Job:
    """The part that TrainerJob and SharedJob have in common, and all that the scheduler knows of them."""

    def __init__(
        self,
        client: int,
        request: Open,
        plan: Node,
        pool: Pool,
        services: Services,
        tuner: Tuner | None = None,
    ) -> None:
        self.id, self.client = services.new_id(), client
        self.request, self.plan, self.pool, self.services = request, plan, pool, services
        self.payloads = payload_ids(request.plan, request.context, request.module_texts)
        options = options_of(plan)
        self.most_running = min(services.workers, options.get("autotune.cpu_budget", services.workers))
        self._ram_budget: int = options.get("autotune.ram_budget", 0)
        self.scope: Scope = Scope(
            workers=self.most_running,
            tuner=tuner or tuner_for(options, self.most_running),
            clock=services.clock,
            read_ahead_bytes=self._bytes_for_a_stage if self._ram_budget else services.memory_share,
            caches=services.caches,
            new_cursor=services.new_id,
            wake=partial(services.wake, self.id),
            share=partial(services.share, self),
            unordered_nodes={node.id for node in unordered_nodes(plan)},
            store=pool.store,
            has_caches=any(node.by_position for node in plan.walk()),
        )
        self._nodes = list(plan.walk())
        self.running = 0
        self.over = False  # Whether it will start no more tasks.
        self.starved = False  # Whether its next delivery waits for memory.
        self.used_seconds = 0.0  # The job that has had the least of workers' time goes next.
        self.crashes, self.call_limits = CrashLog(), CallLimits.of(options)
        self.split_progress: SplitProgress | None = None
        self.leak_replays = 0  # how often its cursors were replayed because their worker leaked

    def _bytes_for_a_stage(self) -> int:
        """Divide `ram_budget` among the stages that store rows and the one that delivers."""
        return min(self._ram_budget // (len(self.scope.stages) + 1), self.services.memory_share())

    def next_task(self, idle: Container[int], room: int) -> PlannedTask | None:
        """Return the most urgent task that can start on an `idle` worker. A delivery may take `room` bytes."""
        scope, agenda = self.scope, self.scope.agenda
        scope.needs_another_pull = scope.awaits_a_worker = self.starved = False
        if self.running >= self.most_running:
            return None
        urgent, again = self.urgent_stages(), []
        found, unfinished = None, False
        while not found and (stage := urgent.pop() if urgent else agenda.pop()):
            agenda.asking, agenda.ask_again, scope.needs_another_pull = stage, False, False
            planned = None if stage.closed else stage.next_task(idle)
            if planned and stage.may_take_memory(planned, room):
                found = planned
            # The other stages go on without memory, as one may be filling a cache for another job.
            self.starved |= planned is not found
            unfinished |= scope.needs_another_pull
            if planned or agenda.ask_again or scope.needs_another_pull:
                again.append(stage)
        agenda.asking, scope.needs_another_pull = None, unfinished
        for stage in again:
            if stage in scope.stages:
                agenda.add(stage)
        return found

    @property
    def is_awaited(self) -> bool:
        """Whether a trainer has asked for its results."""
        return True

    def has_more_for_trainer(self) -> bool:
        """Whether deliveries are under way, or sent and not yet taken."""
        return False

    def urgent_stages(self) -> list[Stage]:
        """Return the stages to ask before those on the agenda, the most urgent last."""
        return []

    def needs(self, worker: int) -> bool:
        """Whether a cursor, or a function's state, is in that worker."""
        has_state = worker in self.scope.assigned_workers.values()
        return has_state or any(stage.needs(worker) for stage in self.scope.stages)

    def choose_worker(self, idle: Reversible[int]) -> int:
        """Return the worker that became idle last, but spare those with a cursor, whose tasks no other can run."""
        if not 0 < len(self.scope.stages) <= _MOST_STAGES_TO_SPARE and not self.scope.assigned_workers:
            return next(reversed(idle))
        assigned_workers = {planned.worker for stage in self.scope.stages for planned in stage.waiting}
        assigned_workers.update(self.scope.assigned_workers.values())
        for worker in reversed(idle):
            if worker not in assigned_workers:
                return worker
        return next(reversed(idle))

    def finish(self, planned: PlannedTask, done: Done, allowance: int) -> None:
        self.used_seconds += done.seconds
        for scope in self.beneficiaries():
            scope.meter.add(done.readings)
            scope.load.record(scope.clock(), done.seconds)
        for node, threads in done.threads.items():
            self.scope.tuner.record_threads(node, self._nodes[node].short_label, threads)
        self.crashes.record_success()
        self.scope.skipped += done.skipped
        planned.stage.finish(planned, done)

    def beneficiaries(self) -> list[Scope]:
        """Return the scopes in whose statistics this job's work counts."""
        return [self.scope]

    def worker_lost(self, worker: int) -> None:
        # A cursor that restarts closes the stages before it, so the last goes first.
        for stage in reversed(self.scope.stages.copy()):
            if not stage.closed:
                stage.worker_lost(worker)
                self.scope.agenda.add(stage)
        self.scope.assigned_workers = {
            node: home for node, home in self.scope.assigned_workers.items() if home != worker
        }

    def flush(self) -> None:
        """Send the messages that the job's streams have left in its scope."""
        while self.scope.abandoned_cursors:
            cursor, worker = self.scope.abandoned_cursors.pop()
            self.services.emit(Send(worker_routing_id(worker), Forget(cursors=(cursor,))))
        while self.scope.printed:
            self.show(self.scope.printed.pop(0))

    def show(self, printed: Printed | Warned) -> None:
        raise NotImplementedError

    def report_fault(self, fault: Refused | Evicted) -> None:
        raise NotImplementedError

    def stop(self) -> list[Block]:
        """Stop all stages. Return the finished blocks that will now never be sent."""
        raise NotImplementedError
