"""A loader's progress as a dict to save, and back from every version of it."""

import pickle
import random
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from feedline import ranks
from feedline.checkpoint.states import checksum_of
from feedline.torch.loader.generators import GLOBALS, Snapshot, encoded
from feedline.torch.loader.progress import OWN_STATE, Position, Progress, SamplerPosition
from feedline.torch.loader.sampling import generators_of, samplers
from feedline_protocol import generators
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import mix
from feedline_protocol.plain import from_plain, to_plain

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


VERSION = 2
_MARKER = "feedline_loader_state"
_CHECKED = (_MARKER, "loader", "rank", "world_size", "length", "progress", "generators")
#: In rank 0's state, the states of the other ranks, if they were gathered.
OTHER_RANKS = "other_ranks"


def saved(loader: Any, progress: Progress | None) -> dict[str, Any]:
    """`progress` is None before the first epoch."""
    writer, (rank, size) = _Writer(), rank_and_size()
    state = {
        _MARKER: VERSION,
        "loader": outline(loader),
        "rank": rank,
        "world_size": size,
        "length": _length(loader),
    }
    state["progress"] = progress and writer.progress(progress)
    state["generators"] = {} if progress else writer.snapshot(generators_of(loader).snapshot())
    return state | {"checksum": checksum_of(state), "own": writer.own}


def loaded(loader: Any, state: Any) -> Progress | Snapshot:
    """Check a state, and return this rank's progress in it. Before the first epoch, that is only generators."""
    if not isinstance(state, Mapping) or _MARKER not in state:
        raise PipelineError(
            f"load_state_dict takes what a DataLoader's state_dict() returned, not {state!r:.120}."
        )
    if state[_MARKER] not in (1, VERSION):
        raise PipelineError(
            f"the state has version {state[_MARKER]!r:.20}, and this release reads versions up to {VERSION}. "
            "Upgrade Feedline."
        )
    try:
        progress = _of_version_2(loader, state) if state[_MARKER] == VERSION else progress_of(loader, state)
        if state["loader"] != (own := outline(loader)):
            raise PipelineError(
                f"the state is of another DataLoader: that had {state['loader']}, and this has {own}. "
                "Undo the change, or start the epoch anew."
            )
    except PipelineError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(repr(error)) from error
    return progress


def fitted(loader: Any, progress: Progress) -> Progress:
    """Give each of the loader's workers a position, if the state has them for other workers or has none."""
    count = max(1, loader.num_workers)
    if progress.workers == loader.num_workers and progress.positions:
        return progress
    if isinstance(
        loader.dataset, IterableDataset
    ):  # Its batches depend on the number of workers, which is equal.
        return replace(progress, positions=progress.positions or [Position()] * count)
    own = {
        name: state
        for each in progress.positions[:1]
        for name, state in each.now.items()
        if name == OWN_STATE
    }
    # With their first seeds, workers would draw again what they drew for the epoch's first batches.
    seed = progress.base_seed and mix(progress.base_seed, progress.batches) >> 1
    return replace(
        progress, positions=[Position(own)] * count, base_seed=seed, next_worker=progress.batches % count
    )


def outline(loader: Any) -> dict[str, Any]:
    """What decides which samples each batch has."""
    found = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if isinstance(loader.dataset, IterableDataset):
        return found | {"num_workers": max(1, loader.num_workers)}
    length = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    return found | {"length": length, "samplers": [type(sampler).__name__ for sampler in samplers(loader)]}


def rank_and_size() -> tuple[int, int]:
    with suppress(PipelineError):  # A loader does not depend on a launcher's variables being complete.
        return ranks.detect()
    return 0, 1


def _length(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return None if isinstance(loader.dataset, IterableDataset) else len(loader)
    return None


def _of_version_2(loader: Any, state: Mapping[str, Any]) -> Progress | Snapshot:
    rank, size = rank_and_size()
    if size == state["world_size"] and rank != state["rank"]:
        state = state.get(OTHER_RANKS, {}).get(str(rank), state)
    # A framework may add keys of its own, as Accelerate does.
    if state["checksum"] != checksum_of({name: state[name] for name in _CHECKED}):
        raise _damaged("its checksum does not match")
    if state["progress"] is None:
        return _Reader([]).snapshot(state["generators"]) if rank == state["rank"] else {}
    progress = _Reader(state["own"]).progress(state["progress"])
    misfit = None
    if size != state["world_size"] and (state["length"] is None or state["length"] != _length(loader)):
        misfit = f"it was taken within an epoch on {state['world_size']} ranks, and now there are {size}"
    return replace(progress, is_own=rank == state["rank"], misfit=misfit)


def _damaged(how: str) -> PipelineError:
    return PipelineError(f"the state is damaged: {how}. Give it as state_dict() returned it.")


class _Writer:
    """Makes values that JSON can hold. What the user's objects gave is kept as it is, in `own`."""

    def __init__(self) -> None:
        self.own: list[Any] = []

    def progress(self, progress: Progress) -> dict[str, Any]:
        sampler = vars(progress.sampler) | {
            name: self.snapshot(getattr(progress.sampler, name)) for name in ("start", "now")
        }
        fields = {name: getattr(progress, name) for name in Progress.SAVED}
        return fields | {
            "sampler": sampler | {"pending": self._indices(progress.sampler.pending or [])},
            "positions": [
                vars(each) | {name: self.snapshot(getattr(each, name)) for name in ("now", "start", "seeded")}
                for each in progress.positions
            ],
        }

    def snapshot(self, snapshot: Snapshot) -> dict[str, Any]:
        found: dict[str, Any] = {
            name: b64encode(data).decode() for name, data in snapshot.items() if name != OWN_STATE
        }
        if snapshot.get(OWN_STATE):
            found[OWN_STATE] = self._kept([list(pair) for pair in pickle.loads(snapshot[OWN_STATE]).items()])
        return found

    def _indices(self, batches: list[Any]) -> Any:
        try:
            return to_plain(batches)
        except TypeError:
            return self._kept(batches)

    def _kept(self, value: Any) -> int:
        self.own.append(value)
        return len(self.own) - 1


class _Reader:
    def __init__(self, own: list[Any]) -> None:
        self._own = own

    def progress(self, plain: dict[str, Any]) -> Progress:
        sampler, pending = plain["sampler"], plain["sampler"]["pending"]
        sampler = sampler | {name: self.snapshot(sampler[name]) for name in ("start", "now")}
        sampler["pending"] = self._own[pending] if type(pending) is int else from_plain(pending)
        positions = [
            Position(**each | {name: self.snapshot(each[name]) for name in ("now", "start", "seeded")})
            for each in plain["positions"]
        ]
        fields = {name: plain[name] for name in Progress.SAVED}
        return Progress(
            **fields, sampler=SamplerPosition(**sampler), positions=positions, trainer=sampler["now"]
        )

    def snapshot(self, plain: dict[str, Any]) -> Snapshot:
        return {
            name: pickle.dumps(dict(self._own[value])) if name == OWN_STATE else b64decode(value)
            for name, value in plain.items()
        }
