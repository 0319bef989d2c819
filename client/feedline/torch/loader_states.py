"""A DataLoader's state: how far its epoch has come, and what its sampler needs to give the same order again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from feedline.torch.generators import GLOBALS, Generator, of_torch
from feedline_protocol.errors import PipelineError
from feedline_protocol.functions.generators import global_generators_kept
from feedline_protocol.plain import from_plain, to_plain

VERSION = 1

_FIELDS = {
    "epoch": int,
    "batches": int,
    "finished": bool,
    "base_seed": int,
    "loader": dict,
    "beginning": dict,
}


@dataclass
class Progress:
    epoch: int
    base_seed: int
    beginning: dict[str, Any]
    batches: int = 0
    finished: bool = False


def checked(state: Any, loader: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping) or "feedline_loader_state" not in state:
        raise PipelineError(
            f"load_state_dict takes what a DataLoader's state_dict() returned, not {state!r:.120}."
        )
    if state["feedline_loader_state"] != VERSION:
        raise PipelineError(
            f"the state has version {state['feedline_loader_state']!r:.20}, and this release reads version "
            f"{VERSION}. Upgrade Feedline."
        )
    for name, kind in _FIELDS.items():
        if type(state.get(name)) is not kind:
            raise PipelineError(f"the state is damaged: its {name!r} is {state.get(name)!r:.80}.")
    if state["loader"] != (own := outline(loader)):
        raise PipelineError(
            f"the state is of another DataLoader: that had {state['loader']}, and this has {own}. "
            "Undo the change, or start the epoch anew."
        )
    return dict(state)


def outline(loader: Any) -> dict[str, Any]:
    """What decides which samples each batch has."""
    found = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return found | {"num_workers": max(1, loader.num_workers)}
    length = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    return found | {"length": length, "samplers": [type(sampler).__name__ for sampler in samplers(loader)]}


def samplers(loader: Any) -> list[Any]:
    """The loader's index sampler, and those that it wraps."""
    chain = [loader._index_sampler]
    while (inner := getattr(chain[-1], "sampler", getattr(chain[-1], "batch_sampler", None))) is not None:
        if any(inner is seen for seen in chain):
            break
        chain.append(inner)
    return chain


def _own_generators(loader: Any) -> list[Generator]:
    held = (getattr(holder, "generator", None) for holder in (loader, *samplers(loader)))
    return [of_torch(generator) for generator in held if isinstance(generator, torch.Generator)]


def beginning(loader: Any) -> dict[str, Any]:
    """Taken just before the sampler starts."""
    return {
        "globals": [generator.state() for generator in GLOBALS],
        "generators": [generator.state() for generator in _own_generators(loader)],
        "epochs": sampler_epochs(loader),
        "samplers": [each.state_dict() if hasattr(each, "state_dict") else None for each in samplers(loader)],
    }


def sampler_epochs(loader: Any) -> list[int | None]:
    epochs = (
        getattr(each, "epoch", None) if hasattr(each, "set_epoch") else None for each in samplers(loader)
    )
    return [epoch if type(epoch) is int else None for epoch in epochs]


def saved(begun: dict[str, Any]) -> dict[str, Any]:
    """A sampler's own state is kept as it is: it may hold tensors."""
    return {name: value if name == "samplers" else to_plain(value) for name, value in begun.items()}


def loaded(plain: dict[str, Any]) -> dict[str, Any]:
    return {name: value if name == "samplers" else from_plain(value) for name, value in plain.items()}


@contextmanager
def as_it_began(loader: Any, begun: dict[str, Any]) -> Iterator[None]:
    """Wind the sampler back. The trainer's global generators are put back afterwards."""
    for sampler, epoch, state in zip(samplers(loader), begun["epochs"], begun["samplers"], strict=True):
        if epoch is not None:
            sampler.set_epoch(epoch)
        if state is not None:
            sampler.load_state_dict(state)
    for generator, state in zip(_own_generators(loader), begun["generators"], strict=False):
        generator.restore(state)
    with global_generators_kept():
        for generator, state in zip(GLOBALS, begun["globals"], strict=True):
            generator.restore(state)
        yield
