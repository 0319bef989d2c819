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
from feedline.torch.loader import states
from feedline.torch.loader.iterators import DeferredIterator, LoaderIterator, TrainerIterator, WorkerIterator
from feedline.torch.loader.progress import Progress, fit_to_loader
from feedline.torch.loader.sampling import epochs_of, generators_of, samplers, set_epochs
from feedline.torch.loader.snapshots import Snapshot
from feedline.torch.loader.tracking import Tracker
from feedline.torch.loader.transport import Blocks
from feedline_engine.plan import AUTOTUNE
from feedline_engine.process.machine import cpu_quota
from feedline_protocol.errors import PipelineError

# Slurm writes "4(x2),3" for two nodes of four tasks and one of three.
_RANKS_ON_NODE = (
    *("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    "SLURM_STEP_TASKS_PER_NODE",
)


def _share_of_cores() -> int:
    """Divide the job's cores on this machine among its ranks here."""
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
    """PyTorch's DataLoader, with reused shared memory, recovery from dead workers, and `state_dict`.

    It starts the processes that PyTorch would, and gives the same batches bit for bit, random augmentations
    included. It needs no daemon. Each argument means what it means in PyTorch.

    Args:
        dataset: A map-style or iterable PyTorch dataset.
        batch_size: Samples in a batch. None gives single samples.
        shuffle: Whether to read each epoch in a new random order.
        sampler: Gives the indices of samples, in place of `shuffle`.
        batch_sampler: Gives the indices of whole batches, in place of `batch_size` and `sampler`.
        num_workers: Worker processes. 0 loads in the trainer, and `fl.AUTOTUNE` takes this rank's share of the cores.
        collate_fn: Makes a batch from a list of samples. Its result arrives with its classes and strides.
        pin_memory: Whether to copy each batch into pinned memory.
        drop_last: Whether to drop a last, short batch.
        timeout: Seconds after which a worker is replaced. A batch that times out twice is an error. 0 is no limit.
        worker_init_fn: Is called with its worker's number in each new process.
        multiprocessing_context: How workers are started, such as "fork" or "spawn".
        generator: The `torch.Generator` that draws the order and the workers' seeds.
        prefetch_factor: Batches that each worker is asked for ahead. The default is 2.
        persistent_workers: Whether to keep the workers from one epoch to the next.
        pin_memory_device: Deprecated in PyTorch.
        in_order: Whether batches arrive in the sampler's order. A loader with False has no state.

    Attributes:
        options: Assign an `fl.Options` to set `hang_warning`, `element_timeout` or `worker_env`.

    Examples:
        >>> loader, resumed = (fl.torch.DataLoader(range(6), batch_size=2) for _ in range(2))
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
    """

    options = Options()
    #: Whether resuming puts the trainer's global generators back as they were when the state was taken.
    _restores_globals = True
    #: A generator that a framework keeps equal on all ranks.
    _synchronized: Any = None
    # These have defaults on the class, since `hugging_face` builds a loader without calling `__init__`.
    _blocks: Blocks | None = None
    _tracker: Tracker | None = None
    _iterator: WorkerIterator | None = None  # It is kept only with `persistent_workers`.
    _loaded: tuple[Mapping[str, Any], Progress | Snapshot] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = _SIGNATURE.bind(self, *args, **kwargs)
        if given.arguments.get("num_workers") == AUTOTUNE:
            given.arguments["num_workers"] = _share_of_cores()
        super().__init__(*given.args[1:], **given.kwargs)

    __init__.__signature__ = _SIGNATURE  # type: ignore[attr-defined]  # Lightning rebuilds a loader from it.

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Warn, since Accelerate reads this just before it builds PyTorch's DataLoader in place of this one."""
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
            with suppress(PipelineError):  # Between two epochs, the user may have changed the loader.
                self.load_state_dict(state)
        epoch = lightning.unannounced_epoch()
        is_deferred = epoch or (self._loaded and epoch == 0)
        return DeferredIterator(self, self._begin) if is_deferred else self._begin()

    def state_dict(self) -> dict[str, Any]:
        """Return how far the latest iterator has come. Once that has ended, the state resumes as the next epoch.

        JSON can hold the state if it can hold the indices, and what the dataset's or sampler's `state_dict` returns.
        """
        if not getattr(self, "in_order", True):
            raise PipelineError("a DataLoader with in_order=False has no state. Remove that setting.")
        if self._loaded:
            return copy.deepcopy(dict(self._loaded[0]))
        state = states.save(self, self._tracker.progress() if self._tracker else None)
        return states.gather_ranks(self, state) if lightning.is_saving() else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` go on from a state, with the same batches and random draws.

        Args:
            state: What `state_dict` returned, on this rank or on rank 0.

        Raises:
            PipelineError: The state is damaged, or is of a loader with other batches.
        """
        self._loaded = copy.deepcopy(state), states.load(self, state)
        self._iterator = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_blocks": None, "_tracker": None, "_iterator": None}

    def _begin(self) -> LoaderIterator:
        loaded = self._loaded[1] if self._loaded else None
        resumed = loaded if isinstance(loaded, Progress) else None
        if isinstance(loaded, dict):  # A state from before the first epoch holds only generators.
            generators_of(self).restore(loaded)
        epoch = lightning.unannounced_epoch()
        if epoch is not None and (epoch or resumed):
            if resumed and resumed.finished and resumed.lightning_epoch == epoch:
                epoch += 1  # Lightning still counts the epoch that the state has finished.
            chain = samplers(self)
            set_epochs(chain, [epoch] * len(chain))
        iterator = self._resume(resumed) if resumed else None
        self._loaded = None
        if iterator is not None:
            return iterator
        if self._iterator is not None and self._iterator.can_restart():
            self._iterator.restart(self)
            return self._iterator
        return self._get_iterator()

    def _get_iterator(self, resumed: Progress | None = None) -> LoaderIterator:
        """Make a new iterator. This overrides PyTorch's method, which some subclasses call."""
        if not self.num_workers:
            return TrainerIterator(self, resumed)
        self.check_worker_number_rationality()
        if not (self._blocks and self._blocks.alive):
            self._blocks = Blocks()
        iterator = WorkerIterator(self, resumed)
        self._iterator = iterator if self.persistent_workers else None
        return iterator

    def _resume(self, resumed: Progress) -> LoaderIterator | None:
        """Return the rest of a state's epoch, or None if the next epoch is due."""
        epochs, is_over = epochs_of(samplers(self)), self._is_over(resumed)
        if resumed.mismatch and is_over:
            return None
        if resumed.mismatch:
            raise PipelineError(
                f"the state does not fit: {resumed.mismatch}, so the rest of the epoch would be other samples. Resume "
                "from an epoch's end, or use to_torch(), whose states fit any number of ranks."
            )
        resumed = fit_to_loader(self, resumed)
        resumed = replace(resumed, is_over=is_over, must_discard=resumed.must_discard and not is_over)
        # An epoch that is over still decides the state of the sampler, and of workers that persist.
        iterator = self._get_iterator(resumed)
        if not is_over:
            return iterator
        set_epochs(samplers(self), epochs)
        return None

    def _is_over(self, resumed: Progress) -> bool:
        """Whether a state's epoch is over. A framework may end one before its iterator raises StopIteration."""
        if resumed.finished:
            return True
        epoch = lightning.current_epoch()
        if epoch is not None and resumed.lightning_epoch is not None:
            return epoch != resumed.lightning_epoch or lightning.has_reached_limit(resumed.batches)
        with suppress(TypeError):
            if resumed.batches == len(self) > 0:
                pairs = zip(epochs_of(samplers(self)), resumed.sampler.epochs, strict=True)
                return epoch is not None or any((now or 0) > (then or 0) for now, then in pairs)
        return False
