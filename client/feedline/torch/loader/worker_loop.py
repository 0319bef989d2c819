"""What runs in a loader's worker process."""

import ctypes
import faulthandler
import gc
import os
import pickle
import random
import select
import signal
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe
from torch.utils.data._utils import worker as torchs_worker
from torch.utils.data.graph_settings import apply_random_seed

from feedline.torch.loader import collating
from feedline.torch.loader.errors import Raised
from feedline.torch.loader.generators import Snapshot
from feedline.torch.loader.progress import OF_ONE_PASS, Position
from feedline.torch.loader.reading import WHOLE_BATCH, Ended, Reader, Recipe
from feedline.torch.loader.transport import Pipe, write_batch
from feedline_protocol.messages import Fetch, Fetched, Restart
from feedline_protocol.shm.mapping import POPULATED, Mapping, create_memory_file
from feedline_protocol.shm.writing import BlockWriter, Buffer

#: The numbers that a worker keeps at the start of a file, for the trainer to read when it crashes or hangs.
PLACE, FETCHES, IS_STARTED = range(3)
#: Where the worker's stack follows them in that file.
STACK_OFFSET = 64
_LIVENESS_MILLISECONDS = 1000
_SPARE_ROOM = 8  # A block grows by this part more than it must, so that slightly larger batches fit too.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass
class Assignment:
    """What a worker starts with. Only a process that is spawned gets it as a pickle."""

    recipe: Recipe
    number: int
    count: int
    base_seed: int
    shared_seed: int | None
    init: Any
    variables: dict[str, str]
    position: Position


def run(link: socket.socket, assignment: Assignment) -> None:
    """Answer the trainer until it hangs up or dies."""
    parent, pipe = os.getppid(), Pipe(link, blocking=True)
    _settle_in(assignment)
    poller, worker = select.poll(), None
    poller.register(pipe, select.POLLIN)
    with suppress(EOFError):
        while os.getppid() == parent:
            for message, descriptor in pipe.receive() if poller.poll(_LIVENESS_MILLISECONDS) else ():
                if worker is None:
                    assert descriptor is not None
                    worker = _Worker(assignment, descriptor)
                elif isinstance(message, Restart):
                    worker.restart(message.shared_seed)
                elif isinstance(message, Fetch) and not worker.answer(message, descriptor, pipe):
                    return


def _settle_in(assignment: Assignment) -> None:
    # A terminal sends Ctrl-C to the workers too, and the trainer may go on after it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # A collection would write to every object, and so copy the trainer's pages.
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        # glibc would give each large sample fresh pages, and fault them in again for the next.
        set_option(_M_MMAP_THRESHOLD, 32 << 20)
        set_option(_M_TRIM_THRESHOLD, 64 << 20)
    os.environ.update(assignment.variables)
    torch.set_num_threads(1)
    collating.take_over_in_worker()


class _Worker:
    def __init__(self, assignment: Assignment, status_file: int) -> None:
        self._assignment, self._output = assignment, _Output()
        self._status = Mapping(status_file, STACK_OFFSET).array().data.cast("q")
        faulthandler.enable(status_file)
        faulthandler.register(signal.SIGUSR1, status_file)
        self._reader = _CountingReader(assignment.recipe, self._status)
        self._fault: Raised | None = None
        self._has_fetched, self._sent = False, Snapshot()
        self._status[IS_STARTED] = True
        self._seed()
        try:
            if assignment.init:
                assignment.init(assignment.number)
            self._reader.generators.search()
            self._sent = self._reader.snapshot() | assignment.position.now
            self._reader.resume(assignment.position)
        except Exception as error:
            self._fault = Raised.of(error, WHOLE_BATCH)

    def restart(self, shared_seed: int | None) -> None:
        for name in OF_ONE_PASS:
            self._sent.pop(name, None)
        try:
            self._seed_datapipe(shared_seed)
            self._reader.begin_pass()
        except Exception as error:
            self._fault = Raised.of(error, WHOLE_BATCH)

    def answer(self, request: Fetch, descriptor: int | None, pipe: Pipe) -> bool:
        """Make a batch and send it. Return False if the trainer has gone."""
        writer = self._output.open(request, descriptor)
        reply = Fetched()
        try:
            self._make(request, writer, reply)
        except Ended:
            reply.ended = True
        except Exception as error:
            reply.error = pickle.dumps(Raised.of(error, self._status[PLACE]))
        try:
            reply.changes = self._changes()
        except Exception as error:
            reply.error = reply.error or pickle.dumps(Raised.of(error, WHOLE_BATCH))
        self._status[PLACE] = WHOLE_BATCH
        is_sent = pipe.send(reply, self._output.new_descriptor)
        self._output.close()
        return is_sent

    def _make(self, request: Fetch, writer: BlockWriter, reply: Fetched) -> None:
        if self._fault:
            reply.error = pickle.dumps(self._fault)
            reply.ended = self._assignment.recipe.is_iterable
            return
        batch = self._reader.fetch(pickle.loads(request.indices), writer.allocate)
        self._status[PLACE] = WHOLE_BATCH
        reply.spans = write_batch(batch, writer)
        reply.inline, reply.size = writer.finish(), writer.size

    def _changes(self) -> Snapshot:
        if not self._has_fetched:
            self._has_fetched = True
            self._reader.generators.search()
        now = self._reader.snapshot()
        changes = {name: state for name, state in now.items() if self._sent.get(name) != state}
        self._sent = now
        return changes

    def _seed(self) -> None:
        """Seed the generators, and say which worker this is, exactly as PyTorch does."""
        given = self._assignment
        seed = given.base_seed + given.number
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torchs_worker._generate_state(given.base_seed, given.number))
        if given.position.seeded:
            self._reader.generators.restore(given.position.seeded)
        self._seed_datapipe(given.shared_seed)
        torchs_worker._worker_info = torchs_worker.WorkerInfo(
            id=given.number, num_workers=given.count, seed=seed, dataset=given.recipe.dataset
        )

    def _seed_datapipe(self, seed: int | None) -> None:
        if isinstance(dataset := self._assignment.recipe.dataset, IterDataPipe) and seed is not None:
            apply_random_seed(dataset, torch.Generator().manual_seed(seed))


class _CountingReader(Reader):
    """Shows the trainer that a long replay is not a hang."""

    def fetch(self, indices: Any, allocate: Any = None) -> Any:
        self.place[FETCHES] += 1
        return super().fetch(indices, allocate)


class _Output:
    """The block of the present request: the one that came with it, or else a new one if the batch needs it."""

    def __init__(self) -> None:
        self._mapped: dict[int | None, Buffer] = {}
        self._number: int | None = None
        self._descriptor: int | None = None

    @property
    def new_descriptor(self) -> int | None:
        return self._descriptor if self._number is None else None

    def open(self, request: Fetch, descriptor: int | None) -> BlockWriter:
        for number in request.forget:
            self._mapped.pop(number, None)
        self._number, self._descriptor = request.block, descriptor
        return BlockWriter(self._room, has_block=descriptor is not None)

    def close(self) -> None:
        self._mapped.pop(None, None)
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _room(self, nbytes: int) -> Buffer:
        if self._descriptor is None:
            self._descriptor = create_memory_file("block")
        if len(self._mapped.get(self._number, ())) < nbytes:
            if (size := os.fstat(self._descriptor).st_size) < nbytes:
                size = nbytes + min(nbytes // _SPARE_ROOM, 1 << 20)
                os.ftruncate(self._descriptor, size)
            self._mapped[self._number] = Mapping(self._descriptor, size, POPULATED).array()
        return self._mapped[self._number]
