"""The trainer's side of a loader's workers: giving them batches in PyTorch's order, and replacing those that die."""

import logging
import os
import pickle
import select
import signal
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic, sleep
from typing import Any

import numpy as np
import torch

from feedline.torch.loader import worker_loop
from feedline.torch.loader.errors import PackedError
from feedline.torch.loader.fetching import FETCHES, PLACE, WHOLE_BATCH, Position
from feedline.torch.loader.sampling import ResumableSampler
from feedline.torch.loader.serialization import pickle_indices, read_batch
from feedline.torch.loader.transport import Block, Blocks, Pipe
from feedline.torch.loader.worker_loop import IS_STARTED, STACK_OFFSET, WorkerConfig
from feedline_engine.process.crashes import CrashLog, Death, users_stack
from feedline_protocol.messages import Fetch, Fetched, Hello, Release, Restart
from feedline_protocol.shm.mapping import create_memory_file
from feedline_protocol.shm.writing import INLINE

log = logging.getLogger("feedline")

_EXIT_SECONDS = 5.0  # PyTorch gives a worker as long to finish its batch.
_STACK_SECONDS = 0.2  # A worker has this long to write its stack.
_LONGEST_STACK = 1 << 16
_LIVENESS_MILLISECONDS = 200


@dataclass(eq=False)
class Request:
    """One batch, from when a worker is asked for it until it is delivered."""

    number: int  # It counts from the start of the epoch.
    worker: int
    indices: bytes
    block: Block | None
    reply: Fetched | None = None
    position: Position | None = None  # The worker's position after this batch.
    pinning: Any = None  # A future of the pinned batch.
    deaths: int = 0


class Worker:
    """One of the `num_workers`. It keeps its number and its position when its process is replaced."""

    def __init__(self, config: WorkerConfig, context: Any, blocks: Blocks, title: str) -> None:
        self.config, self._context, self._blocks, self._title = config, context, blocks, title
        #: The positions after the last batch that has arrived, and after the last that was delivered.
        self.position = self.delivered = config.position
        self.unanswered: deque[Request] = deque()
        self.undelivered, self._crashes = 0, CrashLog()
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self.pipe, self._to_unmap = Pipe(ours, blocking=False), list[int]()
        arguments = theirs, replace(self.config, position=self.position)
        self.process = self._context.Process(target=worker_loop.run, args=arguments, daemon=True)
        with theirs:
            self.process.start()
        self._status_file = open(create_memory_file("status"), "r+b", 0)  # noqa: SIM115
        self._status_file.write(struct.pack("q", WHOLE_BATCH).ljust(STACK_OFFSET, b"\0"))
        self.pipe.send(Hello(os.getpid()), self._status_file.fileno())
        for request in self.unanswered:
            self._send(request)

    def ask(self, request: Request) -> None:
        self.unanswered.append(request)
        self.undelivered += 1
        self._send(request)

    def restart(self, shared_seed: int | None) -> None:
        """Begin another epoch. The worker must have answered every request."""
        self.config.shared_seed, self.undelivered, self._crashes = shared_seed, 0, CrashLog()
        self.position = self.delivered = self.position.next_pass()
        self.pipe.send(Restart(shared_seed))

    def receive(self) -> None:
        """Take in the replies that have arrived. Raise EOFError if the process has gone."""
        self.pipe.flush()
        with suppress(BlockingIOError):
            while True:
                for reply, descriptor in self.pipe.receive():
                    assert isinstance(reply, Fetched)
                    if descriptor is not None:
                        self.unanswered[0].block = self._blocks.add(descriptor)
                    self._record_reply(reply)

    def replace(self, timeout: float | None = None) -> None:
        """Start another process in place of one that has died, or that has taken longer than `timeout`."""
        report = None
        if timeout:
            report = f"timed out.\nDataLoader timed out after {timeout} seconds, here:\n{self.stack()}"
        self.process.join(0 if timeout else _STACK_SECONDS)
        self.process.kill()
        self.process.join()
        with suppress(EOFError):
            self.receive()
        death = Death.of(self.process.exitcode or 0, self._stack_dump(), report)
        name, outcome = f"worker {self.config.number} (pid {self.process.pid})", "It is replaced."
        if self.unanswered:
            outcome = f"It was on {self.sample()}, and is replaced."
            self._record_death(death, timed_out=bool(timeout))
        log.warning("%s: %s %s %s", self._title, name, death.report.splitlines()[0], outcome)
        self.close()
        self._start()

    def status(self) -> memoryview:
        return memoryview(os.pread(self._status_file.fileno(), STACK_OFFSET, 0)).cast("q")

    def sample(self) -> str:
        """Name the sample that the worker is making."""
        request, place = self.unanswered[0], self.status()[PLACE]
        indices = pickle.loads(request.indices)
        return self.config.fetch.describe(request.number, indices, place, self.position.batches)

    def stack(self) -> str:
        """Have the process write its stack, and return the user's frames in it."""
        if self.status()[IS_STARTED] and self.process.is_alive():
            self._status_file.truncate(STACK_OFFSET)
            self._status_file.seek(STACK_OFFSET)
            os.kill(self.process.pid, signal.SIGUSR1)
            sleep(_STACK_SECONDS)
        return users_stack(self._stack_dump())

    def close(self) -> None:
        """Tell the process to end once its batch is made."""
        self.pipe.hang_up()
        self._status_file.close()

    def _record_death(self, death: Death, timed_out: bool) -> None:
        """Fail the current batch if it has killed too many workers. Otherwise the next process makes it again."""
        request, place = self.unanswered[0], self.status()[PLACE]
        request.deaths += 1
        # As in a pipeline, the first death never counts against a sample.
        self._crashes.record_death((request.number, place) if request.deaths > 1 else None, False, death)
        if any(number == request.number for number, *_ in self._crashes.given_up_calls):
            text = f"{request.deaths} workers in a row failed on it. The last one {death.report}"
            if not timed_out:
                text = f"{_pytorchs_message(self.process)} {text}"
            error = pickle.dumps(PackedError(RuntimeError, text, place))
            # An iterator cannot get past such a sample, so that copy of an IterableDataset ends.
            self._record_reply(Fetched(error=error, ended=self.config.fetch.is_iterable))

    def _record_reply(self, reply: Fetched) -> None:
        request = self.unanswered[0]
        self.position = self.position.after_batch(reply.changes, reply.ended)
        request.reply, request.position = reply, self.position
        self.unanswered.popleft()

    def _send(self, request: Request) -> None:
        block, forget = request.block, tuple(self._to_unmap)
        del self._to_unmap[: len(forget)]  # Another thread may have appended since.
        if block:
            block.writers[self.config.number] = self._to_unmap
            self.pipe.send(Fetch(request.indices, block.number, forget), block.descriptor)
        else:
            self.pipe.send(Fetch(request.indices, None, forget))

    def _stack_dump(self) -> str:
        return os.pread(self._status_file.fileno(), _LONGEST_STACK, STACK_OFFSET).decode(errors="replace")


def _pytorchs_message(process: Any) -> str:
    """Describe a death in PyTorch's words, which people search for."""
    worker, code = f"DataLoader worker (pid {process.pid})", process.exitcode or 0
    if code < 0:
        return f"{worker} is killed by signal: {signal.strsignal(-code)}."
    return f"{worker} exited unexpectedly with exit code {code}."


class WorkerPool:
    """An iterator's workers and requests. It refers to neither iterator nor loader, so dropping those ends it."""

    def __init__(self, loader: Any, sampler: ResumableSampler, title: str) -> None:
        self.workers: list[Worker] = []
        self.requests: deque[Request] = deque()  # Those that are not delivered, in order.
        self.pid = os.getpid()
        self._sampler, self._title, self._blocks = sampler, title, loader._blocks
        self._is_iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self._in_order = getattr(loader, "in_order", True)
        self._window = loader.prefetch_factor * loader.num_workers
        self._timeout = loader.timeout or loader.options.element_timeout
        self._hang_warning = loader.options.hang_warning
        self._turn = self._next_batch = 0
        self._needs_block = True  # It is False while batches are small enough to travel in their messages.

    def start(self, configs: list[WorkerConfig], context: Any) -> None:
        self._blocks.collect()  # A block that is leased across a fork is never reused.
        for config in configs:
            self.workers.append(Worker(config, context, self._blocks, self._title))
        self._watch_pipes()

    def begin_epoch(self, next_worker: int, next_batch: int) -> None:
        self._turn, self._next_batch = next_worker, next_batch
        for _ in range(self._window):
            self._ask()

    def drain(self) -> None:
        """Wait for the batches that the workers were asked for, and discard them."""
        self._wait(lambda: all(request.reply for request in self.requests))
        while self.requests:
            self.free(self.requests.pop())

    def take(self) -> tuple[Request, Position]:
        """Wait for the next batch, and ask for another. Also return its worker's position before the batch."""
        request = self._wait(self._next_answered)
        worker = self.workers[request.worker]
        worker.undelivered -= 1
        self._ask()
        before, worker.delivered = worker.delivered, request.position
        self.requests.remove(request)
        return request, before

    def unpack(self, request: Request) -> Any:
        reply, block, request.block = request.reply, request.block, None
        assert reply
        self._needs_block = reply.size > INLINE
        if block:
            return read_batch(reply.spans, self._blocks.lease(block, reply.size))
        return read_batch(reply.spans, np.frombuffer(bytearray(reply.inline), np.uint8))

    def free(self, request: Request) -> None:
        if request.block:
            self._blocks.notify(Release((request.block.number,)))
            request.block = None

    def pending_indices(self) -> list[Any]:
        return [] if self._is_iterable else [pickle.loads(request.indices) for request in self.requests]

    def next_worker(self) -> int:
        return self.requests[0].worker if self.requests else self._turn

    def receive(self, milliseconds: int) -> bool:
        """Take in what the workers have sent. Return whether there was anything."""
        for descriptor, worker in self._by_descriptor.items():
            if worker.pipe.unsent:
                self._poller.modify(descriptor, select.POLLIN | select.POLLOUT)
        events = self._poller.poll(milliseconds)
        for worker in [self._by_descriptor[descriptor] for descriptor, _ in events]:
            self._poller.modify(worker.pipe, select.POLLIN)
            try:
                worker.receive()
            except EOFError:
                self._replace(worker)
        return bool(events)

    def release(self) -> None:
        """End the workers, and free the blocks of the batches that were never delivered."""
        if os.getpid() != self.pid:  # A forked child has a copy of the iterator.
            return
        for worker in self.workers:
            worker.close()
        deadline = monotonic() + _EXIT_SECONDS
        for worker in self.workers:
            with suppress(ValueError):  # The user has closed the process.
                worker.process.join(max(0.0, deadline - monotonic()))
                worker.process.kill()
                worker.process.join()
        for request in self.requests:
            self.free(request)

    def _ask(self) -> None:
        """Read the sampler once more, and give that batch to the worker whose turn it is."""
        workers = self.workers
        active = [each for each in workers if not each.position.ended] if self._is_iterable else workers
        if not active:
            return
        try:
            indices = pickle_indices(None if self._is_iterable else next(self._sampler))
        except StopIteration:
            return
        for _ in workers:
            worker, self._turn = workers[self._turn], (self._turn + 1) % len(workers)
            has_room = self._in_order or worker.undelivered < self._window // len(active)
            if has_room and not worker.position.ended:
                break
        else:
            worker = min(active, key=lambda each: each.undelivered)
        block = self._blocks.take(worker.config.number) if self._needs_block else None
        request = Request(self._next_batch, worker.config.number, indices, block)
        self._next_batch += 1
        self.requests.append(request)
        worker.ask(request)

    def _next_answered(self) -> Request | None:
        if self._in_order:
            return self.requests[0] if self.requests[0].reply else None
        return next((request for request in self.requests if request.reply), None)

    def _wait(self, result: Callable[[], Any]) -> Any:
        """Receive until `result` returns something. Meanwhile, replace the workers that die or time out."""
        since, last_seen, has_warned = monotonic(), None, False
        while not (found := result()):
            if self.receive(_LIVENESS_MILLISECONDS):
                since = monotonic()
            # A dead worker's socket stays open if a child of that worker has inherited it.
            elif dead := next((each for each in self.workers if not each.process.is_alive()), None):
                self._replace(dead)
            else:
                late = self.workers[next(each for each in self.requests if not each.reply).worker]
                seen, waited = (late.process.pid, late.status()[FETCHES]), monotonic() - since
                if seen != last_seen:  # The worker has begun another batch, so a long replay is no hang.
                    last_seen, since = seen, monotonic() - _LIVENESS_MILLISECONDS / 1000
                elif self._timeout and waited > self._timeout:
                    self._replace(late, self._timeout)
                elif not has_warned and waited > self._hang_warning:
                    has_warned = True
                    message = "%s has been on %s for %.0f s, here:\n%s\ntimeout= makes such a batch an error."
                    log.warning(message, self._title, late.sample(), waited, late.stack())
        return found

    def _replace(self, worker: Worker, timeout: float | None = None) -> None:
        worker.replace(timeout)
        self._watch_pipes()

    def _watch_pipes(self) -> None:
        self._poller = select.poll()
        self._by_descriptor = {worker.pipe.fileno(): worker for worker in self.workers}
        for descriptor in self._by_descriptor:
            self._poller.register(descriptor, select.POLLIN)
