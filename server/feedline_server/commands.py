"""The events that the coordinator takes, the commands that it returns, and what it agrees on with workers."""

from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple, dataclass_transform

from feedline_protocol.messages import Cluster, Message

HEARTBEAT_SECONDS = 0.5  # between a busy worker's Alive messages


class CallLimits(NamedTuple):
    """How many seconds a call may run. A worker's watchdog applies these, and the coordinator does if it cannot."""

    warning: float
    timeout: float

    @classmethod
    def of(cls, options: dict[str, Any]) -> "CallLimits":
        return cls(float(options.get("hang_warning", 60)), float(options.get("element_timeout", inf)))


class Launch(NamedTuple):
    """What is fixed when a worker's process starts."""

    python: str
    variables: tuple[tuple[str, str], ...]
    cluster: Cluster | None = None  # with this, the process is a Ray driver for that cluster


@dataclass_transform()
class Event:
    """Something that the event loop reports to the coordinator."""

    def __init_subclass__(cls) -> None:
        dataclass(cls)


class FromClient(Event):
    client: int
    message: Message
    request: int = 0
    file: int | None = None  # the id that the event loop gave to a descriptor that came with it


class FromIterator(Event):
    token: bytes
    message: Message


class FromWorker(Event):
    worker: int
    message: Message
    request: int = 0


class ClientLost(Event):
    client: int


class WorkerStarted(Event):
    worker: int
    pid: int


class WorkerWrote(Event):
    worker: int
    stream: int
    text: str


class WorkerLost(Event):
    worker: int
    status: int  # as subprocess gives it: minus the signal, or the exit code


class Tick(Event):
    """Comes twice a second, for whatever depends on time alone."""


class Woken(Event):
    job: int | None = None


@dataclass_transform()
class Command:
    """Something that the coordinator asks the event loop to do."""

    def __init_subclass__(cls) -> None:
        dataclass(cls)


class Send(Command):
    """Send a message to a worker or an iterator, on the data socket."""

    routing_id: bytes
    message: Message


class Reply(Command):
    """Answer a request on a client's or a worker's control socket."""

    peer: int
    request: int
    message: Message


class Disconnect(Command):
    client: int


class Spawn(Command):
    worker: int
    launch: Launch


class SpawnActor(Command):
    worker: int
    driver: int


class Kill(Command):
    worker: int


class DumpStack(Command):
    """Make a worker write its Python stack to its stderr."""

    worker: int


class ResizeFile(Command):
    """Set a file's size, and create the file if it is new."""

    file: int
    size: int


class DiscardPages(Command):
    file: int
    offset: int
    size: int


class CloseFile(Command):
    file: int


class Wake(Command):
    """Ask for Woken after so many seconds, once other events have had their turn."""

    after: float = 0.0
    job: int | None = None  # a job to schedule again then


class Exit(Command):
    """Stop the daemon."""


def worker_routing_id(worker: int) -> bytes:
    return b"w%d" % worker
