"""Resuming every rank from rank 0's checkpoint, which is all that Lightning keeps.

Under Lightning, rank 0's state takes in those of the other ranks. A rank that finds none of its own there goes on
from the same position, with its own generators.
"""

import os
import pickle
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from time import monotonic, sleep
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import IterableDataset

from feedline import ranks
from feedline.torch.loader.generators import GLOBALS
from feedline.torch.loader.progress import Progress
from feedline.torch.loader.sampling import Sampling, checksums
from feedline.torch.loader.states import OTHER_RANKS
from feedline_protocol.generators import global_generators_kept

_TIMEOUT = 10.0  # seconds
_POLL_SECONDS = 0.005
#: Ranks save their loaders in one order, so they number them alike.
_numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_next_number = count()


def with_their_states(loader: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Post this rank's state, or on rank 0 add those of the others.

    This uses the process group's store and no collective, since a rank may save alone after an exception.
    """
    if not (group := ranks.torch_distributed()) or not state["progress"]:
        return state
    if loader not in _numbers:
        _numbers[loader] = next(_next_number)
    prefix = f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/loader/{_numbers[loader]}/"
    others: dict[str, Any] = {}
    with suppress(RuntimeError):  # The rank that held the store may have gone.
        store, deadline = group.distributed_c10d._get_default_store(), monotonic() + _TIMEOUT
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
    return state | {OTHER_RANKS: others}


def _step(state: dict[str, Any]) -> tuple[int, int]:
    return len(state["progress"]["history"]), state["progress"]["batches"]


def adapted(loader: Any, theirs: Progress) -> Progress:
    """Turn another rank's progress into this one's. It takes only the generators that both ranks began alike."""
    sampling = Sampling(loader)
    origin = checksums(sampling.generators.snapshot())
    common = {name for name in origin if origin[name] == theirs.origin.get(name)}
    common.update(sampling.generators.names_of(loader._synchronized))
    has_own = origin.keys() - common - set(GLOBALS)
    kept_seed = _repeat_earlier_epochs(loader, sampling, theirs.history) if has_own else None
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
        trainer={name: state for name, state in theirs.trainer.items() if name in common},
        must_discard=isinstance(loader.dataset, IterableDataset),
    )


def _repeat_earlier_epochs(loader: Any, sampling: Sampling, history: list[int]) -> int | None:
    """Draw from this rank's generators what those epochs drew. Return the base seed, if its workers keep it."""
    base_seed = None
    with global_generators_kept():
        for reads in history:
            if base_seed is None or not loader.persistent_workers:
                iter(sampling)
                base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
            if loader.num_workers:
                iter(sampling)
            deque(islice(sampling.each(), reads), 0)
    return base_seed if loader.persistent_workers else None
