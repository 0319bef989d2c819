"""Reading a DataLoader state of version 1, which knew only where its epoch began and how many batches had gone."""

import pickle
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from feedline.torch.loader.generators import GLOBALS, Snapshot, encoded
from feedline.torch.loader.progress import OWN_STATE, Position, Progress, SamplerPosition
from feedline.torch.loader.sampling import generators_of, samplers
from feedline_protocol.functions import generators
from feedline_protocol.plain import from_plain

_ALL = 1 << 62


def progress_of(loader: Any, state: Mapping[str, Any]) -> Progress:
    begun, batches, base_seed = state["beginning"], int(state["batches"]), int(state["base_seed"])
    is_iterable, count = isinstance(loader.dataset, IterableDataset), max(1, loader.num_workers)
    positions = []
    if is_iterable:
        base_seed += state["epoch"] * count * loader.persistent_workers
        positions = [Position(seeded=_seeded(base_seed + number)) for number in range(count)]
    # A sampler with a generator of its own must be left as the end of that epoch left it.
    passed = _ALL if state["finished"] and begun["generators"] else batches
    sampler = SamplerPosition(_start(loader, begun), from_plain(begun["epochs"]), passed, False, None, None)
    return Progress(
        batches=batches if is_iterable else passed,
        finished=bool(state["finished"]),
        base_seed=base_seed,
        shared_seed=None,
        workers=None,
        next_worker=0,
        lightning_epoch=None,
        origin={},
        history=[],
        sampler=sampler,
        positions=positions,
        is_migrated=True,
        must_discard=is_iterable,
    )


def _start(loader: Any, begun: Mapping[str, Any]) -> Snapshot:
    python, (name, key, place, has_gauss, gauss), torchs = from_plain(begun["globals"])
    numpy = np.random.RandomState()
    numpy.set_state((name, np.frombuffer(key, np.uint32), place, has_gauss, gauss))
    start = dict(zip(GLOBALS, map(encoded, (python, generators.state_of(numpy), torchs)), strict=True))
    held = [getattr(holder, "generator", None) for holder in (loader, *samplers(loader))]
    own, found = [each for each in held if isinstance(each, torch.Generator)], generators_of(loader)
    for generator, data in zip(own, from_plain(begun["generators"]), strict=False):
        start |= dict.fromkeys(found.names_of(generator), encoded(data))
    own_states = {number: each for number, each in enumerate(begun["samplers"]) if each is not None}
    return start | {OWN_STATE: pickle.dumps(own_states)}


def _seeded(seed: int) -> Snapshot:
    """The global generators as version 1 seeded them for one copy of an IterableDataset."""
    numpy = np.random.RandomState([seed >> 32, seed & 0xFFFFFFFF] if seed >> 32 else seed)
    fresh = random.Random(seed), numpy, torch.Generator().manual_seed(seed)
    return {name: encoded(generators.state_of(each)) for name, each in zip(GLOBALS, fresh, strict=True)}
