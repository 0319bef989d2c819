"""The DataLoader class: its arguments, and which epoch each `iter` reads."""

import copy
import inspect
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch

from feedline import ranks
from feedline.adapters import lightning
from feedline.dataset import Dataset
from feedline.options import Options
from feedline.torch.loader import other_ranks, states
from feedline.torch.loader.blocks import Blocks
from feedline.torch.loader.generators import Snapshot
from feedline.torch.loader.iterators import DeferredIterator, LoaderIterator, Tracker, TrainerIterator
from feedline.torch.loader.progress import Progress
from feedline.torch.loader.sampling import announce_epoch, generators_of, sampler_epochs
from feedline.torch.loader.worker_iterator import WorkerIterator
from feedline_engine.plan import AUTOTUNE
from feedline_engine.process.machine import cpu_quota
from feedline_protocol.errors import PipelineError

# Slurm writes "4(x2),3" for two nodes of four tasks and one of three.
_RANKS_ON_NODE = (
    *("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    "SLURM_STEP_TASKS_PER_NODE",
)


def share_of_cores() -> int:
    """The job's cores on this machine, divided among its ranks here."""
    own = launchers = os.sched_getaffinity(0)
    with suppress(OSError):  # A launcher may have bound each rank to a part of its own cores already.
        launchers = own | os.sched_getaffinity(os.getppid())
    cores = min(len(launchers), cpu_quota() or len(launchers))
    return max(1, min(len(own), cores // _ranks_on_node()))


def _ranks_on_node() -> int:
    for name in _RANKS_ON_NODE:
        if found := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(found[0])
    with suppress(PipelineError):  # Lightning's launcher says only how many ranks there are in all.
        _, size = ranks.detect(only_size=True)
        return min(size, torch.cuda.device_count() or size)
    return 1


Batch = TypeVar("Batch", covariant=True)
_SIGNATURE = inspect.signature(torch.utils.data.DataLoader.__init__)


class DataLoader(torch.utils.data.DataLoader[Batch]):  # type: ignore[misc]
    """Takes PyTorch's arguments, starts the processes that PyTorch would, and gives the same batches.

    It also replaces a worker that dies, and has `state_dict`. `num_workers=fl.AUTOTUNE` takes this rank's share
    of the cores.
    """

    #: Set this attribute to change `hang_warning`, `element_timeout` or `worker_env`.
    options = Options()
    #: Whether resuming puts the trainer's global generators back as they were when the state was taken.
    _restores_globals = True
    #: A generator that a framework keeps equal on all ranks.
    _synchronized: Any = None
    # These are defaults, since frameworks copy a loader's attributes from one of PyTorch's.
    _blocks: Blocks | None = None
    _tracker: Tracker | None = None
    _iterator: WorkerIterator | None = None  # With `persistent_workers`.
    _loaded: tuple[Mapping[str, Any], Progress | Snapshot] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = _SIGNATURE.bind(self, *args, **kwargs)
        if given.arguments.get("num_workers") == AUTOTUNE:
            given.arguments["num_workers"] = share_of_cores()
        super().__init__(*given.args[1:], **given.kwargs)

    __init__.__signature__ = _SIGNATURE  # type: ignore[attr-defined]  # Lightning rebuilds a loader from it.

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

    def __iter__(self) -> Iterator[Batch]:
        if isinstance(self.dataset, Dataset):
            raise PipelineError("a Feedline Dataset needs no DataLoader. Batch it, and use its to_torch().")
        if state := lightning.withheld_state(self):
            with suppress(PipelineError):  # At an epoch's end, the loader is free to have changed.
                self.load_state_dict(state)
        epoch = lightning.unannounced_epoch()
        return (
            DeferredIterator(self, self._begin) if epoch or (self._loaded and epoch == 0) else self._begin()
        )

    def state_dict(self) -> dict[str, Any]:
        """Say how far the latest iterator has come. After its end, the state resumes as the next epoch."""
        if not getattr(self, "in_order", True):
            raise PipelineError("a DataLoader with in_order=False has no state. Remove that setting.")
        if self._loaded:
            return copy.deepcopy(dict(self._loaded[0]))
        state = states.saved(self, self._tracker.progress() if self._tracker else None)
        return other_ranks.with_their_states(self, state) if lightning.is_saving() else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` go on from a state.

        Args:
            state: What `state_dict` returned, on this rank or on rank 0.
        """
        self._loaded = copy.deepcopy(state), states.loaded(self, state)
        self._iterator = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_blocks": None, "_tracker": None, "_iterator": None}

    def _begin(self) -> LoaderIterator:
        loaded = self._loaded[1] if self._loaded else None
        resumed = loaded if isinstance(loaded, Progress) else None
        if isinstance(loaded, dict):
            generators_of(self).restore(loaded)
        if (epoch := lightning.unannounced_epoch()) is not None and (epoch or resumed):
            is_past = resumed and resumed.finished and resumed.lightning_epoch == epoch
            announce_epoch(self, epoch + bool(is_past))
        iterator = self._resume(resumed) if resumed else None
        self._loaded = None
        return self._next_epoch() if iterator is None else iterator

    def _next_epoch(self) -> LoaderIterator:
        if self._iterator is not None and self._iterator.can_restart:
            self._iterator.restart(self)
            return self._iterator
        return self._new_iterator(None)

    def _new_iterator(self, resumed: Progress | None) -> LoaderIterator:
        if not self.num_workers:
            return TrainerIterator(self, resumed)
        self.check_worker_number_rationality()
        self._blocks = self._blocks or Blocks()
        iterator = WorkerIterator(self, resumed, self._blocks)
        self._iterator = iterator if self.persistent_workers else None
        return iterator

    def _resume(self, resumed: Progress) -> LoaderIterator | None:
        """Return the rest of a state's epoch, or None if the next epoch is due."""
        epochs, is_over = sampler_epochs(self), self._is_over(resumed)
        if resumed.misfit and is_over:
            return None
        if resumed.misfit:
            raise PipelineError(
                f"the state does not fit: {resumed.misfit}, so the rest of the epoch would be other samples. Resume "
                "from an epoch's end, or use to_torch(), whose states fit any number of ranks."
            )
        resumed = states.fitted(self, resumed if resumed.is_own else other_ranks.adapted(self, resumed))
        resumed = replace(resumed, is_over=is_over, must_discard=resumed.must_discard and not is_over)
        # An epoch that is over still decides the state of the sampler, and of workers that persist.
        iterator = self._new_iterator(resumed)
        if not is_over:
            return iterator
        announce_epoch(self, *epochs)
        return None

    def _is_over(self, resumed: Progress) -> bool:
        """Frameworks end an epoch without asking for a batch past its last, so the state cannot always tell."""
        if resumed.finished:
            return True
        epoch = lightning.current_epoch()
        if epoch is not None and resumed.lightning_epoch is not None:
            return epoch != resumed.lightning_epoch or lightning.has_reached_limit(resumed.batches)
        with suppress(TypeError):
            if resumed.batches == len(self) > 0:
                pairs = zip(sampler_epochs(self), resumed.sampler.epochs, strict=True)
                return epoch is not None or any((now or 0) > (then or 0) for now, then in pairs)
        return False
