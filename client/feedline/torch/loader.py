"""PyTorch's DataLoader, run by Feedline's daemon."""

import sys
import warnings
from collections import deque
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from feedline.dataset import Dataset
from feedline.options import Options
from feedline.torch import loader_states
from feedline.torch.iterators import DeferredIterator, LoaderIterator
from feedline.torch.loader_states import Progress
from feedline.torch.sampling import stretches
from feedline_protocol.errors import PipelineError
from feedline_protocol.plan import Payload


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """Takes PyTorch's arguments and gives its results. It also has `state_dict`, and survives dead workers.

    The daemon's workers do the loading whatever `num_workers` is, which only sets what `get_worker_info()` says and
    how many copies of an IterableDataset are read. Global generators are seeded for each sample.
    """

    #: Feedline's own options, such as `reconnect`. Set this attribute to change them.
    options = Options()

    _fetching: Payload | None = None
    _progress: Progress | None = None
    _resuming: Progress | None = None
    _foreseen: Progress | None = None  # by a `state_dict` before any epoch, until `set_epoch` says otherwise

    #: Lightning ends an epoch without reading past its last batch, and resumes from there at the next one.
    _moves_on = False

    def check_worker_number_rationality(self) -> None:
        """PyTorch warns of more workers than cores. Here they are not processes."""

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it builds PyTorch's DataLoader in place of this one."""
        if "accelerate" in sys.modules:
            warnings.warn(
                "accelerator.prepare(loader) replaces fl.torch.DataLoader by PyTorch's, so Feedline would load "
                "nothing. Use fl.torch.prepare(accelerator, loader).",
                stacklevel=2,
            )
        return False

    def __iter__(self) -> LoaderIterator | DeferredIterator:
        if isinstance(self.dataset, Dataset):
            raise PipelineError("a Feedline Dataset needs no DataLoader. Batch it, and use its to_torch().")
        return DeferredIterator(self) if self._resuming and self._has_all(self._resuming) else self._begin()

    def _has_all(self, progress: Progress) -> bool:
        """Frameworks stop after `len` batches without asking for another, so that is an end too."""
        with suppress(TypeError):
            return progress.finished or progress.batches == len(self) > 0
        return False

    def _begin(self) -> LoaderIterator:
        resumed, self._resuming = self._resuming, None
        if resumed and not resumed.finished and self._has_all(resumed):
            epochs = loader_states.sampler_epochs(self)  # still at that epoch, it has nothing more to give
            unannounced = set(epochs) == {None} and self._moves_on
            pairs = zip(epochs, resumed.beginning["epochs"], strict=True)
            resumed.finished = unannounced or any((now or 0) > (then or 0) for now, then in pairs)
        if (
            resumed
            and resumed is self._foreseen
            and resumed.beginning["epochs"] != loader_states.sampler_epochs(self)
        ):
            resumed = None
        if resumed and resumed.finished:
            self._wind_through(resumed)
            self._progress, resumed = resumed, None
        self._progress = replace(resumed) if resumed else self._next_epoch()
        with loader_states.as_it_began(self, resumed.beginning) if resumed else nullcontext():
            return LoaderIterator(self, self._progress)

    def state_dict(self) -> dict[str, Any]:
        """Say how far the latest iterator has come. After its end, the state is that of the next epoch's start."""
        if not self.in_order:
            raise PipelineError("a DataLoader with in_order=False has no state. Remove that setting.")
        if not self._resuming and not self._progress:
            self._resuming = self._foreseen = self._next_epoch()
        progress = self._resuming or self._progress
        assert progress
        outer = {"feedline_loader_state": loader_states.VERSION, "loader": loader_states.outline(self)}
        return outer | vars(progress) | {"beginning": loader_states.saved(progress.beginning)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` go on from a state."""
        found = loader_states.checked(state, self)
        self._moves_on = "lightning" in sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        beginning = loader_states.loaded(found["beginning"])
        self._resuming = Progress(
            found["epoch"], found["base_seed"], beginning, found["batches"], found["finished"]
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fetching": None}

    def _next_epoch(self) -> Progress:
        """This draws from `generator` just when PyTorch would, so that samplers give the same orders."""
        last = self._progress
        if last and self.persistent_workers:
            return Progress(last.epoch + 1, last.base_seed, loader_states.beginning(self))
        base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator).item())
        return Progress(last.epoch + 1 if last else 0, base_seed, loader_states.beginning(self))

    def _wind_through(self, ended: Progress) -> None:
        """Leave the sampler's own generators as the end of that epoch did."""
        if ended.beginning["generators"] and not isinstance(self.dataset, IterableDataset):
            epochs = loader_states.sampler_epochs(self)
            with loader_states.as_it_began(self, ended.beginning | {"epochs": epochs}):
                deque(stretches(self._index_sampler, 0, 0, 0), 0)
