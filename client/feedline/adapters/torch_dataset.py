"""`Tensors`, which `Dataset.to_torch()` returns: a pipeline with the interface of a stateful PyTorch loader."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

from torch.utils.data import IterableDataset, get_worker_info

from feedline import checks
from feedline.adapters import lightning
from feedline.checkpoint.states import checked, damaged, with_checksum
from feedline.devices.copiers import as_tensor, map_arrays
from feedline.iteration.iterator import Iterator
from feedline_engine.runtime import is_inside_pipeline
from feedline_protocol.errors import PipelineError


class _Pipeline(Protocol):
    """The part of a Dataset that this module needs."""

    @property
    def _upcoming_epoch(self) -> int: ...

    def __len__(self) -> int: ...

    def set_epoch(self, epoch: int) -> None: ...

    def iterator(self, epoch: int | None = None, state: Mapping[str, Any] | None = None) -> Iterator: ...


class Tensors(IterableDataset):  # type: ignore[misc]
    """A pipeline whose arrays arrive as tensors. `Dataset.to_torch()` makes one, to use in place of a DataLoader.

    Numeric arrays become tensors over the same shared memory, with no copy. Text, bytes and other objects stay
    as they are. Each `iter` reads the next epoch, from its first `next` on. `len` counts this rank's elements,
    and raises a `TypeError` if their number is unknown or endless.

    Examples:
        >>> list(Dataset.range(4).batch(2).to_torch())
        [tensor([0, 1]), tensor([2, 3])]
    """

    def __init__(self, pipeline: _Pipeline) -> None:
        self._pipeline = pipeline
        self._latest: _Epoch | None = None
        self._resuming: dict[str, Any] | None = None
        self._chosen: int | None = None  # The epoch that `set_epoch` chose for the next `iter`.

    def __len__(self) -> int:
        return len(self._pipeline)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "TensorIterator":
        if get_worker_info() is not None or is_inside_pipeline():
            raise PipelineError(
                "to_torch() is being read in a DataLoader's worker, where each worker would give every sample, and "
                "each epoch would be the first. Use to_torch() in place of the DataLoader, or give that "
                "num_workers=0 and batch_size=None."
            )
        return TensorIterator(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter` read this epoch. A loaded state is kept if it is of this epoch, and dropped if not.

        Args:
            epoch: The epoch's number, from 0.
        """
        self._pipeline.set_epoch(epoch)
        self._chosen = checks.integer(epoch, "epoch", 0)

    @property
    def sampler(self) -> Self:
        """This object itself, since Lightning calls `set_epoch` on a loader's sampler."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """Return how far the latest iterator has come, in values that JSON can hold."""
        if self._resuming:
            return checked(self._resuming)
        if self._latest:
            return self._latest.state()
        with self._pipeline.iterator(self._pipeline._upcoming_epoch) as unread:
            return with_checksum(unread.state_dict() | {"finished": False})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` go on from a state.

        If the state's iterator had ended, `iter` reads the next epoch, unless `set_epoch` names the state's own.

        Args:
            state: What `state_dict` returned.
        """
        found = with_checksum({"finished": False} | checked(state))
        if type(found["finished"]) is not bool:
            raise damaged(f"it has finished={found['finished']!r:.40}")
        self._resuming, self._chosen = found, None

    def _begin(self) -> "_Epoch":
        state, pipeline = self._resuming, self._pipeline
        epoch = lightning.unannounced_epoch()
        # After a checkpoint of an epoch's last step, Lightning keeps this iterator for the epoch that follows.
        if epoch is not None and not (state and state["finished"] and state["epoch"] == epoch):
            self.set_epoch(epoch)
        chosen = self._chosen
        if state and chosen != state["epoch"] and (chosen is not None or state["finished"]):
            pipeline.iterator(state=state).close()  # This checks the pipeline, and restores its drawn seeds.
            pipeline.set_epoch(state["epoch"] + 1 if chosen is None else chosen)
            state = None
        self._latest = _Epoch(pipeline.iterator(state=state))
        self._resuming = self._chosen = None
        return self._latest

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def __repr__(self) -> str:
        return f"{self._pipeline!r}.to_torch()"


class _Epoch:
    def __init__(self, iterator: Iterator) -> None:
        self.iterator = iterator
        self.ended = False
        self._unused = lightning.unused_batches()

    def state(self) -> dict[str, Any]:
        unused = 0 if self.ended else self._unused()
        return with_checksum(self.iterator._state_before(unused) | {"finished": self.ended})


class TensorIterator:
    """One epoch. It starts at the first `next`, since Lightning calls `set_epoch` after `iter` when it resumes."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._epoch: _Epoch | None = None
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        self._epoch = self._epoch or self._tensors._begin()
        for batch in self._epoch.iterator:
            try:
                return map_arrays(as_tensor, batch)
            except (KeyboardInterrupt, SystemExit):
                self._epoch.iterator._put_back(batch)
                raise
        self._epoch.ended = True
        raise StopIteration

    def stats(self) -> dict[str, Any]:
        return self._epoch.iterator.stats() if self._epoch else {}

    def close(self) -> None:
        self._closed = True
        if self._epoch:
            self._epoch.iterator.close()

    __del__ = close  # `Tensors` keeps the epoch for its state, and that must not keep the job running.
