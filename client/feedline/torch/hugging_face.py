"""Using Feedline's DataLoader under Accelerate and Hugging Face's Trainer, which both build PyTorch's."""

import json
from pathlib import Path
from typing import Any

import torch

from feedline.adapters.torch_dataset import Tensors
from feedline.torch.loader.data_loader import DataLoader
from feedline_protocol.errors import PipelineError

_STATE_FILE = "feedline_state.json"


class _StatefulLoader(DataLoader[Any]):
    _restores_globals = False  # Accelerate takes each state a step early, and restores them itself.

    @property
    def dl_state_dict(self) -> dict[str, Any]:
        """The state that Accelerate's wrapper returns until its first batch."""
        return self.state_dict()


class _StatelessLoader(DataLoader[Any]):
    @property
    def state_dict(self) -> Any:
        """Hide the method, since Accelerate's wrapper would call it at every batch."""
        raise AttributeError("state_dict")


def _replace_inner_loader(prepared: Any, kind: type[DataLoader[Any]] = _StatelessLoader) -> Any:
    """Change the class of the loader inside Accelerate's wrapper, which keeps its sharding and device placement."""
    if "base_dataloader" not in vars(prepared):
        raise PipelineError(
            f"Accelerate made a {type(prepared).__name__}, which Feedline cannot load for. Use ds.to_torch()."
        )
    inner: Any = object.__new__(kind)
    vars(inner).update(vars(prepared.base_dataloader))
    prepared.base_dataloader = inner
    return prepared


def prepare(accelerator: Any, loader: Any) -> Any:
    """Prepare a loader as `accelerator.prepare(loader)` does, but leave the loading to Feedline.

    The result has Accelerate's sharding and device placement, and `register_for_checkpointing` takes it.

    Args:
        accelerator: An `accelerate.Accelerator`.
        loader: A DataLoader, or the `to_torch()` of a pipeline, which is returned unchanged.
    """
    from accelerate.utils import synchronize_rng_states

    if isinstance(loader, Tensors):
        return loader
    plain = object.__new__(torch.utils.data.DataLoader)  # Feedline's class would warn of being replaced.
    vars(plain).update(vars(loader))
    kind = _StatefulLoader if loader.in_order else _StatelessLoader
    prepared = _replace_inner_loader(accelerator.prepare(plain), kind)
    prepared.base_dataloader.options = getattr(loader, "options", DataLoader.options)
    # A state that is taken before the first epoch fixes its order, so the ranks must agree by then.
    if kinds := vars(prepared).get("rng_types"):
        prepared.base_dataloader._synchronized = prepared.synchronized_generator
        synchronize_rng_states(kinds, prepared.synchronized_generator)
    return prepared


class TrainerMixin:
    """Makes Hugging Face's Trainer load with Feedline.

    List it first among the bases: `class Trainer(fl.torch.TrainerMixin, transformers.Trainer)`. A dataset may
    be any that the Trainer takes, or the `to_torch()` of a pipeline that is distributed and batched.
    """

    args: Any
    train_dataset: Any

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, Tensors):
            return dataset
        return _replace_inner_loader(_super(self)._get_dataloader(dataset, *args, **kwargs))

    def get_resumed_dataloader(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Return `loader` without the batches that were used. The Trainer calls this with its `args` and `kwargs`."""
        if isinstance(loader, Tensors):  # `_load_optimizer_and_scheduler` has resumed it.
            return loader
        return _replace_inner_loader(_super(self).get_resumed_dataloader(loader, *args, **kwargs))

    def _keeps_state(self) -> bool:
        return isinstance(self.train_dataset, Tensors) and not self.args.ignore_data_skip

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        _super(self)._save_optimizer_and_scheduler(output_dir)
        if self._keeps_state() and self.args.should_save:
            Path(output_dir, _STATE_FILE).write_text(json.dumps(self.train_dataset.state_dict()))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        _super(self)._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or not self._keeps_state():
            return
        if not (path := Path(checkpoint, _STATE_FILE)).exists():
            raise PipelineError(
                f"{checkpoint} has no {_STATE_FILE}, so the dataset cannot go on from it. "
                "Set ignore_data_skip=True to start its epoch anew."
            )
        self.train_dataset.load_state_dict(json.loads(path.read_text()))


def _super(trainer: TrainerMixin) -> Any:
    """Return the Trainer's own methods, which the type checker cannot see."""
    return super(TrainerMixin, trainer)
