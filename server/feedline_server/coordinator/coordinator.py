"""The coordinator's way in: `hear` takes events, and `decide` starts tasks. Both return commands."""

import logging
from itertools import count
from math import inf
from typing import Any

from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_protocol.errors import FeedlineError, PipelineError, ProtocolError
from feedline_protocol.shm.segments import SPILL_HEAP
from feedline_server import commands as c
from feedline_server.coordinator.clients import Clients
from feedline_server.coordinator.health import Health
from feedline_server.coordinator.next_epoch import NextEpochPrefetch
from feedline_server.coordinator.payloads import PayloadStore
from feedline_server.coordinator.pools import Pools, Worker
from feedline_server.coordinator.ray_pools import NotSized, RayDrivers
from feedline_server.coordinator.reserving import reserve
from feedline_server.coordinator.scheduler import Scheduler
from feedline_server.coordinator.shared_job import NO_CLIENT
from feedline_server.coordinator.sharing import Sharing
from feedline_server.coordinator.trainer_job import TrainerJob
from feedline_server.memory.budget import Memory

log = logging.getLogger("feedline")

_LAST_WORDS = 1 << 14  # characters of a worker's stderr that explain its death
_FIRST_CLIENT_SECONDS = 4.0
_SPARE_DESCRIPTORS = 64  # the daemon's own, and for clients and workers that are yet to come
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
        self.memory = Memory(budget, self.new_id, emit, self._most_blocks)
        self.pools = Pools(workers, self.new_id, emit)
        self.payloads = PayloadStore(self.pools, emit)
        self.scheduler = Scheduler(self.pools, self.memory, self.payloads, emit)
        self.health = Health(self.pools, self.scheduler, budget, emit)
        self.sharing = Sharing(self.pools, self.memory, self.scheduler)
        self.next_epoch = NextEpochPrefetch(self.scheduler, emit)
        self.clients = Clients(
            self.pools,
            self.memory,
            self.payloads,
            self.scheduler,
            self.sharing,
            self.next_epoch,
            self.new_id,
            emit,
            about,
        )
        self.drivers = RayDrivers(self.pools, self.scheduler, emit, self._from_held_client, self._worker_lost)
        self._linger = linger
        self._exit_at: float | None = None

    def start(self, launch: c.Launch, now: float) -> list[c.Command]:
        self._exit_at = now + _FIRST_CLIENT_SECONDS
        self.pools.warm_up(launch)
        return self.handle(c.Tick(), now)

    def handle(self, event: c.Event, now: float) -> list[c.Command]:
        return self.handle_event(event, now) + self.schedule(now)

    def handle_event(self, event: c.Event, now: float) -> list[c.Command]:
        """Take in an event, but start no task. One `decide` may serve for many of these."""
        self.scheduler.now = now
        match event:
            case c.FromIterator():
                self._from_iterator(event)
            case c.FromWorker() | c.WorkerWrote() | c.WorkerLost() | c.WorkerStarted():
                if worker := self.pools.workers.get(event.worker):
                    self._from_worker(worker, event)
                elif driver := self.pools.drivers.get(event.worker):
                    self.drivers.handle_event(driver, event)
            case c.FromClient():
                self._from_client(event)
            case c.ClientLost():
                self._remove_client(event.client)
            case c.Woken(int(job)):
                self.scheduler.nudge(job)
            case c.Tick():
                self._tick(now)
        return self._take_commands()

    def schedule(self, now: float) -> list[c.Command]:
        """Start the jobs and tasks that the events so far allow."""
        self.scheduler.now = now
        self.next_epoch.start_due()
        self.sharing.tidy()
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
        """Each block is an open file. They may have the descriptors that nothing else needs."""
        peers = len(self.clients.by_id) + len(self.scheduler.jobs)
        peers += _DESCRIPTORS_OF_A_WORKER * len(self.pools.workers)
        return self._descriptors - _SPARE_DESCRIPTORS - peers - self.payloads.file_count

    def _from_worker(self, worker: Worker, event: c.Event) -> None:
        match event:
            case c.FromWorker():
                self._worker_said(worker, event.message, event.request)
            case c.WorkerStarted():
                worker.pid = event.pid
            case c.WorkerWrote(_, stream, text):
                self._pass_on(worker, stream, text)
            case c.WorkerLost():
                self._worker_lost(worker, event.status)

    def _worker_said(self, worker: Worker, message: m.Message, request: int) -> None:
        assignment = worker.assignment
        match message:
            case m.Done() | m.Abandoned() if assignment:
                self.scheduler.finish(worker, message)
                self._drop_if_gone(assignment.job.client)
                if isinstance(message, m.Done) and message.leaked:
                    self.health.after_task(worker, message.leaked)
            case m.Reserve(nbytes) if assignment:
                self._reply(worker.id, request, reserve(self.memory, worker, nbytes))
            case m.Alive() | m.Stuck() if assignment:
                self.health.handle_event(worker, assignment, message)
            case m.FetchFile(file):
                known = file <= SPILL_HEAP or file in self.payloads.by_id
                self._reply(worker.id, request, m.File(file, 0) if known else m.Refused("", ""))
            case m.Calling(node, key) if assignment:
                assignment.call, assignment.heard = (node, key), self.scheduler.now
            case m.Ready():
                self.pools.ready(worker)

    def _pass_on(self, worker: Worker, stream: int, text: str) -> None:
        if stream == 2:
            worker.last_words = (worker.last_words + text)[-_LAST_WORDS:]
        if worker.assignment is None:
            log.info("Worker %s: %r", worker.pid, text)
        elif not worker.assignment.job.over and not (stream == 2 and worker.assignment.stack_asked):
            worker.assignment.job.show(m.Printed(stream, text))

    def _worker_lost(self, worker: Worker, status: int) -> None:
        assignment = worker.assignment
        self.health.bury(worker, status)
        if assignment:
            self._drop_if_gone(assignment.job.client)

    def _drop_if_gone(self, client: int) -> None:
        if client not in self.clients.by_id and client != NO_CLIENT:
            self.memory.blocks.drop_owner(client)

    def job_of(self, token: bytes) -> TrainerJob | None:
        job = self.scheduler.jobs.get(int(token[1:])) if token[1:].isdigit() else None
        return job if isinstance(job, TrainerJob) else None

    def _from_iterator(self, event: c.FromIterator) -> None:
        job = self.job_of(event.token)
        credit = event.message
        if job and isinstance(credit, m.Credit) and _is_sound(credit):
            self.scheduler.totals.trainer_wait_seconds += credit.waited
            job.record_pace(credit)
            self.scheduler.wake_soon(job)

    def _from_client(self, event: c.FromClient) -> None:
        try:
            reply = self.clients.handle(event.client, event.message, event.file)
        except NotSized as early:
            self.drivers.hold(early.pool, event)
            return
        except PipelineError as error:
            reply = codec.refusal(error)
        except Exception as error:  # whatever a client sends, the daemon lives
            fault = (
                error if isinstance(error, FeedlineError) else ProtocolError(f"bad message: {error!r:.200}")
            )
            log.warning("Refused a client: %r", str(fault))
            self._reply(event.client, 0, codec.refusal(fault))
            self._emit(c.Disconnect(event.client))
            self._remove_client(event.client)
            reply = None
        if event.file is not None and event.file not in self.payloads.by_id:
            self._emit(c.CloseFile(event.file))
        if reply:
            self._reply(event.client, event.request, reply)

    def _from_held_client(self, event: c.FromClient) -> None:
        if event.client in self.clients.by_id:
            self._from_client(event)

    def _remove_client(self, client: int) -> None:
        self.clients.remove(client)
        self._exit_at = self.scheduler.now + (self._linger or 0)

    def _reply(self, peer: int, request: int, message: m.Message) -> None:
        self._emit(c.Reply(peer, request, message, message.file if isinstance(message, m.File) else None))

    def _tick(self, now: float) -> None:
        self.health.tick()
        self.drivers.tick()
        self.next_epoch.expire()
        self.memory.trim(now, idle=not self.scheduler.jobs)
        if self._linger is not None and not self.clients.by_id and self._exit_at and now >= self._exit_at:
            self._emit(c.Exit())


def _is_sound(credit: m.Credit) -> bool:
    return (
        type(credit.waited) is type(credit.worked) is float
        and 0 <= credit.waited < inf
        and 0 <= credit.worked < inf
        and type(credit.taken) is int
        and type(credit.waiting) is bool
    )
