"""How far a loader's epoch has come, and how to go on from there on another rank or with other workers.

A rank that finds no state of its own goes on from rank 0's position, with its own generators.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from feedline.torch.loader.fetching import Position
from feedline.torch.loader.sampling import ResumableSampler, SamplerPosition, checksums
from feedline.torch.loader.snapshots import GLOBALS, OWN_STATE, Snapshot
from feedline_protocol.generators import global_generators_kept
from feedline_protocol.hashing import mix


@dataclass(frozen=True)
class Progress:
    """How far an epoch has come: all that a resume needs to give the same batches."""

    batches: int
    finished: bool
    sampler: SamplerPosition
    positions: list[Position]
    base_seed: int | None  # If this is None, a new seed is drawn.
    shared_seed: int | None = None  # Only a DataPipe has one.
    workers: int | None = None  # The `num_workers` that the positions belong to.
    next_worker: int = 0
    lightning_epoch: int | None = None
    #: These two serve a rank that loads another rank's state: each generator's checksum before the first epoch,
    #: and the sampler's `reads` in each earlier epoch.
    origin: dict[str, int] = field(default_factory=dict)
    history: list[int] = field(default_factory=list)
    #: The rest is not saved, but worked out as a state is loaded.
    trainer_generators: Snapshot = field(default_factory=dict)
    is_own_rank: bool = True
    is_migrated: bool = False  # Whether the state is of version 1.
    is_over: bool = False
    must_discard: bool = False  # Whether the dataset must be read again up to `batches`.
    mismatch: str | None = None  # Why the rest of the epoch cannot be read.


def fit_to_loader(loader: Any, progress: Progress) -> Progress:
    """Fit a progress to this rank, and give each of the loader's workers a position."""
    if not progress.is_own_rank:
        progress = _for_this_rank(loader, progress)
    if progress.workers == loader.num_workers and progress.positions:
        return progress
    copies = max(1, loader.num_workers)
    if isinstance(loader.dataset, IterableDataset):  # Loading has checked its number of workers.
        return replace(progress, positions=progress.positions or [Position()] * copies)
    first = progress.positions[0].now if progress.positions else {}
    position = Position({OWN_STATE: first[OWN_STATE]} if OWN_STATE in first else {})
    # With their first seeds, workers would draw again what they drew for the epoch's first batches.
    seed = progress.base_seed and mix(progress.base_seed, progress.batches) >> 1
    return replace(
        progress, positions=[position] * copies, base_seed=seed, next_worker=progress.batches % copies
    )


def _for_this_rank(loader: Any, theirs: Progress) -> Progress:
    """Turn another rank's progress into this one's. Keep only the generators that both ranks seeded alike."""
    sampler = ResumableSampler(loader)
    origin = checksums(sampler.generators.snapshot())
    common = {name for name in origin if origin[name] == theirs.origin.get(name)}
    common.update(sampler.generators.names_of(loader._synchronized))
    has_own = origin.keys() - common - set(GLOBALS)
    kept_seed = _repeat_earlier_epochs(loader, sampler, theirs.history) if has_own else None
    start = {name: state for name, state in theirs.sampler.start.items() if name in common}
    is_seed_common = ("torch" if loader.generator is None else "generator") in common
    return replace(
        theirs,
        base_seed=theirs.base_seed if is_seed_common else kept_seed,
        workers=None,
        next_worker=0,
        origin=origin,
        sampler=replace(theirs.sampler, start=start, now=None, pending=None),
        positions=[],
        trainer_generators={
            name: state for name, state in theirs.trainer_generators.items() if name in common
        },
        must_discard=isinstance(loader.dataset, IterableDataset),
    )


def _repeat_earlier_epochs(loader: Any, sampler: ResumableSampler, history: list[int]) -> int | None:
    """Advance this rank's generators as the earlier epochs did. Return the base seed if workers persist."""
    base_seed = None
    with global_generators_kept():
        for reads in history:
            # PyTorch starts the sampler before it draws a base seed, and again if there are workers.
            if base_seed is None or not loader.persistent_workers:
                iter(sampler)
                base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
            if loader.num_workers:
                iter(sampler)
            sampler.skip(reads)
    return base_seed if loader.persistent_workers else None
