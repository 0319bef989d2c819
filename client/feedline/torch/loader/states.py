"""Saving a loader's progress as a dict, and loading every released version of that dict.

Lightning keeps only rank 0's checkpoint, so under Lightning rank 0's state takes in those of the other ranks.
"""

import os
import pickle
import random
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from time import monotonic, sleep
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import IterableDataset

from feedline import ranks
from feedline.checkpoint.states import checksum_of
from feedline.torch.loader import sampling
from feedline.torch.loader.fetching import Position
from feedline.torch.loader.progress import Progress
from feedline.torch.loader.sampling import SamplerPosition
from feedline.torch.loader.snapshots import GLOBALS, OWN_STATE, Snapshot, encode_state
from feedline_protocol import generators
from feedline_protocol.errors import PipelineError
from feedline_protocol.plain import from_plain, to_plain

VERSION = 2
_MARKER, _OTHER_RANKS = "feedline_loader_state", "other_ranks"
_CHECKED = (_MARKER, "loader", "rank", "world_size", "length", "progress", "generators")
#: The fields of Progress that are saved as they are. Its sampler and positions are saved field by field too.
_PLAIN_FIELDS = (
    *("batches", "finished", "base_seed", "shared_seed", "workers", "next_worker", "lightning_epoch"),
    *("origin", "history"),
)
_WHOLE_EPOCH = 1 << 62  # No epoch has this many batches.
_GATHER_SECONDS, _POLL_SECONDS = 10.0, 0.005

#: All ranks save their loaders in the same order, so they give each loader the same number.
_loader_numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_next_number = count()


def save(loader: Any, progress: Progress | None) -> dict[str, Any]:
    """Return a loader's state. `progress` is None before the first epoch."""
    own: list[Any] = []  # What the user's objects returned. JSON can hold all the rest.
    rank, size = _rank_and_size()
    state = {
        _MARKER: VERSION,
        "loader": _outline(loader),
        "rank": rank,
        "world_size": size,
        "length": _length(loader),
        "progress": progress and _encode_progress(own, progress),
        "generators": {} if progress else _encode_snapshot(own, sampling.generators_of(loader).snapshot()),
    }
    return state | {"checksum": checksum_of(state), "own": own}


def load(loader: Any, state: Any) -> Progress | Snapshot:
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
        load_version = _load_version_2 if state[_MARKER] == VERSION else _load_version_1
        progress = load_version(loader, state)
        if state["loader"] != (own := _outline(loader)):
            raise PipelineError(
                f"the state is of another DataLoader: that had {state['loader']}, and this has {own}. "
                "Undo the change, or start the epoch anew."
            )
    except PipelineError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(repr(error)) from error
    return progress


def _outline(loader: Any) -> dict[str, Any]:
    """Return the settings that decide which samples each batch has."""
    found = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if isinstance(loader.dataset, IterableDataset):
        return found | {"num_workers": max(1, loader.num_workers)}
    length = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    names = [type(sampler).__name__ for sampler in sampling.samplers(loader)]
    return found | {"length": length, "samplers": names}


def _rank_and_size() -> tuple[int, int]:
    with suppress(PipelineError):  # A loader does not depend on a launcher's variables being complete.
        return ranks.detect()
    return 0, 1


def _length(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return None if isinstance(loader.dataset, IterableDataset) else len(loader)
    return None


def _load_version_2(loader: Any, state: Mapping[str, Any]) -> Progress | Snapshot:
    rank, size = _rank_and_size()
    if size == state["world_size"] and rank != state["rank"]:
        state = state.get(_OTHER_RANKS, {}).get(str(rank), state)
    # A framework may add keys of its own, as Accelerate does.
    if state["checksum"] != checksum_of({name: state[name] for name in _CHECKED}):
        raise _damaged("its checksum does not match")
    if state["progress"] is None:
        return _decode_snapshot([], state["generators"]) if rank == state["rank"] else {}
    progress = _decode_progress(state["own"], state["progress"])
    mismatch = None
    if size != state["world_size"] and (state["length"] is None or state["length"] != _length(loader)):
        mismatch = f"it was taken within an epoch on {state['world_size']} ranks, and now there are {size}"
    return replace(progress, is_own_rank=rank == state["rank"], mismatch=mismatch)


def _damaged(how: str) -> PipelineError:
    return PipelineError(f"the state is damaged: {how}. Give it as state_dict() returned it.")


def _encode_progress(own: list[Any], progress: Progress) -> dict[str, Any]:
    encode = partial(_map_snapshots, partial(_encode_snapshot, own))
    sampler = encode(vars(progress.sampler))
    try:
        sampler["pending"] = to_plain(sampler["pending"])
    except TypeError:
        own.append(sampler["pending"])
        sampler["pending"] = len(own) - 1
    fields = {name: getattr(progress, name) for name in _PLAIN_FIELDS}
    return fields | {"sampler": sampler, "positions": [encode(vars(each)) for each in progress.positions]}


def _decode_progress(own: list[Any], plain: dict[str, Any]) -> Progress:
    decode = partial(_map_snapshots, partial(_decode_snapshot, own))
    sampler, pending = decode(plain["sampler"]), plain["sampler"]["pending"]
    sampler["pending"] = own[pending] if type(pending) is int else from_plain(pending)
    return Progress(
        sampler=SamplerPosition(**sampler),
        positions=[Position(**decode(each)) for each in plain["positions"]],
        trainer_generators=sampler["now"],
        **{name: plain[name] for name in _PLAIN_FIELDS},
    )


def _map_snapshots(convert: Callable[[Any], Any], fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {name: convert(fields[name]) for name in ("start", "now", "seeded") if name in fields}


def _encode_snapshot(own: list[Any], snapshot: Snapshot) -> dict[str, Any]:
    plain = {name: b64encode(data).decode() for name, data in snapshot.items() if name != OWN_STATE}
    if not snapshot.get(OWN_STATE):
        return plain
    own.append([list(pair) for pair in pickle.loads(snapshot[OWN_STATE]).items()])
    return plain | {OWN_STATE: len(own) - 1}


def _decode_snapshot(own: list[Any], plain: dict[str, Any]) -> Snapshot:
    return {
        name: pickle.dumps(dict(own[value])) if name == OWN_STATE else b64decode(value)
        for name, value in plain.items()
    }


def _load_version_1(loader: Any, state: Mapping[str, Any]) -> Progress:
    """Version 1 saved only the start of the epoch and a count of batches, so the sampler is replayed."""
    begun, batches, base_seed = state["beginning"], int(state["batches"]), int(state["base_seed"])
    is_iterable, copies = isinstance(loader.dataset, IterableDataset), max(1, loader.num_workers)
    positions = []
    if is_iterable:
        if loader.persistent_workers:
            base_seed += state["epoch"] * copies
        positions = [Position(seeded=_version_1_seeding(base_seed + number)) for number in range(copies)]
    # A sampler with a generator of its own must be left as the end of that epoch left it.
    reads = _WHOLE_EPOCH if state["finished"] and begun["generators"] else batches
    sampler = SamplerPosition(_version_1_start(loader, begun), from_plain(begun["epochs"]), reads)
    progress = Progress(
        batches if is_iterable else reads, bool(state["finished"]), sampler, positions, base_seed
    )
    return replace(progress, is_migrated=True, must_discard=is_iterable)


def _version_1_start(loader: Any, begun: Mapping[str, Any]) -> Snapshot:
    python, (name, key, place, has_gauss, gauss), torch_state = from_plain(begun["globals"])
    numpy = np.random.RandomState()
    numpy.set_state((name, np.frombuffer(key, np.uint32), place, has_gauss, gauss))
    saved = python, generators.state_of(numpy), torch_state
    start = dict(zip(GLOBALS, map(encode_state, saved), strict=True))
    held = [getattr(holder, "generator", None) for holder in (loader, *sampling.samplers(loader))]
    own, found = [each for each in held if isinstance(each, torch.Generator)], sampling.generators_of(loader)
    for generator, data in zip(own, from_plain(begun["generators"]), strict=False):
        start |= dict.fromkeys(found.names_of(generator), encode_state(data))
    own_states = {number: each for number, each in enumerate(begun["samplers"]) if each is not None}
    return start | {OWN_STATE: pickle.dumps(own_states)}


def _version_1_seeding(seed: int) -> Snapshot:
    """Return the global generators as version 1 seeded them for one copy of an IterableDataset."""
    numpy = np.random.RandomState([seed >> 32, seed & 0xFFFFFFFF] if seed >> 32 else seed)
    fresh = random.Random(seed), numpy, torch.Generator().manual_seed(seed)
    return {name: encode_state(generators.state_of(each)) for name, each in zip(GLOBALS, fresh, strict=True)}


def gather_ranks(loader: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Post this rank's state for rank 0, or on rank 0 return the state with those of the other ranks.

    This uses the process group's store and no collective, since a rank may save alone after an exception.
    """
    if not (group := ranks.torch_distributed()) or not state["progress"]:
        return state
    if loader not in _loader_numbers:
        _loader_numbers[loader] = next(_next_number)
    prefix = f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/loader/{_loader_numbers[loader]}/"
    others: dict[str, Any] = {}
    with suppress(RuntimeError):  # The rank that held the store may have gone.
        store, deadline = group.distributed_c10d._get_default_store(), monotonic() + _GATHER_SECONDS
        if group.get_rank():
            store.set(f"{prefix}{group.get_rank()}", pickle.dumps(state))
            return state
        for rank in map(str, range(1, group.get_world_size())):
            while rank not in others and monotonic() < deadline:
                posted = store.check([prefix + rank]) and pickle.loads(store.get(prefix + rank))
                if posted and _step(posted) == _step(state):
                    others[rank] = posted
                else:
                    sleep(_POLL_SECONDS)
    return state | {_OTHER_RANKS: others}


def _step(state: dict[str, Any]) -> tuple[int, int]:
    return len(state["progress"]["history"]), state["progress"]["batches"]
