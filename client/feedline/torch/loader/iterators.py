"""What a loader's iterators have in common, and the one that loads in the trainer."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from time import perf_counter
from typing import Any, Self

import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind
from torch.utils.data.graph_settings import apply_random_seed, apply_sharding

from feedline.adapters import lightning
from feedline.torch.loader import reporting
from feedline.torch.loader.errors import loader_error
from feedline.torch.loader.generators import GLOBALS
from feedline.torch.loader.progress import Position, Progress
from feedline.torch.loader.reading import Ended, Reader, Recipe
from feedline.torch.loader.reporting import Tally
from feedline.torch.loader.sampling import Sampling, checksums
from feedline_protocol.generators import global_generators_kept


@dataclass
class Tracker:
    tally: Tally
    sampling: Sampling
    seeds: tuple[int, int | None]
    origin: dict[str, int]
    history: list[int]
    #: Gives the indices of undelivered batches, each copy of the dataset's position, and the next worker.
    parts: Callable[[], tuple[list[Any], list[Position], int]]

    def progress(self, exact: bool = False) -> Progress:
        """Unless it must be `exact`, this leaves out a batch that Lightning has taken and not trained on."""
        tally = self.tally
        if not exact and not tally.finished and tally.before_last and tally.unused and tally.unused():
            return tally.before_last  # type: ignore[no-any-return]
        pending, positions, next_worker = self.parts()
        return Progress(
            *(tally.batches, tally.finished, *self.seeds, tally.workers, next_worker, tally.lightning_epoch),
            *(self.origin, self.history, self.sampling.position(pending), positions),
        )


class LoaderIterator(_BaseDataLoaderIter):  # type: ignore[misc]
    """One epoch. After an error, `next` goes on with the following batch, as PyTorch's does.

    PyTorch's base class draws the seeds and starts the sampler, so that both happen exactly when they would there.
    """

    can_restart = False

    def __init__(self, loader: Any, resumed: Progress | None) -> None:
        self._sampling = Sampling(loader)
        tracker = loader._tracker
        origin = (
            resumed.origin
            if resumed
            else tracker.origin
            if tracker
            else checksums(self._sampling.generators.snapshot())
        )
        if resumed and resumed.base_seed is not None:
            before = self._sampling.generators.snapshot()
            super().__init__(loader)
            self._sampling.generators.restore(before)
            self._base_seed, self._shared_seed = resumed.base_seed, resumed.shared_seed
            if isinstance(self._dataset, IterDataPipe) and self._shared_seed is not None:
                apply_random_seed(self._dataset, torch.Generator().manual_seed(self._shared_seed))
        else:
            super().__init__(loader)
        self._recipe = Recipe(
            self._dataset,
            self._collate_fn,
            self._dataset_kind == _DatasetKind.Iterable,
            self._auto_collation,
            loader.batch_size,
            self._drop_last,
        )
        self._title = f"DataLoader({type(loader.dataset).__name__})"
        self._origin = origin

    @property
    def _index_sampler(self) -> Sampling:
        return self._sampling

    @_index_sampler.setter
    def _index_sampler(self, _: Any) -> None:
        """The base class assigns the loader's sampler, which `_sampling` wraps."""

    def __next__(self) -> Any:
        tally, began = self._tally, perf_counter()
        if tally.unused is None:
            tally.unused, tally.lightning_epoch = lightning.unused_batches(), lightning.current_epoch()
            tally.is_read_ahead = lightning.reads_ahead()
        if tally.is_read_ahead:
            tally.before_last = self._tracker.progress(exact=True)
        try:
            if self._IterableDataset_len_called is not None or torch.autograd._profiler_enabled():
                return super().__next__()  # This warns of a wrong length, and marks the call in a profile.
            batch = self._next_data()
            self._num_yielded += 1
            return batch
        finally:
            tally.waited += perf_counter() - began

    def stats(self) -> dict[str, Any]:
        """The facts that `feedline top` shows."""
        return self._tally.facts()

    def _track(
        self, loader: Any, resumed: Progress | None, history: list[int], parts: Callable[[], Any]
    ) -> None:
        """Start counting an epoch. `parts` gives the pending indices, the positions and the next worker."""
        self._tally = reporting.Tally(self._title, self._num_workers, len(history))
        if resumed:
            self._tally.batches = self._num_yielded = resumed.batches
            self._tally.lightning_epoch = resumed.lightning_epoch
        seeds = self._base_seed, self._shared_seed
        self._tracker = loader._tracker = Tracker(
            self._tally, self._sampling, seeds, self._origin, history, parts
        )
        reporting.show(self._tally)

    def _restore_globals(self, loader: Any, resumed: Progress) -> None:
        now = resumed.trainer
        if loader._restores_globals:
            self._sampling.generators.restore({name: now[name] for name in GLOBALS if name in now})

    def _discard(self, count: int) -> None:
        """Read past batches that the trainer has had, where no position says how to skip them."""
        self._tally.batches = 0
        while self._tally.batches < count and not self._tally.finished:
            try:
                self._next_data()
            except Exception:  # The trainer has had this error, or the dataset has ended.
                continue


def history_of(loader: Any, resumed: Progress | None) -> list[int]:
    """How often the sampler was read in each earlier epoch."""
    if resumed:
        return resumed.history
    return [*loader._tracker.history, loader._tracker.sampling.reads] if loader._tracker else []


class TrainerIterator(LoaderIterator):
    """Loads each batch in the trainer, as it is asked for."""

    def __init__(self, loader: Any, resumed: Progress | None) -> None:
        passes_made = len(history_of(loader, None))
        super().__init__(loader, resumed)
        if self._timeout:
            raise AssertionError("a DataLoader's timeout needs num_workers above 0.")
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            apply_sharding(self._dataset, self._world_size, self._rank)
        self._reader = reader = Reader(self._recipe)
        history = history_of(loader, resumed)

        def parts() -> tuple[list[Any], list[Position], int]:
            reader.generators.search()
            return (
                [],
                [Position(reader.snapshot(), reader.start, tally.batches, len(history), tally.finished)],
                0,
            )

        self._track(loader, resumed, history, parts)
        tally = self._tally
        self._release = weakref.finalize(self, _release, reader, self._sampling, tally)
        self._release.atexit = False
        if resumed:
            self._resume(loader, resumed, passes_made)
        else:
            reader.begin_pass()

    def close(self) -> None:
        """Give no more batches."""
        self._release()

    def _resume(self, loader: Any, resumed: Progress, passes_made: int) -> None:
        is_iterable = self._recipe.is_iterable
        if not is_iterable:
            self._sampling.resume(resumed.sampler, resumed.batches, resumed.is_migrated)
        (position,) = resumed.positions
        with global_generators_kept():
            self._reader.generators.restore(position.seeded)
            self._reader.resume(
                replace(position, ended=is_iterable and (position.ended or resumed.is_over)), passes_made
            )
            if resumed.must_discard:
                self._discard(resumed.batches)
        self._restore_globals(loader, resumed)

    def _next_data(self) -> Any:
        tally, indices = self._tally, None
        if not tally.is_open:
            raise StopIteration
        try:
            if not self._recipe.is_iterable:
                indices = next(self._sampling)
        except StopIteration:
            tally.finished = True
            self.close()
            raise
        try:
            batch = self._reader.fetch(indices)
        except Ended:
            tally.finished = True
            self.close()
            raise StopIteration from None
        except Exception as error:
            sample = self._recipe.describe(tally.batches, indices, self._reader.place[0], tally.batches)
            tally.batches += 1
            message = f"{self._title} failed on {sample}: {type(error).__name__}: {error}"
            raise loader_error(type(error), message, error).with_traceback(error.__traceback__) from error
        except BaseException:  # Such as Ctrl-C. The batch is made again if the trainer goes on.
            if not self._recipe.is_iterable:
                self._sampling.put_back(indices)
            raise
        tally.batches += 1
        return pin_memory(batch, self._pin_memory_device) if self._pin_memory else batch


def _release(reader: Reader, sampling: Sampling, tally: reporting.Tally) -> None:
    tally.is_open = False
    reader.release()
    sampling.release()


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
