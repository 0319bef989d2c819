"""Accelerate and Hugging Face's Trainer build PyTorch's DataLoader for themselves. These put Feedline's back."""

import json
from pathlib import Path
from typing import Any

import torch

from feedline.adapters.torch_dataset import Tensors
from feedline.torch.loader import DataLoader
from feedline_protocol.errors import PipelineError

_STATE_FILE = "feedline_state.json"


class _Inner(DataLoader[Any]):
    _restores_globals = False  # Accelerate takes each state a step early, and restores them itself.

    @property
    def dl_state_dict(self) -> dict[str, Any]:
        """Accelerate's wrapper looks here until its first batch."""
        return self.state_dict()


class _Stateless(DataLoader[Any]):
    @property
    def state_dict(self) -> Any:
        """Accelerate's wrapper takes a state at every batch from a loader that has this."""
        raise AttributeError("state_dict")


def _loaded_by_feedline(prepared: Any, kind: type[DataLoader[Any]]) -> Any:
    """The wrapper keeps its sharding, device placement and bookkeeping. Only the loader inside it changes."""
    if "base_dataloader" not in vars(prepared):
        raise PipelineError(
            f"Accelerate made a {type(prepared).__name__}, which Feedline cannot load for. Use ds.to_torch()."
        )
    inner: Any = object.__new__(kind)
    vars(inner).update(vars(prepared.base_dataloader))
    prepared.base_dataloader = inner
    return prepared


def prepare(accelerator: Any, loader: Any) -> Any:
    """Like `accelerator.prepare(loader)`, but Feedline does the loading."""
    from accelerate.utils import synchronize_rng_states

    if isinstance(loader, Tensors):
        return loader
    plain = object.__new__(torch.utils.data.DataLoader)  # Feedline's own would warn that it is being replaced
    vars(plain).update(vars(loader))
    prepared = _loaded_by_feedline(accelerator.prepare(plain), _Inner if loader.in_order else _Stateless)
    prepared.base_dataloader.options = getattr(loader, "options", DataLoader.options)
    # A state that is taken before the first epoch fixes its order, so the ranks must agree by then.
    if kinds := vars(prepared).get("rng_types"):
        prepared.base_dataloader._synchronized = prepared.synchronized_generator
        synchronize_rng_states(kinds, prepared.synchronized_generator)
    return prepared


class TrainerMixin:
    """Put it before Hugging Face's Trainer among a class's bases, and Feedline does that trainer's loading.

    A dataset may be any that the Trainer takes, or the `to_torch()` of a pipeline that is distributed and batched.
    """

    args: Any
    train_dataset: Any

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, Tensors):
            return dataset
        return _loaded_by_feedline(_rest(self)._get_dataloader(dataset, *args, **kwargs), _Stateless)

    def get_resumed_dataloader(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(loader, Tensors):  # its state has been loaded
            return loader
        return _loaded_by_feedline(_rest(self).get_resumed_dataloader(loader, *args, **kwargs), _Stateless)

    def _keeps_state(self) -> bool:
        return isinstance(self.train_dataset, Tensors) and not self.args.ignore_data_skip

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        _rest(self)._save_optimizer_and_scheduler(output_dir)
        if self._keeps_state() and self.args.should_save:
            Path(output_dir, _STATE_FILE).write_text(json.dumps(self.train_dataset.state_dict()))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        _rest(self)._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or not self._keeps_state():
            return
        if not (path := Path(checkpoint, _STATE_FILE)).exists():
            raise PipelineError(
                f"{checkpoint} has no {_STATE_FILE}, so the dataset cannot go on from it. "
                "Set ignore_data_skip=True to start its epoch anew."
            )
        self.train_dataset.load_state_dict(json.loads(path.read_text()))


def _rest(trainer: TrainerMixin) -> Any:
    return super(TrainerMixin, trainer)
