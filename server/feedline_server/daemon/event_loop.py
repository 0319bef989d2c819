"""Turning what happens into the coordinator's events, and carrying out its commands."""

import asyncio
import logging
import os
import socket
from collections import deque
from dataclasses import replace
from functools import partial
from time import monotonic

import zmq

from feedline_protocol import codec
from feedline_protocol import messages as m
from feedline_protocol.control import peer_uid
from feedline_server import commands as c
from feedline_server.coordinator.coordinator import Coordinator
from feedline_server.daemon.files import Files
from feedline_server.daemon.sockets import Link, Readers, Router, Tokens
from feedline_server.daemon.workers import Actors, WorkerProcess, has_dead_child

log = logging.getLogger("feedline")

_TICK_SECONDS = 0.5
_TIMER_SLACK = 0.002  # uvloop rounds its timers to milliseconds


class EventLoop:
    def __init__(
        self, coordinator: Coordinator, listener: socket.socket, router: "zmq.Socket[bytes]"
    ) -> None:
        self._coordinator, self._listener = coordinator, listener
        self._loop = asyncio.get_running_loop()
        self._files, self._tokens, self._readers = Files(), Tokens(), Readers()
        self._router = Router(router, self._tokens)
        self._clients: dict[int, Link] = {}
        self._workers: dict[int, WorkerProcess] = {}
        self._actors = Actors(self.report)
        self._commands: deque[c.Command] = deque()
        self._carrying_out = self._will_turn = False
        #: Look-ups that wait while the daemon's own files are being published, or None.
        self.held_lookups: list[c.FromClient] | None = None
        self.finished: asyncio.Future[int] = self._loop.create_future()

    def start(self, launch: c.Launch) -> None:
        self._loop.add_reader(self._router.descriptor, self._turn)
        self._carry_out(self._coordinator.start(launch, monotonic()))
        self._tick()

    def finish(self, code: int) -> None:
        if not self.finished.done():
            self.finished.set_result(code)

    def stop(self) -> None:
        self._loop.remove_reader(self._router.descriptor)
        self._loop.remove_reader(self._listener.fileno())
        for worker in self._workers.values():
            worker.kill()
        for worker in self._workers.values():
            worker.reap()

    def child_pids(self) -> set[int]:
        return {worker.pid for worker in self._workers.values()}

    def hang_up(self) -> None:
        for link in self._clients.values():
            link.close()

    def report(self, event: c.Event) -> None:
        if isinstance(event, c.WorkerLost):
            self._workers.pop(event.worker, None)
        if not self.finished.done():
            self._carry_out(self._coordinator.handle_events([event], monotonic()))
            self._turn_soon()

    def _carry_out(self, commands: list[c.Command]) -> None:
        # A command can cause an event, whose commands must wait their turn.
        self._commands += commands
        if not self._carrying_out:
            self._carrying_out = True
            while self._commands:
                self._execute(self._commands.popleft())
            self._carrying_out = False

    def _execute(self, command: c.Command) -> None:
        if self._actors.drivers:
            command = self._actors.redirect(command)
        match command:
            case c.Send():
                self._router.send(command.routing_id, command.message)
            case c.Reply():
                self._reply(command)
            case c.ResizeFile(file, size):
                self._files.resize(file, size)
            case c.DiscardPages(file, offset, size):
                self._files.discard_pages(file, offset, size)
            case c.CloseFile(file):
                self._files.close(file)
            case c.Spawn(worker, launch):
                self._spawn(worker, launch)
            case c.Kill(worker) if worker in self._workers:
                self._workers[worker].kill()
            case c.DumpStack(worker) if worker in self._workers:
                self._workers[worker].dump_stack()
            case c.Disconnect(client) if client in self._clients:
                self._clients.pop(client).close()
            case c.Wake(after, job) if after:
                self._loop.call_later(after + _TIMER_SLACK, self.report, c.Woken(job))
            case c.Wake():
                self._turn_soon()
            case c.Exit():
                self.finish(0)

    def _reply(self, reply: c.Reply) -> None:
        worker = self._workers.get(reply.peer)
        link = worker.link if worker else self._clients.get(reply.peer)
        message, descriptor = reply.message, None
        if isinstance(message, m.Opened):
            message = replace(message, token=self._tokens.seal(message.token))
        elif isinstance(message, m.File):
            if fault := self._files.fault(message.file, message.offset + message.size):
                message = m.Refused("DaemonError", fault)
            else:
                descriptor = self._files.descriptors.get(message.file)
        if link:
            link.send(message, reply.request, descriptor)

    def _spawn(self, number: int, launch: c.Launch) -> None:
        endpoint = codec.data_endpoint(self._listener.getsockname())
        alias = int(self._tokens.seal(c.worker_routing_id(number))[1:])
        report = self._actors.open_driver(number) if launch.cluster else self.report
        try:
            self._workers[number] = WorkerProcess(number, alias, launch, endpoint, self._readers, report)
        except (OSError, ValueError) as error:
            self.report(c.WorkerWrote(number, 2, str(error)))
            report(c.WorkerLost(number, 1))
        else:
            self.report(c.WorkerStarted(number, self._workers[number].pid))

    def _turn_soon(self) -> None:
        if not self._will_turn:
            self._will_turn = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        """Take in what is on the data socket, and then schedule once for that and for all earlier events."""
        if self.finished.done():
            return
        self._will_turn = True
        from_iterators, from_workers = self._router.receive()
        # A trainer's last credit comes before its end, and what a worker printed comes before its task's end.
        self._carry_out(self._coordinator.handle_events(from_iterators, monotonic()))
        self._readers.catch_up()
        self._carry_out(self._coordinator.handle_events(from_workers, monotonic()))
        self._will_turn = False
        self._carry_out(self._coordinator.schedule(monotonic()))
        if self._router.flush():
            self._turn_soon()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            log.warning("Cannot accept a client: %s", error)
            self._loop.remove_reader(self._listener.fileno())  # The next tick adds it again.
            return
        number = self._coordinator.new_id()
        link = Link(
            connection, self._readers, partial(self._from_client, number), partial(self._client_lost, number)
        )
        if peer_uid(connection) == os.getuid():
            self._clients[number] = link
        else:
            text = "this daemon is another user's. Start your own: `feedline serve`."
            link.send(m.Refused("DaemonError", text), 0)
            link.close()

    def _from_client(self, number: int, message: m.Message, request: int) -> None:
        event, descriptors = c.FromClient(number, message, request), self._clients[number].descriptors
        if isinstance(message, m.Upload) and descriptors:
            event.file = self._coordinator.new_id()
            self._files.descriptors[event.file] = descriptors.popleft()
        if isinstance(message, m.Lookup) and self.held_lookups is not None:
            self.held_lookups.append(event)
        else:
            self.report(event)

    def _client_lost(self, number: int) -> None:
        del self._clients[number]
        self.report(c.ClientLost(number))

    def _tick(self) -> None:
        if not self.finished.done():
            self._loop.add_reader(self._listener.fileno(), self._accept)
            if has_dead_child():
                for worker in list(self._workers.values()):
                    worker.check()
            self.report(c.Tick())
            self._loop.call_later(_TICK_SECONDS, self._tick)
