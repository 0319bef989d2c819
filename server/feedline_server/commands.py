"""What passes between the coordinator and its shell: events in, commands out."""

from dataclasses import dataclass
from typing import TypeAlias

from feedline_protocol.messages import Cluster, Message


@dataclass(frozen=True, slots=True)
class Launch:
    """What is fixed when a worker's process starts."""

    python: str
    variables: tuple[tuple[str, str], ...]
    cluster: Cluster | None = None  # with this, the process is a bridge to that Ray


@dataclass(slots=True)
class FromClient:
    client: int
    message: Message
    request: int = 0
    file: int | None = None  # the number that the shell gave to a descriptor that came with it


@dataclass(slots=True)
class FromIterator:
    token: bytes
    message: Message


@dataclass(slots=True)
class FromWorker:
    worker: int
    message: Message
    request: int = 0


@dataclass(slots=True)
class ClientLost:
    client: int


@dataclass(slots=True)
class WorkerStarted:
    worker: int
    pid: int


@dataclass(slots=True)
class WorkerWrote:
    worker: int
    stream: int
    text: str


@dataclass(slots=True)
class WorkerLost:
    worker: int
    status: int  # as subprocess gives it: minus the signal, or the exit code


@dataclass(slots=True)
class Tick:
    pass


@dataclass(slots=True)
class Woken:
    job: int | None = None


Event: TypeAlias = (
    FromClient
    | FromIterator
    | FromWorker
    | ClientLost
    | WorkerStarted
    | WorkerWrote
    | WorkerLost
    | Tick
    | Woken
)


@dataclass(slots=True)
class Send:
    """On ZeroMQ."""

    routing_id: bytes
    message: Message


@dataclass(slots=True)
class Reply:
    """On a client's or worker's control socket."""

    peer: int
    request: int
    message: Message
    file: int | None = None


@dataclass(slots=True)
class Disconnect:
    client: int


@dataclass(slots=True)
class Spawn:
    worker: int
    launch: Launch


@dataclass(slots=True)
class SpawnActor:
    worker: int
    driver: int


@dataclass(slots=True)
class Kill:
    worker: int


@dataclass(slots=True)
class DumpStack:
    """Makes a worker write its Python stack to its stderr."""

    worker: int


@dataclass(slots=True)
class ResizeFile:
    """Creates the file if it is new."""

    file: int
    size: int


@dataclass(slots=True)
class DiscardPages:
    file: int
    offset: int
    size: int


@dataclass(slots=True)
class CloseFile:
    file: int


@dataclass(slots=True)
class Wake:
    """Asks for Woken after so many seconds, once other events have had their turn."""

    after: float = 0.0
    job: int | None = None  # to be looked at then


@dataclass(slots=True)
class Exit:
    pass


Command: TypeAlias = (
    Send
    | Reply
    | Disconnect
    | Spawn
    | SpawnActor
    | Kill
    | DumpStack
    | ResizeFile
    | DiscardPages
    | CloseFile
    | Wake
    | Exit
)


def worker_routing_id(worker: int) -> bytes:
    return b"w%d" % worker
