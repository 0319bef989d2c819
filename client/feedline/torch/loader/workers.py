"""A trainer's handle on one worker: its process, the batches that it owes, and its replacement when it dies."""

import logging
import os
import pickle
import signal
import socket
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic, sleep
from typing import Any

from feedline.torch.loader import worker_loop
from feedline.torch.loader.blocks import Block, Blocks
from feedline.torch.loader.errors import Raised
from feedline.torch.loader.progress import Position
from feedline.torch.loader.reading import WHOLE_BATCH
from feedline.torch.loader.transport import Pipe
from feedline.torch.loader.worker_loop import FETCHES, IS_STARTED, PLACE, STACK_OFFSET, Assignment
from feedline_engine.process.crashes import CrashLog, Death, users_stack
from feedline_protocol.messages import Fetch, Fetched, Hello, Restart
from feedline_protocol.shm.mapping import create_memory_file

log = logging.getLogger("feedline")

_EXIT_SECONDS = 5.0  # As long as PyTorch lets a worker finish its batch.
_STACK_SECONDS = 0.2
_LONGEST_STACK = 1 << 16


@dataclass(eq=False)
class Request:
    number: int  # In the epoch.
    worker: int
    indices: bytes
    block: Block | None
    reply: Fetched | None = None
    #: That of the worker's dataset after this batch.
    position: Position | None = None
    #: The batch, if it was unpacked early to be pinned.
    pinning: Any = None
    deaths: int = 0


class Worker:
    def __init__(self, assignment: Assignment, context: Any, blocks: Blocks, title: str) -> None:
        self.assignment, self._context, self._blocks, self._title = assignment, context, blocks, title
        #: After the last batch that has arrived, and after the last that the trainer has had.
        self.position = self.delivered = assignment.position
        self.owed: deque[Request] = deque()
        self.undelivered = 0
        self._crashes = CrashLog()
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self.pipe, self._forgotten = Pipe(ours, blocking=False), list[int]()
        arguments = theirs, replace(self.assignment, position=self.position)
        self.process = self._context.Process(target=worker_loop.run, args=arguments, daemon=True)
        with theirs:
            self.process.start()
        self._status = open(create_memory_file("status"), "r+b", 0)  # noqa: SIM115
        self._status.write(bytes(STACK_OFFSET))
        self.pipe.send(Hello(os.getpid()), self._status.fileno())
        for request in self.owed:
            self._send(request)

    def ask(self, request: Request) -> None:
        self.owed.append(request)
        self.undelivered += 1
        self._send(request)

    def restart(self, shared_seed: int | None) -> None:
        """Begin another epoch. It must owe nothing."""
        self.assignment.shared_seed, self.undelivered = shared_seed, 0
        self.position = self.delivered = self.position.next_pass()
        self._crashes = CrashLog()
        self.pipe.send(Restart(shared_seed))

    def receive(self) -> None:
        """Take in what has arrived. Raise EOFError if the process has gone."""
        self.pipe.flush()
        with suppress(BlockingIOError):
            while True:
                for reply, descriptor in self.pipe.receive():
                    assert isinstance(reply, Fetched)
                    if descriptor is not None:
                        self.owed[0].block = self._blocks.add(descriptor)
                    self._settle(reply)

    def replace(self, time_out: float | None = None) -> None:
        """Start another process in place of one that has died, or that has taken longer than `time_out`."""
        what, stack = self.doing() if time_out else ("", "")
        self.process.join(0 if time_out else _STACK_SECONDS)
        self.process.kill()
        self.process.join()
        with suppress(EOFError):
            self.receive()
        report = (
            f"timed out.\nDataLoader timed out after {time_out} seconds, here:\n{stack}" if time_out else None
        )
        death = Death.of(self.process.exitcode or 0, self._last_words(), report)
        log.warning(
            "%s: worker %d (pid %d) %s %s",
            *(self._title, self.assignment.number, self.process.pid, death.report.splitlines()[0]),
            f"It was on {what or self._sample()}, which will be made again."
            if self.owed
            else "It is replaced.",
        )
        if self.owed:
            self._record(death)
        self.close()
        self._start()

    def doing(self) -> tuple[str, str]:
        """Name the sample that it is making, and return its stack."""
        if self._numbers()[IS_STARTED] and self.process.is_alive():
            os.ftruncate(self._status.fileno(), STACK_OFFSET)
            self._status.seek(STACK_OFFSET)
            os.kill(self.process.pid, signal.SIGUSR1)
            sleep(_STACK_SECONDS)
        return self._sample(), users_stack(self._last_words())

    @property
    def fetches(self) -> int:
        """How many batches this process has begun."""
        return self._numbers()[FETCHES]

    def close(self) -> None:
        """Tell the process to end once its batch is made."""
        self.pipe.hang_up()
        self._status.close()

    def _record(self, death: Death) -> None:
        """Fail the batch that it was making, if that has killed too many workers."""
        request, place = self.owed[0], self._numbers()[PLACE] if self.fetches else WHOLE_BATCH
        request.deaths += 1
        # As for a pipeline, the first death is never held against a sample.
        self._crashes.record_death((request.number, place) if request.deaths > 1 else None, False, death)
        for number, where, reason, _ in self._crashes.poisoned:
            if number == request.number:
                error = pickle.dumps(Raised(RuntimeError, reason, place=where))
                # An iterator cannot get past such a sample, so nothing more comes from it.
                self._settle(Fetched(error=error, ended=self.assignment.recipe.is_iterable))
                return

    def _settle(self, reply: Fetched) -> None:
        request = self.owed[0]
        self.position = self.position.after_batch(reply.changes, reply.ended)
        request.reply, request.position = reply, self.position
        self.owed.popleft()

    def _send(self, request: Request) -> None:
        block, forget = request.block, tuple(self._forgotten)
        del self._forgotten[: len(forget)]
        if block:
            block.writers[self.assignment.number] = self._forgotten
            self.pipe.send(Fetch(request.indices, block.number, forget), block.descriptor)
        else:
            self.pipe.send(Fetch(request.indices, None, forget))

    def _sample(self) -> str:
        request = self.owed[0]
        place = self._numbers()[PLACE] if self.fetches else WHOLE_BATCH
        return self.assignment.recipe.describe(
            request.number, pickle.loads(request.indices), place, self.position.batches
        )

    def _numbers(self) -> memoryview:
        return memoryview(os.pread(self._status.fileno(), STACK_OFFSET, 0)).cast("q")

    def _last_words(self) -> str:
        return os.pread(self._status.fileno(), _LONGEST_STACK, STACK_OFFSET).decode(errors="replace")


def stop(workers: list[Worker], requests: deque[Request], blocks: Blocks, owner: int) -> None:
    """End the workers, and free the blocks of the batches that were never delivered."""
    if os.getpid() != owner:  # This is a forked child, which has a copy of the iterator.
        return
    for worker in workers:
        worker.close()
    deadline = monotonic() + _EXIT_SECONDS
    for worker in workers:
        worker.process.join(max(0.0, deadline - monotonic()))
        worker.process.kill()
        worker.process.join()
    for request in requests:
        if request.block:
            blocks.free(request.block)
            request.block = None
