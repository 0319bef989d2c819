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
from torch.utils.data._utils import worker as torch_worker

from feedline.torch.loader.collation import replace_default_collation
from feedline.torch.loader.errors import pack_error
from feedline.torch.loader.fetching import PLACE, WHOLE_BATCH, DatasetEnded, FetchConfig, Fetcher, Position
from feedline.torch.loader.serialization import write_batch
from feedline.torch.loader.snapshots import PASS_FLAGS, Snapshot
from feedline.torch.loader.transport import Pipe
from feedline_protocol.messages import Fetch, Fetched, Restart
from feedline_protocol.shm.mapping import POPULATED, Mapping, create_memory_file
from feedline_protocol.shm.writing import BlockWriter, Buffer

#: A worker's status file holds the two numbers of its fetcher, then this flag, and at STACK_OFFSET its stack.
#: The trainer reads the file when the worker crashes or hangs.
IS_STARTED, STACK_OFFSET = 2, 64
_LIVENESS_MILLISECONDS = 1000
_SPARE_ROOM = 8  # A block grows by an eighth more than it must, so that slightly larger batches fit too.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass
class WorkerConfig:
    """What a worker starts with. A forked worker inherits it, and a spawned one gets it as a pickle."""

    fetch: FetchConfig
    number: int
    count: int
    base_seed: int
    shared_seed: int | None
    init_fn: Any
    environment: dict[str, str]
    position: Position


def run(link: socket.socket, config: WorkerConfig) -> None:
    """Answer the trainer until it hangs up or dies."""
    parent, pipe = os.getppid(), Pipe(link, blocking=True)
    _set_up_process(config)
    poller, worker = select.poll(), None
    poller.register(pipe, select.POLLIN)
    with suppress(EOFError):
        while os.getppid() == parent:
            if not poller.poll(_LIVENESS_MILLISECONDS):
                continue
            for message, descriptor in pipe.receive():
                if worker is None:  # The first message brings the status file.
                    assert descriptor is not None
                    worker = _Worker(config, descriptor)
                elif isinstance(message, Restart):
                    worker.restart(message.shared_seed)
                elif isinstance(message, Fetch) and not worker.answer(message, descriptor, pipe):
                    return


def _set_up_process(config: WorkerConfig) -> None:
    # A terminal sends Ctrl-C to the workers too, and the trainer may go on after it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # A collection would write to every object, and so copy the trainer's pages.
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        # glibc would give each large sample fresh pages, and fault them in again for the next.
        set_option(_M_MMAP_THRESHOLD, 32 << 20)
        set_option(_M_TRIM_THRESHOLD, 64 << 20)
    os.environ.update(config.environment)
    torch.set_num_threads(1)
    replace_default_collation()


class _Worker:
    def __init__(self, config: WorkerConfig, status_file: int) -> None:
        self._config, self._output = config, _Output()
        self._status = Mapping(status_file, STACK_OFFSET).array().data.cast("q")
        faulthandler.enable(status_file)
        faulthandler.register(signal.SIGUSR1, status_file)
        self._fetcher = Fetcher(config.fetch, self._status)
        self._start_error = b""
        self._has_fetched, self._sent = False, Snapshot()
        self._status[IS_STARTED] = True
        self._seed()
        try:
            if config.init_fn:
                config.init_fn(config.number)
            self._fetcher.generators.search()
            self._sent = self._fetcher.snapshot() | config.position.now
            self._fetcher.resume(config.position)
        except Exception as error:
            self._start_error = pack_error(error, WHOLE_BATCH)

    def restart(self, shared_seed: int | None) -> None:
        for name in PASS_FLAGS:
            self._sent.pop(name, None)
        try:
            self._config.fetch.seed_datapipe(shared_seed)
            self._fetcher.begin_pass()
        except Exception as error:
            self._start_error = pack_error(error, WHOLE_BATCH)

    def answer(self, request: Fetch, descriptor: int | None, pipe: Pipe) -> bool:
        """Make a batch and send it. Return False if the trainer has gone."""
        writer = self._output.open(request, descriptor)
        reply = Fetched()
        try:
            if self._start_error:
                reply.error, reply.ended = self._start_error, self._config.fetch.is_iterable
            else:
                batch = self._fetcher.fetch(pickle.loads(request.indices), writer.allocate)
                self._status[PLACE] = WHOLE_BATCH
                reply.spans = write_batch(batch, writer)
                reply.inline, reply.size = writer.finish(), writer.size
        except DatasetEnded:
            reply.ended = True
        except Exception as error:
            reply.error = pack_error(error, self._status[PLACE])
        try:
            reply.changes = self._changes()
        except Exception as error:
            reply.error = reply.error or pack_error(error, WHOLE_BATCH)
        self._status[PLACE] = WHOLE_BATCH
        return self._output.send(reply, pipe)

    def _changes(self) -> Snapshot:
        """Return the parts of the dataset's snapshot that have changed since the last reply."""
        if not self._has_fetched:
            self._has_fetched = True
            self._fetcher.generators.search()
        now = self._fetcher.snapshot()
        changes = {name: state for name, state in now.items() if self._sent.get(name) != state}
        self._sent = now
        return changes

    def _seed(self) -> None:
        """Seed the generators, and say which worker this is, exactly as PyTorch does."""
        config = self._config
        seed = config.base_seed + config.number
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torch_worker._generate_state(config.base_seed, config.number))
        if config.position.seeded:
            self._fetcher.generators.restore(config.position.seeded)
        self._config.fetch.seed_datapipe(config.shared_seed)
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=config.number, num_workers=config.count, seed=seed, dataset=config.fetch.dataset
        )


class _Output:
    """The block of the present request: the one that came with it, or else a new one if the batch needs it."""

    def __init__(self) -> None:
        self._mapped: dict[int | None, Buffer] = {}
        self._number: int | None = None
        self._descriptor: int | None = None

    def open(self, request: Fetch, descriptor: int | None) -> BlockWriter:
        for number in request.forget:
            self._mapped.pop(number, None)
        self._number, self._descriptor = request.block, descriptor
        return BlockWriter(self._grow, has_block=descriptor is not None)

    def send(self, reply: Fetched, pipe: Pipe) -> bool:
        is_sent = pipe.send(reply, self._descriptor if self._number is None else None)
        self._mapped.pop(None, None)
        if self._descriptor is not None:
            os.close(self._descriptor)
        return is_sent

    def _grow(self, nbytes: int) -> Buffer:
        if self._descriptor is None:
            self._descriptor = create_memory_file("block")
        if len(self._mapped.get(self._number, ())) < nbytes:
            if (size := os.fstat(self._descriptor).st_size) < nbytes:
                size = nbytes + min(nbytes // _SPARE_ROOM, 1 << 20)
                os.ftruncate(self._descriptor, size)
            self._mapped[self._number] = Mapping(self._descriptor, size, POPULATED).array()
        return self._mapped[self._number]
