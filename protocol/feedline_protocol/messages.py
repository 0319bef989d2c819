"""The messages between trainers, the coordinator and workers. docs/internals/protocol.md says when each is sent."""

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
#: The path from a plan's root to one pass of one operator. Each step is an input's number or a repeat's count.
Address: TypeAlias = tuple[int, ...]
#: Facts that a checkpoint needs and that only running the plan gives, such as how many rows a filter kept.
ProgressEvents: TypeAlias = list[tuple[Address, Any]]
#: What a worker's meter has measured since its last report.
Readings: TypeAlias = tuple[
    dict[int, tuple[float, float, int, int, int]], dict[tuple[int, int], int], dict[int, int]
]
Table: TypeAlias = tuple[int, Column]  # This is a number of elements, and their layout.
Stamps: TypeAlias = dict[str, tuple[int, int]]  # This maps a file's path to its modification time and size.


@dataclass_transform(field_specifiers=(field,))
class Message:
    """Each subclass is a dataclass. They share these methods, since generating theirs would slow every start."""

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # Otherwise `dataclass` works one out, which is slow too.
        MESSAGES[cls.__name__] = dataclass(eq=False, repr=False)(cls)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({values})"


def python_version() -> str:
    """Return a tag such as cpython-312. Functions are sent as bytecode, which only the same version can run."""
    return sys.implementation.cache_tag


# Parts of other messages.


class Cluster(Message):
    """A running Ray cluster."""

    address: str
    runtime_env: str = "{}"  # This is the trainer's runtime environment, as JSON.


class Environment(Message):
    """The interpreter, import path, folder and variables that a trainer's functions need in a worker."""

    python: str
    path: tuple[str, ...]
    folder: str
    variables: dict[str, str]
    overrides: dict[str, str]
    sources: Stamps
    version: str = field(default_factory=python_version)
    executor: str | None = None  # This is "local" or "ray". None leaves the choice to the daemon.
    cluster: Cluster | None = None  # This is the cluster that the trainer knows of.
    rank: int = 0
    world_size: int = 1  # This is 0 if only the rank is known.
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
    #: A large payload that never changes has a digest. If the daemon holds one with that digest, it offers it.
    digest: bytes = b""


class Uploaded(Message):
    payload: int
    earlier: bool = False  # If true, the id is that of an offered payload, which the client must compare.


class Open(Message):
    plan: Skeleton
    epoch: int
    environment: Environment
    position: int = 0  # A job that resumes starts here, with the checkpoint's operator states.
    operator_states: dict[str, Any] = field(default_factory=dict)
    #: The seconds from this epoch's last task until next-epoch prefetch starts. None turns that off.
    next_epoch_delay: float | None = None
    context: int | None = None  # This is the payload id of a Context, if the plan runs users' code.
    module_texts: int | None = None  # This is the payload id of a ModuleTexts, in the same case.


class Opened(Message):
    job: int
    token: bytes


class Join(Message):
    """Joins the readers of a `share`. The reply is a Join with the first reader's seeds."""

    name: str
    signature: str
    seeds: tuple[Any, ...]
    payload: int  # The name is taken for as long as the client holds this payload.


class Progress(Message):
    """How far a rank has read a distributed pipeline."""

    run: str  # The ranks of one launch and pipeline have the same value.
    rank: int
    parent: int  # This is the pid of the process that started the rank.
    readings: str  # The daemon passes this on to other ranks without parsing it.


class OtherRanks(Message):
    readings: dict[int, tuple[str, ...]]  # A rank has one entry for each process that claims it.


class FetchFile(Message):
    file: int


class File(Message):
    """A block, heap or payload in shared memory. The file's descriptor comes with this message."""

    file: int
    size: int
    offset: int = 0


class Lookup(Message):
    name: str


class Publish(Message):
    """Keeps a plan under a name. The reply to Lookup is also a Publish, with `payloads` filled in."""

    name: str
    plan: Skeleton
    path: tuple[str, ...]
    class_names: tuple[Any, ...] | None
    payloads: dict[int, PickledPayload] = field(default_factory=dict)
    context: int | None = None


class Inspect(Message):
    job: int | None  # None asks about the whole daemon.


class Trace(Message):
    """Asks for a Report of the tasks run for this client since its last Trace. The first starts the recording."""


class Report(Message):
    stats: dict[str, Any]


class Stop(Message):
    """Ends the daemon."""


class Accepted(Message):
    """The reply to a request that has no result."""


class Refused(Message):
    error: str  # This names a class in feedline_protocol.errors.
    text: str
    failure: bytes = b""  # An ElementError comes with its pickled Failure.


# A trainer's notices, on the control socket. They get no reply.


class Close(Message):
    job: int
    taken: int


class Release(Message):
    blocks: tuple[int, ...]
    retire: bool = False


class Pinned(Message):
    block: int
    pinned: bool


class Drop(Message):
    payload: int


# Between an iterator and the coordinator, on ZeroMQ. A job that fails gets Refused.


class Credit(Message):
    taken: int  # This counts the deliveries that the trainer has taken in all.
    waited: float = 0.0  # Since its last credit, the trainer has waited this many seconds.
    worked: float = 0.0  # It has worked this many seconds.
    waiting: bool = False  # The trainer has run out of deliveries. This is sent only under `prefetch(n)`.


class Delivery(Message):
    tables: tuple[Table, ...]
    inline: bytes
    block: int | None
    size: int
    allowance: int  # The trainer may keep this many bytes of blocks before it must copy.
    progress_events: ProgressEvents


class Printed(Message):
    stream: int  # This is 1 for stdout and 2 for stderr.
    text: str


class Warned(Message):
    text: str


class End(Message):
    stats: dict[str, Any]
    progress_events: ProgressEvents


class Evicted(Message):
    """The job fell too far behind a shared computation and has ended. The trainer resumes in a new job."""

    lost: bool = False  # If true, the cause is instead that its rows were lost with a Ray node.


# From the coordinator to a worker, on ZeroMQ.


class Adopt(Message):
    environment: Environment


class Load(Message):
    job: int
    plan: Skeleton
    payloads: dict[int, PickledPayload]
    context: int | None
    module_texts: int | None


class Action(IntEnum):
    DELIVER = 0  # Make the elements for a trainer.
    STORE = 1  # Make them and leave them in the heap.
    MEASURE = 2  # Store them, and report the node's measure of each.
    EXPAND = 3  # Store the rows that the node makes of each.
    WRITE_CHUNKS = 4  # Store them and write them to the node's chunk store, or with no references finish it.


class Task(Message):
    job: int
    action: int
    node: int
    refs: Refs
    seconds: float  # Past this limit or `nbytes`, the worker hands the rest of the task back.
    nbytes: int
    position: int = 0  # This is the position of the first reference in the stage's input.
    pass_: tuple[int, int] = (0, 0)
    cursor: int = 0  # This number names the input that is left open if the task stops among its outputs.
    skip: int = 0  # Earlier tasks have stored this many outputs of the first input.
    #: Each input that had begun before a resume has an entry: its number, and the fields of an IndexSet.
    parts: tuple[tuple[int, Indices, int, int | None], ...] = ()
    block: File | None = None  # This is a block or room in the heap, sized from recent results.
    threads: dict[int, int] = field(default_factory=dict)  # Each node starts with this many threads.
    announces_calls: bool = False  # After a crash, the worker announces each call with Calling.
    #: Each call that keeps killing workers has an entry: its node, key, reason, and whether that may be transient.
    given_up_calls: tuple[tuple[int, int, str, bool], ...] = ()


class Forget(Message):
    jobs: tuple[int, ...] = ()
    files: tuple[int, ...] = ()  # These are blocks and payloads.
    cursors: tuple[int, ...] = ()
    segments: tuple[int, ...] = ()  # The Ray driver drops these from the object store.


# From a worker to the coordinator. Reserve and Calling go on the control socket, with FetchFile.


class Ready(Message):
    """A worker has started, and can take tasks."""


class Reserve(Message):
    """Asks for a block or for room in a heap. The reply is File or Refused."""

    nbytes: int


class Calling(Message):
    node: int
    key: int


class Alive(Message):
    """A heartbeat during a long task. If it stops, native code holds the GIL or the process is suspended."""

    loading: bool = False  # The worker is importing modules, which may hold the GIL for long.


class Stuck(Message):
    text: str  # This names the operator and the element, and shows the stack.
    timed_out: bool


class Done(Message):
    consumed: int  # The task has finished this many inputs.
    produced: int
    size: int = 0
    tables: tuple[Table, ...] = ()
    inline: bytes = b""
    min_inputs: int = 1  # A task needs this many inputs to keep the worker's threads busy.
    seconds: float = 0.0
    measures: tuple[Any, ...] = ()  # There is one for each row.
    counts: Indices | None = None  # EXPAND gives the number of rows from each input.
    #: A reader before a shuffle in blocks gives the bytes that each row counts for.
    sizes: Indices | None = None
    #: A filter whose input is stored already names the rows that it keeps, instead of writing a segment.
    kept: Indices | None = None
    written: Indices | None = None  # These positions are now in a chunk store that fills in any order.
    had_room: bool = True  # A chunk store had room for all of the rows.
    cursor_open: bool = False  # The input after the consumed ones is begun, and left open as a cursor.
    skipped: tuple[tuple[str, bool], ...] = ()
    readings: Readings = field(default_factory=lambda: ({}, {}, {}))
    threads: dict[int, int] = field(default_factory=dict)  # The keys are node ids.
    sources: Stamps = field(default_factory=dict)
    leaked: int = 0  # The worker has grown by this many bytes since its first calls.
    segment: int | None = None  # This is the rows' address, if they are in Ray's object store.


class Abandoned(Message):
    """The task was refused memory for now. With a `fault`, it can never run."""

    fault: Refused | None
    lost: tuple[int, ...] = ()  # These are the addresses of segments that Ray has lost.


# Between the coordinator and the Ray driver, which relays for the workers that are Ray actors.


class Capacity(Message):
    cpus: int  # This counts the cluster's live nodes only.


class Relayed(Message):
    worker: int
    message: Message


class StartActor(Message):
    """Starts this worker's actor. The answer is Hello with its pid, and then Ready."""


class StopActor(Message):
    """Kills this worker's actor."""


class ShowStack(Message):
    """Makes this worker's actor dump its stack."""


class Exited(Message):
    status: int


# Between a DataLoader and one of its workers. The first message is Hello, with the worker's status file.


class Fetch(Message):
    """Asks for a batch. The descriptor of its block, if it has one, comes with this message."""

    indices: bytes  # The sampler's indices are pickled.
    block: int | None
    forget: tuple[int, ...]  # The worker should unmap these blocks.


class Fetched(Message):
    """A finished batch. If it needed a block and was given none, a new block's descriptor comes with it."""

    spans: tuple[tuple[int, int], ...] = ()  # The offset and size of the pickle, and then of each buffer.
    inline: bytes = b""
    size: int = 0
    changes: dict[str, bytes] = field(default_factory=dict)  # These are generators' and the dataset's states.
    error: bytes = b""
    ended: bool = False


class Restart(Message):
    """A persistent worker begins the next epoch."""

    shared_seed: int | None
