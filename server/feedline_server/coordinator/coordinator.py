"""The coordinator's entry points: `handle_events` takes events, and `schedule` starts tasks. Both return commands."""

import logging
from collections.abc import Iterable
from itertools import count
from math import inf
from typing import Any

from feedline_engine.process.crashes import LOST_WITH_NODE
from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_protocol.errors import FeedlineError, PipelineError, ProtocolError
from feedline_protocol.shm.segments import SPILL_HEAP
from feedline_server import commands as c
from feedline_server.coordinator.clients import Clients
from feedline_server.coordinator.health import Health
from feedline_server.coordinator.job import NO_CLIENT
from feedline_server.coordinator.pools import Pools, Worker
from feedline_server.coordinator.scheduler import Scheduler
from feedline_server.coordinator.trainer_job import TrainerJob
from feedline_server.memory.budget import Memory

log = logging.getLogger("feedline")

# So many characters of a process's output are kept to explain its death.
_WORKER_TAIL, _DRIVER_TAIL = 1 << 14, 1 << 12
_FIRST_CLIENT_SECONDS = 4.0  # A daemon that ends by itself waits so long for its first client.
_SPARE_DESCRIPTORS = 64  # These are for the daemon itself, and for clients and workers that are yet to come.
_DESCRIPTORS_OF_A_WORKER = 4


class Coordinator:
    def __init__(
        self,
        workers: int,
        budget: int,
        about: dict[str, Any],
        linger: float | None = None,
        descriptors: int = 1 << 20,
    ) -> None:
        self._descriptors = descriptors
        self._commands: list[c.Command] = []
        emit = self._emit = self._commands.append
        #: Clients, workers, jobs and files are numbered from one series.
        self.new_id = count(SPILL_HEAP + 1).__next__
        self.memory = Memory(budget, self.new_id, emit)
        self.pools = Pools(workers, self.new_id, emit)
        self.scheduler = Scheduler(self.pools, self.memory, emit)
        self.payloads = self.scheduler.payloads
        self.health = Health(self.scheduler)
        self.clients = Clients(self.scheduler, self.new_id, about)
        self._linger = linger
        self._exit_at: float | None = None

    def start(self, launch: c.Launch, now: float) -> list[c.Command]:
        self._exit_at = now + _FIRST_CLIENT_SECONDS
        self.pools.warm_up(launch)
        return self.handle(c.Tick(), now)

    def handle(self, event: c.Event, now: float) -> list[c.Command]:
        return self.handle_events([event], now) + self.schedule(now)

    def handle_events(self, events: Iterable[c.Event], now: float) -> list[c.Command]:
        """Take in events, but start no task. One `schedule` may serve for many calls of this."""
        self.scheduler.now, self.memory.most_blocks = now, self._most_blocks()
        for event in events:
            match event:
                case c.FromWorker() | c.WorkerWrote() | c.WorkerLost() | c.WorkerStarted():
                    if worker := self.pools.workers.get(event.worker):
                        self._from_worker(worker, event)
                    elif driver := self.pools.drivers.get(event.worker):
                        self._from_driver(driver, event)
                case c.FromIterator():
                    self._from_iterator(event)
                case c.FromClient():
                    self._from_client(event)
                case c.ClientLost():
                    self._remove_client(event.client)
                case c.Woken(int(job)):
                    self.scheduler.wake_by_id(job)
                case c.Tick():
                    self._tick(now)
        return self._take_commands()

    def schedule(self, now: float) -> list[c.Command]:
        """Start the jobs and tasks that the events so far allow."""
        self.scheduler.now, self.memory.most_blocks = now, self._most_blocks()
        self.clients.next_epoch.start_due()
        self.clients.sharing.tidy()
        if self.memory.collect():
            self.scheduler.memory_freed()
        self.scheduler.dispatch()
        if self.pools.drivers:
            self.pools.drop_segments()
        return self._take_commands()

    def _take_commands(self) -> list[c.Command]:
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    def _most_blocks(self) -> int:
        """Return the number of descriptors that nothing but blocks needs."""
        peers = len(self.clients.by_id) + len(self.scheduler.jobs)
        peers += _DESCRIPTORS_OF_A_WORKER * len(self.pools.workers)
        return self._descriptors - _SPARE_DESCRIPTORS - peers - self.payloads.file_count

    def _from_worker(self, worker: Worker, event: c.Event) -> None:
        match event:
            case c.FromWorker():
                self._worker_message(worker, event.message, event.request)
            case c.WorkerStarted():
                worker.pid = event.pid
            case c.WorkerWrote(_, stream, text):
                self._forward_output(worker, stream, text)
            case c.WorkerLost():
                self._worker_lost(worker, event.status)

    def _from_driver(self, driver: Worker, event: c.Event) -> None:
        pool = driver.pool
        match event:
            case c.FromWorker(message=m.Capacity(cpus)):
                driver.ready = True
                self.pools.resize(pool, cpus)
                held, pool.held_opens = pool.held_opens, []
                for request in held:
                    if request.client in self.clients.by_id:
                        self._from_client(request)
            case c.WorkerStarted():
                driver.pid = event.pid
            case c.WorkerWrote():
                driver.stderr_tail = (driver.stderr_tail + event.text)[-_DRIVER_TAIL:]
            case c.WorkerLost():
                self.pools.remove_driver(driver)
                for worker in list(pool.workers.values()):
                    worker.ready = True  # If the actor never started, that is no failed start.
                    self._worker_lost(worker, LOST_WITH_NODE)
                self.health.driver_lost(driver, event.status)

    def _worker_message(self, worker: Worker, message: m.Message, request: int) -> None:
        assignment = self.scheduler.assignments.get(worker)
        match message:
            case m.Done() | m.Abandoned() if assignment:
                self.scheduler.finish(worker, message)
                self._drop_blocks_if_gone(assignment.job.client)
                if isinstance(message, m.Done) and message.leaked:
                    self.health.check_leak(worker, message.leaked)
            case m.Reserve(nbytes) if assignment:
                self._emit(c.Reply(worker.id, request, assignment.reserve(self.memory, nbytes)))
            case m.Alive() | m.Stuck() if assignment:
                self.health.from_watchdog(assignment, message)
            case m.FetchFile(file):
                known = file <= SPILL_HEAP or file in self.payloads.by_id
                self._emit(c.Reply(worker.id, request, m.File(file, 0) if known else m.Refused("", "")))
            case m.Calling(node, key) if assignment:
                assignment.call, assignment.heard_at = (node, key), self.scheduler.now
            case m.Ready():
                self.pools.mark_ready(worker)

    def _forward_output(self, worker: Worker, stream: int, text: str) -> None:
        if stream == 2:
            worker.stderr_tail = (worker.stderr_tail + text)[-_WORKER_TAIL:]
        if not (assignment := self.scheduler.assignments.get(worker)):
            log.info("Worker %s: %r", worker.pid, text)
        elif not assignment.job.over and not (stream == 2 and assignment.awaits_stack):
            assignment.job.show(m.Printed(stream, text))

    def _worker_lost(self, worker: Worker, status: int) -> None:
        assignment = self.scheduler.assignments.get(worker)
        self.health.worker_lost(worker, status)
        if assignment:
            self._drop_blocks_if_gone(assignment.job.client)

    def _drop_blocks_if_gone(self, client: int) -> None:
        """A block that a task was writing when its client went can be destroyed only once that task has ended."""
        if client not in self.clients.by_id and client != NO_CLIENT:
            self.memory.blocks.drop_owner(client)

    def _from_iterator(self, event: c.FromIterator) -> None:
        job = self.scheduler.jobs.get(int(event.token[1:])) if event.token[1:].isdigit() else None
        credit = event.message
        if isinstance(job, TrainerJob) and isinstance(credit, m.Credit) and _is_valid(credit):
            self.scheduler.totals.trainer_wait_seconds += credit.waited
            job.record_pace(credit)
            self.scheduler.wake_soon(job)

    def _from_client(self, event: c.FromClient) -> None:
        reply = None
        try:
            reply = self.clients.handle(event)
        except PipelineError as error:
            reply = codec.refusal(error)
        except FeedlineError as error:
            self._disconnect(event.client, error)
        except Exception as error:  # Whatever a client sends, the daemon lives.
            self._disconnect(event.client, ProtocolError(f"bad message: {error!r:.200}"))
        if event.file is not None and event.file not in self.payloads.by_id:
            self._emit(c.CloseFile(event.file))
        if reply:
            self._emit(c.Reply(event.client, event.request, reply))

    def _disconnect(self, client: int, fault: FeedlineError) -> None:
        log.warning("Refused a client: %r", str(fault))
        self._emit(c.Reply(client, 0, codec.refusal(fault)))
        self._emit(c.Disconnect(client))
        self._remove_client(client)

    def _remove_client(self, client: int) -> None:
        self.clients.remove(client)
        self._exit_at = self.scheduler.now + (self._linger or 0)

    def _tick(self, now: float) -> None:
        self.health.tick()
        self.clients.next_epoch.expire()
        self.memory.trim(now, idle=not self.scheduler.jobs)
        if self._linger is not None and not self.clients.by_id and self._exit_at and now >= self._exit_at:
            self._emit(c.Exit())


def _is_valid(credit: m.Credit) -> bool:
    return (
        type(credit.waited) is type(credit.worked) is float
        and 0 <= credit.waited < inf
        and 0 <= credit.worked < inf
        and type(credit.taken) is int
        and type(credit.waiting) is bool
    )
