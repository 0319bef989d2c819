"""Giving batches to workers in PyTorch's order, and delivering them."""

import logging
import os
import pickle
import select
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _sharding_worker_init_fn

from feedline.torch.loader import reporting
from feedline.torch.loader.blocks import Blocks
from feedline.torch.loader.iterators import LoaderIterator, history_of
from feedline.torch.loader.progress import Position, Progress
from feedline.torch.loader.sampling import Sampling
from feedline.torch.loader.transport import read_batch
from feedline.torch.loader.worker_loop import Assignment
from feedline.torch.loader.workers import Request, Worker, stop
from feedline_protocol.shm.writing import INLINE

_LIVENESS_MILLISECONDS = 200


class WorkerIterator(LoaderIterator):
    def __init__(self, loader: Any, resumed: Progress | None, blocks: Blocks) -> None:
        super().__init__(loader, resumed)
        if loader.prefetch_factor <= 0:
            raise AssertionError("a DataLoader's prefetch_factor must be above 0.")
        self._blocks, self._pid = blocks, os.getpid()
        self._in_order = getattr(loader, "in_order", True)
        self._window = loader.prefetch_factor * self._num_workers
        self._time_limit = self._timeout or loader.options.element_timeout
        self._warning_seconds = loader.options.hang_warning
        self._handles: list[Worker] = []
        self._requests: deque[Request] = deque()  # Those that are not delivered, in order.
        self._turn = [0]  # The worker that gets the next request. The tracker reads this too.
        self._needs_block = True
        self._pinner = self._start_pinner() if self._pin_memory else None
        self._tallies: list[reporting.Tally] = []
        self._stop = weakref.finalize(
            self, _end, self._handles, self._requests, blocks, self._pid, self._sampling, self._tallies
        )
        self._stop.atexit = False  # multiprocessing ends the workers then.
        # Without persistent workers, an epoch that is over leaves nothing in them.
        if not (resumed and resumed.is_over and not self._persistent_workers):
            self._start_workers(loader, resumed)
        if resumed:
            self._resume(loader, resumed)
        else:
            self._reset(loader, first_iter=True)
            self._begin(loader, None)

    @property
    def _workers(self) -> list[Any]:
        """The processes, under the name that PyTorch's iterator gives them."""
        return [worker.process for worker in self._handles]

    @property
    def can_restart(self) -> bool:  # type: ignore[override]
        return self._stop.alive and self._pid == os.getpid()

    def restart(self, loader: Any) -> None:
        """Begin the next epoch with the same workers. As in PyTorch, they first make what they were asked for."""
        for worker in self._handles:
            self._wait(lambda worker=worker: not worker.owed)  # type: ignore[misc]
        history = history_of(loader, None)
        while self._requests:
            self._free_block(self._requests.pop())
        self._reset(loader)
        for worker in self._handles:
            worker.restart(self._shared_seed)
        self._tally.is_open = False
        self._begin(loader, None, history)

    def close(self) -> None:
        """End the workers. Batches that were delivered stay valid."""
        self._stop()

    _shutdown_workers = close

    def _start_workers(self, loader: Any, resumed: Progress | None) -> None:
        init = loader.worker_init_fn
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            init = partial(_sharding_worker_init_fn, init, self._world_size, self._rank)
        context, variables = (
            loader.multiprocessing_context or torch.multiprocessing,
            loader.options.worker_env or {},
        )
        self._blocks.collect()  # A block that is on loan across a fork is never reused.
        for number, position in enumerate(resumed.positions if resumed else [Position()] * self._num_workers):
            assignment = Assignment(
                self._recipe,
                number,
                self._num_workers,
                self._base_seed,
                self._shared_seed,
                init,
                variables,
                position,
            )
            self._handles.append(Worker(assignment, context, self._blocks, self._title))
        self._watch_pipes()

    def _resume(self, loader: Any, resumed: Progress) -> None:
        if not self._recipe.is_iterable:
            self._sampling.resume(resumed.sampler, resumed.batches, resumed.is_migrated)
        self._restore_globals(loader, resumed)
        self._begin(loader, resumed)
        if resumed.must_discard and self._handles:
            self._discard(resumed.batches)

    def _begin(self, loader: Any, resumed: Progress | None, history: list[int] | None = None) -> None:
        parts = partial(_parts, self._handles, self._requests, self._turn, self._recipe.is_iterable)
        self._track(loader, resumed, history_of(loader, resumed) if history is None else history, parts)
        self._tallies[:] = [self._tally]
        self._tally.count_batches = partial(_count_batches, self._handles, self._requests)
        self._turn[0], self._asked = (resumed.next_worker, resumed.batches) if resumed else (0, 0)
        for _ in range(self._window):
            self._ask()

    def _ask(self) -> None:
        """Read the sampler once more, and give that batch to the worker whose turn it is."""
        active = (
            [worker for worker in self._handles if not worker.position.ended]
            if self._recipe.is_iterable
            else self._handles
        )
        if not active:
            return
        try:
            indices = pickle.dumps(None if self._recipe.is_iterable else next(self._sampling))
        except StopIteration:
            return
        most = self._window if self._in_order else self._window // len(active)
        for _ in self._handles:
            worker = self._handles[self._turn[0]]
            self._turn[0] = (self._turn[0] + 1) % len(self._handles)
            if not worker.position.ended and (self._in_order or worker.undelivered < most):
                break
        else:
            worker = min(active, key=lambda each: each.undelivered)
        number = worker.assignment.number
        request = Request(
            self._asked, number, indices, self._blocks.take(number) if self._needs_block else None
        )
        self._asked += 1
        self._requests.append(request)
        worker.ask(request)

    def _next_data(self) -> Any:
        if self._pid != os.getpid():
            raise RuntimeError(
                "this DataLoader's iterator was made before a fork. Make a new one in the child."
            )
        while self._requests and self._stop.alive:
            self._wait(self._arrived)
            request = self._arrived()
            assert request and request.reply and request.position
            worker, reply = self._handles[request.worker], request.reply
            before = worker.delivered
            worker.undelivered -= 1
            self._ask()
            worker.delivered = request.position
            self._requests.remove(request)
            if reply.error and not before.ended:
                self._free_block(request)
                self._tally.batches += 1
                raised = pickle.loads(reply.error)
                sample = self._recipe.describe(
                    request.number, pickle.loads(request.indices), raised.place, before.batches
                )
                raise raised.error(f"{self._title} failed in worker {request.worker} on {sample}")
            if not reply.ended:
                self._tally.batches += 1
                return self._pinned(request) if self._pinner else self._unpacked(request)
            self._free_block(request)
        if self._stop.alive:
            self._tally.finished, self._tally.is_open = True, False
            if not self._persistent_workers:
                self.close()
        raise StopIteration

    def _arrived(self) -> Request | None:
        if self._in_order:
            return self._requests[0] if self._requests[0].reply else None
        return next((request for request in self._requests if request.reply), None)

    def _unpacked(self, request: Request) -> Any:
        reply, block, request.block = request.reply, request.block, None
        assert reply
        self._needs_block = reply.size > INLINE
        data = (
            self._blocks.lease(block, reply.size)
            if block
            else np.frombuffer(bytearray(reply.inline), np.uint8)
        )
        return read_batch(reply.spans, data)

    def _free_block(self, request: Request) -> None:
        if request.block:
            self._blocks.free(request.block)
            request.block = None

    def _start_pinner(self) -> ThreadPoolExecutor:
        device = torch.accelerator.current_device_index()

        def prepare() -> None:
            torch.set_num_threads(1)
            torch.accelerator.set_device_index(device)

        return ThreadPoolExecutor(1, "feedline-pinning", prepare)

    def _pinned(self, request: Request) -> Any:
        """Batches that have arrived are pinned in a thread, while the trainer works."""
        assert self._pinner
        self._receive(0)
        for each in (request, *self._requests):
            if each.reply and each.reply.spans and not each.reply.error and not each.pinning:
                each.pinning = self._pinner.submit(pin_memory, self._unpacked(each), self._pin_memory_device)
        return request.pinning.result()

    def _wait(self, is_done: Callable[[], Any]) -> None:
        """Receive until `is_done`, and meanwhile replace workers that die or time out."""
        since, fetches, has_warned = monotonic(), None, False
        while not is_done():
            if self._receive(_LIVENESS_MILLISECONDS):
                since = monotonic()
                continue
            for worker in self._handles:
                if not worker.process.is_alive():  # A child of its own may hold its socket open.
                    self._replace(worker)
            late = (
                self._handles[next(each for each in self._requests if not each.reply).worker]
                if not is_done()
                else None
            )
            if late is None or fetches != (fetches := (late.process.pid, late.fetches)):
                since = monotonic() - _LIVENESS_MILLISECONDS / 1000
            elif self._time_limit and monotonic() - since > self._time_limit:
                self._replace(late, self._time_limit)
            elif not has_warned and monotonic() - since > self._warning_seconds:
                has_warned = True
                logging.getLogger("feedline").warning(
                    "%s has been on %s for %.0f s, here:\n%s\ntimeout= makes such a batch an error.",
                    *(self._title, (doing := late.doing())[0], monotonic() - since, doing[1]),
                )

    def _receive(self, milliseconds: int) -> bool:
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

    def _replace(self, worker: Worker, time_out: float | None = None) -> None:
        worker.replace(time_out)
        self._watch_pipes()

    def _watch_pipes(self) -> None:
        self._poller = select.poll()
        self._by_descriptor = {worker.pipe.fileno(): worker for worker in self._handles}
        for descriptor in self._by_descriptor:
            self._poller.register(descriptor, select.POLLIN)


def _parts(
    workers: list[Worker], requests: deque[Request], turn: list[int], is_iterable: bool
) -> tuple[list[Any], list[Position], int]:
    pending = [] if is_iterable else [pickle.loads(request.indices) for request in requests]
    return pending, [worker.delivered for worker in workers], requests[0].worker if requests else turn[0]


def _count_batches(workers: list[Worker], requests: deque[Request]) -> tuple[int, int]:
    """How many workers are busy, and how many batches are ready."""
    owed = [len(worker.owed) for worker in workers]
    return sum(map(bool, owed)), max(0, len(requests) - sum(owed))


def _end(
    workers: list[Worker],
    requests: deque[Request],
    blocks: Blocks,
    owner: int,
    sampling: Sampling,
    tallies: list[reporting.Tally],
) -> None:
    for tally in tallies:
        tally.is_open = False
    sampling.release()
    with suppress(ValueError):  # The user has closed one of the processes.
        stop(workers, requests, blocks, owner)
