"""Every message between trainers, the coordinator and workers. docs/protocol.md says when each is sent."""

import sys
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias, dataclass_transform

from feedline_protocol.hashing import Indices
from feedline_protocol.refs import Refs
from feedline_protocol.shm.writing import Column

MESSAGES: dict[str, type["Message"]] = {}

#: A plan as plain values. Each node follows its inputs: (operator, number of inputs, payload id, other fields).
Skeleton: TypeAlias = tuple[tuple[str, int, int | None, dict[str, Any]], ...]
#: The way from a plan's root to one pass of one operator: at each step an input's number, or a repeat's pass.
Address: TypeAlias = tuple[int, ...]
#: What a checkpoint needs and only running the plan can tell, such as how many rows a filter has kept.
ProgressEvents: TypeAlias = list[tuple[Address, Any]]
#: What a worker's meter has measured since its last report.
Readings: TypeAlias = tuple[dict[int, tuple[float, float, int, int, int]], dict[tuple[int, int], int]]
Table: TypeAlias = tuple[int, Column]  # the number of elements, and their layout
Stamps: TypeAlias = dict[str, tuple[int, int]]  # for each source file, its modification time and size


@dataclass_transform(field_specifiers=(field,))
class Message:
    def __init_subclass__(cls) -> None:
        MESSAGES[cls.__name__] = dataclass(cls)


def python_version() -> str:
    """Such as cpython-312. Functions travel as bytecode, which only the same version can run."""
    return sys.implementation.cache_tag


# Parts of other messages.


class Cluster(Message):
    """A Ray that is running."""

    address: str
    runtime_env: str = "{}"  # the trainer's, as JSON


class Environment(Message):
    """Where a trainer's functions expect to run."""

    python: str
    path: tuple[str, ...]
    folder: str
    variables: dict[str, str]
    overrides: dict[str, str]
    sources: Stamps
    version: str = field(default_factory=python_version)
    executor: str | None = None  # "local" or "ray". None leaves it to the daemon
    cluster: Cluster | None = None  # the one that the trainer knows of
    rank: int = 0
    world_size: int = 1  # 0 if only the rank is known
    #: A checksum of each value in the job's context that ranks must agree on to share workers.
    values: dict[str, int] = field(default_factory=dict)


class PickledPayload(Message):
    """A pickled payload. With `spans`, the pickle and its buffers lie in a file instead of `data`."""

    data: bytes
    spans: tuple[tuple[int, int], ...] = ()


# A trainer's requests, on the control socket. Each gets the reply that follows it, or Refused.


class Hello(Message):
    pid: int


class Welcome(Message):
    pid: int
    workers: int


class Upload(Message):
    payload: PickledPayload
    #: Of a large parcel that never changes. If the daemon has one with the same, it offers that instead.
    digest: bytes = b""


class Uploaded(Message):
    payload: int
    earlier: bool = False  # it is another with the same digest, which the client must compare with its own


class Open(Message):
    plan: Skeleton
    epoch: int
    environment: Environment
    position: int = 0  # to resume at, with a checkpoint's marks
    operator_states: dict[str, Any] = field(default_factory=dict)
    #: If the next epoch is likely to be read too: how long after this one's last task to start on it.
    next_epoch_delay: float | None = None
    context: int | None = None  # the parcel of a Context, if the plan runs users' code


class Opened(Message):
    job: int
    token: bytes


class Join(Message):
    """Also its own reply, then with the first reader's seeds."""

    name: str
    signature: str
    seeds: tuple[Any, ...]
    payload: int  # the name is taken for as long as the client holds this


class Progress(Message):
    """How far a rank has read a distributed pipeline."""

    run: str  # the same for the ranks of one launch and pipeline
    rank: int
    parent: int  # the process that started it
    readings: str  # only other ranks look inside


class OtherRanks(Message):
    readings: dict[int, tuple[str, ...]]  # for each rank, those of every process that may be it


class FetchFile(Message):
    file: int


class File(Message):
    """Comes with the file's descriptor."""

    file: int
    size: int
    offset: int = 0


class Lookup(Message):
    name: str


class Publish(Message):
    """Also the reply to Lookup, then with its `parcels`."""

    name: str
    plan: Skeleton
    path: tuple[str, ...]
    class_names: tuple[Any, ...] | None
    payloads: dict[int, PickledPayload] = field(default_factory=dict)
    context: int | None = None


class Inspect(Message):
    job: int | None  # None asks about the whole daemon


class Trace(Message):
    """Answered by Report, with the tasks run for this client since it last asked. The first starts the record."""


class Report(Message):
    facts: dict[str, Any]


class Stop(Message):
    pass


class Accepted(Message):
    pass


class Refused(Message):
    error: str  # a class in feedline_protocol.errors
    text: str
    failure: bytes = b""  # for an ElementError, pickled


# A trainer's notices, on the control socket. They get no reply.


class Close(Message):
    job: int
    taken: int


class Release(Message):
    block: int
    retire: bool


class Pinned(Message):
    block: int
    pinned: bool


class Drop(Message):
    payload: int


# Between an iterator and the coordinator, on ZeroMQ. A job that fails gets Refused.


class Credit(Message):
    taken: int
    waited: float = 0.0  # seconds, for the latest delivery
    worked: float = 0.0  # and on the one before
    waiting: bool = False  # sent only under `prefetch(n)`: the trainer has run out


class Delivery(Message):
    tables: tuple[Table, ...]
    inline: bytes
    block: int | None
    size: int
    allowance: int  # bytes that the trainer may keep without copying
    progress_events: ProgressEvents


class Printed(Message):
    stream: int  # 1 or 2
    text: str


class Warned(Message):
    text: str


class End(Message):
    facts: dict[str, Any]
    progress_events: ProgressEvents


class Evicted(Message):
    """The job fell too far behind a computation that it shared. The trainer resumes in a new one."""

    lost: bool = False  # instead, rows that it needed were lost with a node


# From the coordinator to a worker, on ZeroMQ.


class Adopt(Message):
    environment: Environment


class Load(Message):
    job: int
    plan: Skeleton
    payloads: dict[int, PickledPayload]
    context: int | None


class Action(IntEnum):
    DELIVER = 0  # make the elements for a trainer
    STORE = 1  # make them and leave them in the heap
    MEASURE = 2  # the same, and report the node's measure of each
    EXPAND = 3  # store what the node makes of each
    WRITE_CHUNKS = 4  # store them, and write them to the node's shelf. With no references, finish the shelf


class Task(Message):
    job: int
    action: int
    node: int
    refs: Refs
    seconds: float  # past either limit, the worker hands the rest back
    nbytes: int
    position: int = 0  # of the first reference in the stage's input
    reading: tuple[int, int] = (0, 0)
    cursor: int = 0  # names the input that is left open if the task stops among its outputs
    skip: int = 0  # outputs of the first input that earlier tasks have stored
    #: For inputs that had begun before a resume: the input's number, and the fields of a Wanted.
    parts: tuple[tuple[int, Indices, int, int | None], ...] = ()
    block: File | None = None  # or room in the heap, sized from recent results
    threads: dict[int, int] = field(default_factory=dict)  # to start with, as other workers have found
    careful: bool = False
    poisoned: tuple[tuple[int, int, str, bool], ...] = ()  # calls that killed workers: node, key, verdict


class Forget(Message):
    jobs: tuple[int, ...] = ()
    files: tuple[int, ...] = ()  # blocks and parcels
    cursors: tuple[int, ...] = ()
    segments: tuple[int, ...] = ()  # for a bridge: addresses in Ray's object store


# From a worker to the coordinator. Reserve and Calling go on the control socket, with FetchFile.


class Ready(Message):
    pass


class Reserve(Message):
    """Answered by File, or Refused."""

    nbytes: int


class Calling(Message):
    node: int
    key: int


class Alive(Message):
    """Sent regularly in a long task. Without it, native code holds the interpreter, or the process is stopped."""

    loading: bool = False  # imports may hold it for long


class Stuck(Message):
    text: str  # the operator, the element and the stack
    timed_out: bool


class Done(Message):
    consumed: int  # inputs that are finished with
    produced: int
    size: int = 0
    tables: tuple[Table, ...] = ()
    inline: bytes = b""
    appetite: int = 1  # inputs that it takes to keep the worker's threads busy
    seconds: float = 0.0
    measures: tuple[Any, ...] = ()  # of each row
    counts: Indices | None = None  # for EXPAND, the number of rows from each input
    #: Instead of a piece: the rows are these of the input, which is stored already.
    kept: Indices | None = None
    parked: bool = False  # whether the input after the consumed ones is begun, and left open
    skipped: tuple[tuple[str, bool], ...] = ()
    readings: Readings = field(default_factory=lambda: ({}, {}))
    threads: dict[int, int] = field(default_factory=dict)  # by node
    sources: Stamps = field(default_factory=dict)
    leaked: int = 0  # bytes by which the worker has grown, beyond what its first calls took
    segment: int | None = None  # the address of its rows, if they are in Ray's object store


class Abandoned(Message):
    """The task was refused memory for now, or, with a `fault`, can never run."""

    fault: Refused | None
    lost: tuple[int, ...] = ()  # the addresses of pieces that Ray no longer has


# Between the coordinator and a bridge, which stands in for the workers that are Ray actors.


class Capacity(Message):
    cpus: int  # of the cluster's live nodes


class Relayed(Message):
    worker: int
    message: Message


class StartActor(Message):
    """Start this worker's actor. The answer is Hello with its pid, and then Ready."""


class StopActor(Message):
    pass


class ShowStack(Message):
    pass


class Exited(Message):
    status: int


# Between a DataLoader and one of its workers. The first message is Hello, with the worker's status file.


class Fetch(Message):
    """Comes with the descriptor of its block, if it has one."""

    indices: bytes  # pickled
    block: int | None
    forget: tuple[int, ...]  # blocks that are gone


class Fetched(Message):
    """Comes with the descriptor of a new block, if the batch needed one and was given none."""

    spans: tuple[
        tuple[int, int], ...
    ] = ()  # the offset and size of the batch's pickle, and of each of its buffers
    inline: bytes = b""
    size: int = 0
    changes: dict[str, bytes] = field(default_factory=dict)  # the states of generators and of the dataset
    error: bytes = b""
    ended: bool = False


class Restart(Message):
    """A persistent worker begins the next epoch."""

    shared_seed: int | None
