"""Workers that are Ray actors. What passes between one and the coordinator goes through its pool's bridge."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from feedline_protocol import messages as m
from feedline_server import commands as c


class Actors:
    def __init__(self, report: Callable[[c.Event], None]) -> None:
        self._report = report
        self.drivers: set[int] = set()
        self._driver_of: dict[int, int] = {}

    def open_driver(self, driver: int) -> Callable[[c.Event], None]:
        """Return what takes the events of a bridge's process."""
        self.drivers.add(driver)
        return partial(self._handle, driver)

    def redirect(self, command: c.Command) -> c.Command:
        """Turn a command for an actor into one for its bridge."""
        match command:
            case c.Send(to, message) if to.startswith(b"w") and int(to[1:]) in self._driver_of:
                return self._relayed(int(to[1:]), message)
            case c.Reply(peer) if peer in self._driver_of:
                return replace(command, peer=self._driver_of[peer])
            case c.SpawnActor(worker, driver):
                self._driver_of[worker] = driver
                return self._relayed(worker, m.StartActor())
            case c.Kill(worker) if worker in self._driver_of:
                return self._relayed(worker, m.StopActor())
            case c.DumpStack(worker) if worker in self._driver_of:
                return self._relayed(worker, m.ShowStack())
        return command

    def _relayed(self, worker: int, message: m.Message) -> c.Send:
        return c.Send(c.worker_routing_id(self._driver_of[worker]), m.Relayed(worker, message))

    def _handle(self, driver: int, event: c.Event) -> None:
        match event:
            case c.FromWorker(_, m.Relayed(worker, m.Hello(pid))):
                self._report(c.WorkerStarted(worker, pid))
            case c.FromWorker(_, m.Relayed(worker, m.Printed(stream, text))):
                self._report(c.WorkerWrote(worker, stream, text))
            case c.FromWorker(_, m.Relayed(worker, m.Exited(status))):
                del self._driver_of[worker]
                self._report(c.WorkerLost(worker, status))
            case c.FromWorker(_, m.Relayed(worker, message), request):
                self._report(c.FromWorker(worker, message, request))
            case c.WorkerLost():
                self.drivers.remove(driver)
                self._driver_of = {actor: own for actor, own in self._driver_of.items() if own != driver}
                self._report(event)
            case _:
                self._report(event)
