"""What `Dataset.to_torch()` returns."""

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
    """A Dataset whose arrays arrive as tensors. Use it in place of a DataLoader: each `iter` is the next epoch."""

    def __init__(self, pipeline: _Pipeline) -> None:
        self._pipeline = pipeline
        self._latest: _Reading | None = None
        self._resuming: dict[str, Any] | None = None
        self._chosen: int | None = None  # by set_epoch, for the next reading

    def __len__(self) -> int:
        return len(self._pipeline)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "TensorIterator":
        if get_worker_info() is not None or is_inside_pipeline():
            raise PipelineError(
                "to_torch() is being read in a DataLoader's worker, where each worker would give every sample, and "
                "each epoch would be the first. Use "
                "to_torch() in place of the DataLoader, or give that num_workers=0 and batch_size=None."
            )
        return TensorIterator(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter` read this epoch. A state that was loaded is kept if it is of this epoch."""
        self._pipeline.set_epoch(epoch)
        self._chosen = checks.integer(epoch, "epoch", 0)

    @property
    def sampler(self) -> Self:
        """Lightning announces each epoch to a loader's sampler."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """Say how far the latest iterator has come, in values that JSON can hold."""
        if self._resuming:
            return checked(self._resuming)
        if self._latest:
            return self._latest.state()
        with self._pipeline.iterator(self._pipeline._upcoming_epoch) as unread:
            return with_checksum(unread.state_dict() | {"finished": False})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` go on from a state. Once its iterator had ended, that is the next epoch."""
        found = with_checksum({"finished": False} | checked(state))
        if type(found["finished"]) is not bool:
            raise damaged(f"it has finished={found['finished']!r:.40}")
        self._resuming, self._chosen = found, None

    def _begin(self) -> "_Reading":
        state, pipeline, epoch = self._resuming, self._pipeline, lightning.unannounced_epoch()
        # After a checkpoint of an epoch's last step, Lightning keeps this iterator for the epoch that follows.
        if epoch is not None and not (state and state["finished"] and state["epoch"] == epoch):
            self.set_epoch(epoch)
        chosen = self._chosen
        if state is None:
            self._latest = _Reading(pipeline.iterator())
        elif chosen == state["epoch"] or (chosen is None and not state["finished"]):
            self._latest = _Reading(pipeline.iterator(state=state))
        else:
            pipeline.iterator(state=state).close()  # it checks the pipeline, and restores drawn seeds
            pipeline.set_epoch(state["epoch"] + 1 if chosen is None else chosen)
            self._latest = _Reading(pipeline.iterator())
        self._resuming = self._chosen = None
        return self._latest

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def __repr__(self) -> str:
        return f"{self._pipeline!r}.to_torch()"


class _Reading:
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
        self._reading: _Reading | None = None
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        self._reading = self._reading or self._tensors._begin()
        for batch in self._reading.iterator:
            try:
                return map_arrays(as_tensor, batch)
            except (KeyboardInterrupt, SystemExit):
                self._reading.iterator._put_back(batch)
                raise
        self._reading.ended = True
        raise StopIteration

    def stats(self) -> dict[str, Any]:
        return self._reading.iterator.stats() if self._reading else {}

    def close(self) -> None:
        self._closed = True
        if self._reading:
            self._reading.iterator.close()

    __del__ = close  # the dataset keeps the reading for its state, which must not keep the job running
