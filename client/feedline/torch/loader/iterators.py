"""The iterators of a DataLoader: one that loads in the trainer, and one that loads in workers."""

import os
import pickle
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any, Self

import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind, _sharding_worker_init_fn
from torch.utils.data.graph_settings import apply_sharding

from feedline.adapters import lightning
from feedline.torch.loader.errors import loader_error
from feedline.torch.loader.fetching import PLACE, DatasetEnded, FetchConfig, Fetcher, Position
from feedline.torch.loader.progress import Progress
from feedline.torch.loader.sampling import ResumableSampler, checksums
from feedline.torch.loader.snapshots import GLOBALS
from feedline.torch.loader.tracking import Tracker, show_in_top
from feedline.torch.loader.worker_loop import WorkerConfig
from feedline.torch.loader.workers import Request, WorkerPool
from feedline_protocol.generators import global_generators_kept


class LoaderIterator(_BaseDataLoaderIter):  # type: ignore[misc]
    """One epoch. After an error, `next` goes on with the following batch, as PyTorch's does.

    PyTorch's base class draws the seeds and starts the sampler, so both happen exactly when they would in PyTorch.
    """

    def __init__(self, loader: Any, resumed: Progress | None) -> None:
        self._sampler, earlier = ResumableSampler(loader), resumed or loader._tracker
        self._origin = earlier.origin if earlier else checksums(self._sampler.generators.snapshot())
        self._history = resumed.history if resumed else _history_of(loader)
        before = self._sampler.generators.snapshot() if resumed else {}
        super().__init__(loader)
        is_iterable, is_batched = self._dataset_kind == _DatasetKind.Iterable, self._auto_collation
        self._config = FetchConfig(
            self._dataset, self._collate_fn, is_iterable, is_batched, loader.batch_size, self._drop_last
        )
        self._title = f"DataLoader({type(loader.dataset).__name__})"
        if resumed and resumed.base_seed is not None:  # Undo the base class's draws, and use the saved seeds.
            self._sampler.generators.restore(before)
            self._base_seed, self._shared_seed = resumed.base_seed, resumed.shared_seed
            self._config.seed_datapipe(self._shared_seed)

    @property
    def _index_sampler(self) -> ResumableSampler:
        return self._sampler

    @_index_sampler.setter
    def _index_sampler(self, _: Any) -> None:
        """Ignore the base class, which assigns the sampler that `_sampler` already wraps."""

    def __next__(self) -> Any:
        tracker, began = self._tracker, perf_counter()
        if tracker.unused_batches is None:
            tracker.unused_batches = lightning.unused_batches()
            tracker.is_read_ahead = lightning.reads_ahead()
            tracker.lightning_epoch = lightning.current_epoch()
        if tracker.is_read_ahead:
            tracker.before_last = tracker.delivered()
        try:
            if self._IterableDataset_len_called is not None or torch.autograd._profiler_enabled():
                return super().__next__()  # This warns of a wrong length, and marks the call in a profile.
            batch = self._next_data()
            self._num_yielded += 1
            return batch
        finally:
            tracker.waited += perf_counter() - began

    def stats(self) -> dict[str, Any]:
        """Return the figures that `feedline top` shows."""
        return self._tracker.stats()

    def close(self) -> None:
        """Give no more batches, and end any workers. The batches that were delivered stay valid."""
        self._finalizer()

    def _load_from(self, source: Fetcher | WorkerPool) -> None:
        self._source, self._finalizer = source, weakref.finalize(self, _release, self._sampler, source)
        self._finalizer.atexit = False  # At exit, multiprocessing ends the workers.

    def _track(self, loader: Any, resumed: Progress | None) -> None:
        """Start counting an epoch."""
        seeds = self._base_seed, self._shared_seed
        self._tracker = loader._tracker = Tracker(
            self._title, self._sampler, self._source, self._num_workers, seeds, self._origin, self._history
        )
        if resumed:
            self._tracker.batches = self._num_yielded = resumed.batches
            self._tracker.lightning_epoch = resumed.lightning_epoch
        show_in_top(self._tracker)

    def _resume_sampler(self, resumed: Progress) -> None:
        if not self._config.is_iterable:
            self._sampler.resume(resumed.sampler, resumed.batches, resumed.is_migrated)

    def _restore_globals(self, loader: Any, resumed: Progress) -> None:
        if loader._restores_globals:
            saved = resumed.trainer_generators
            self._sampler.generators.restore({name: saved[name] for name in GLOBALS if name in saved})

    def _discard(self, count: int) -> None:
        """Read past the batches that the trainer has already received, where no position can skip them."""
        self._tracker.batches = 0
        while self._tracker.batches < count and not self._tracker.finished:
            with suppress(Exception):  # The trainer has received this error too, or the dataset has ended.
                self._next_data()


def _history_of(loader: Any) -> list[int]:
    """Return how often the sampler was read in each of the loader's epochs so far."""
    return [*loader._tracker.history, loader._tracker.sampler.reads] if loader._tracker else []


def _release(sampler: ResumableSampler, source: Fetcher | WorkerPool) -> None:
    sampler.release()
    source.release()


class TrainerIterator(LoaderIterator):
    """Loads each batch in the trainer, when it is asked for."""

    def __init__(self, loader: Any, resumed: Progress | None) -> None:
        super().__init__(loader, resumed)
        if self._timeout:
            raise AssertionError("a DataLoader's timeout needs num_workers above 0.")
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            apply_sharding(self._dataset, self._world_size, self._rank)
        self._fetcher, passes_made = Fetcher(self._config), len(_history_of(loader))
        self._load_from(self._fetcher)
        self._track(loader, resumed)
        if resumed:
            self._resume(loader, resumed, passes_made)
        else:
            self._fetcher.begin_pass()

    def _resume(self, loader: Any, resumed: Progress, passes_made: int) -> None:
        self._resume_sampler(resumed)
        (position,) = resumed.positions
        ended = self._config.is_iterable and (position.ended or resumed.is_over)
        with global_generators_kept():
            self._fetcher.generators.restore(position.seeded)
            self._fetcher.resume(replace(position, ended=ended), passes_made)
            if resumed.must_discard:
                self._discard(resumed.batches)
        self._restore_globals(loader, resumed)

    def _next_data(self) -> Any:
        tracker, is_iterable = self._tracker, self._config.is_iterable
        if self._sampler.is_released:
            raise StopIteration
        try:
            indices = None if is_iterable else next(self._sampler)
        except StopIteration:
            raise self._finish() from None
        try:
            batch = self._fetcher.fetch(indices)
        except DatasetEnded:
            raise self._finish() from None
        except Exception as error:
            place = self._fetcher.status[PLACE]
            sample = self._config.describe(tracker.batches, indices, place, tracker.batches)
            tracker.batches += 1
            message = f"{self._title} failed on {sample}: {type(error).__name__}: {error}"
            raise loader_error(type(error), message, error).with_traceback(error.__traceback__) from error
        except BaseException:  # After a Ctrl-C, the batch is made again if the trainer goes on.
            if not is_iterable:
                self._sampler.put_back(indices)
            raise
        tracker.batches += 1
        return pin_memory(batch, self._pin_memory_device) if self._pin_memory else batch

    def _finish(self) -> StopIteration:
        self._tracker.finished = True
        self.close()
        return StopIteration()


class WorkerIterator(LoaderIterator):
    """Delivers the batches of a pool of workers. With `persistent_workers`, it is restarted for each epoch."""

    def __init__(self, loader: Any, resumed: Progress | None) -> None:
        super().__init__(loader, resumed)
        if loader.prefetch_factor <= 0:
            raise AssertionError("a DataLoader's prefetch_factor must be above 0.")
        self._pinner = _start_pinner() if self._pin_memory else None
        self._pool = WorkerPool(loader, self._sampler, self._title)
        self._load_from(self._pool)
        # Only persistent workers carry anything from an epoch that is over into the next.
        if not (resumed and resumed.is_over and not self._persistent_workers):
            self._start_workers(loader, resumed.positions if resumed else [Position()] * self._num_workers)
        if resumed:
            self._resume_sampler(resumed)
            self._restore_globals(loader, resumed)
        else:
            self._reset(loader, first_iter=True)
        self._track(loader, resumed)
        next_worker, next_batch = (resumed.next_worker, resumed.batches) if resumed else (0, 0)
        self._pool.begin_epoch(next_worker, next_batch)
        if resumed and resumed.must_discard:
            self._discard(resumed.batches)

    @property
    def _workers(self) -> list[Any]:
        """The processes. Libraries use this and `_shutdown_workers`, which PyTorch's iterator has."""
        return [worker.process for worker in self._pool.workers]

    _shutdown_workers = LoaderIterator.close

    def can_restart(self) -> bool:
        return self._finalizer.alive and self._pool.pid == os.getpid()

    def restart(self, loader: Any) -> None:
        """Begin the next epoch with the same workers. As in PyTorch, they first make what they were asked for."""
        self._pool.drain()
        self._history = _history_of(loader)
        self._reset(loader)
        for worker in self._pool.workers:
            worker.restart(self._shared_seed)
        self._track(loader, None)
        self._pool.begin_epoch(0, 0)

    def _start_workers(self, loader: Any, positions: list[Position]) -> None:
        init_fn, environment = loader.worker_init_fn, loader.options.worker_env or {}
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            init_fn = partial(_sharding_worker_init_fn, init_fn, self._world_size, self._rank)
        seeds = self._base_seed, self._shared_seed
        configs = [
            WorkerConfig(self._config, number, self._num_workers, *seeds, init_fn, environment, position)
            for number, position in enumerate(positions)
        ]
        self._pool.start(configs, loader.multiprocessing_context or torch.multiprocessing)

    def _next_data(self) -> Any:
        pool = self._pool
        if pool.pid != os.getpid():
            raise RuntimeError(
                "this DataLoader's iterator was made before a fork. Make a new one in the child."
            )
        if self._sampler.is_released:
            raise StopIteration
        while pool.requests:
            request, before = pool.take()
            assert request.reply
            if request.reply.error and not before.ended:
                pool.free(request)
                self._tracker.batches += 1
                error, indices = pickle.loads(request.reply.error), pickle.loads(request.indices)
                sample = self._config.describe(request.number, indices, error.place, before.batches)
                raise error.unpack(f"{self._title} failed in worker {request.worker} on {sample}")
            if not request.reply.ended:
                self._tracker.batches += 1
                return self._pinned(request, self._pinner) if self._pinner else pool.unpack(request)
            pool.free(request)
        self._tracker.finished = True
        if not self._persistent_workers:
            self.close()
        raise StopIteration

    def _pinned(self, request: Request, pinner: ThreadPoolExecutor) -> Any:
        """Return a pinned batch. The later ones that have arrived are pinned in a thread while the trainer works."""
        self._pool.receive(0)
        for each in (request, *self._pool.requests):
            if each.reply and each.reply.spans and not each.reply.error and not each.pinning:
                each.pinning = pinner.submit(pin_memory, self._pool.unpack(each), self._pin_memory_device)
        return request.pinning.result()


def _start_pinner() -> ThreadPoolExecutor:
    def prepare(device: int) -> None:
        torch.set_num_threads(1)
        torch.accelerator.set_device_index(device)

    return ThreadPoolExecutor(1, "feedline-pinning", prepare, (torch.accelerator.current_device_index(),))


class DeferredIterator:
    """An epoch that starts at the first `next`. When Lightning resumes, it says only after `iter` which one is due."""

    def __init__(self, loader: Any, begin: Callable[[], LoaderIterator]) -> None:
        self._loader, self._begin = loader, begin

    @cached_property
    def _begun(self) -> LoaderIterator:
        return self._begin()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        return next(self._begun)
