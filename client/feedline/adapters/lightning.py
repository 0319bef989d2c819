"""Finding out what Lightning is doing with a loader. It has no API for that, so these functions inspect the stack.

When it resumes, Lightning calls `iter` before it announces the epoch. From a loader with no `len`, it takes each batch
one step early, to learn which is the last, and so saves the loader's state with a batch still unused.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any


def unused_batches() -> Callable[[], int]:
    """Return a function that counts the batches which the caller has taken and not yet trained on."""
    fetcher = _caller_in("loops.fetchers")
    if not hasattr(fetcher, "batches"):
        return lambda: 0
    held = weakref.ref(fetcher)
    return lambda: len(getattr(held(), "batches", ()))


def unannounced_epoch() -> int | None:
    """Return the epoch that Lightning is about to announce, if it is taking that epoch's first batch."""
    return current_epoch("setup_data")


def withheld_state(loader: Any) -> Any:
    """Return a loader's state from a checkpoint of an epoch's end, which Lightning reads but does not load."""
    loop = _caller_in("loops.fit_loop", "setup_data")
    if not (states := getattr(loop, "_combined_loader_states_to_load", None)):
        return None
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
    pairs = zip(stateful, states, strict=True) if len(stateful) == len(states) else ()
    state = next((state for each, state in pairs if each is loader), None)
    # Lightning keeps the list, and a loader that it makes anew in a later epoch must not go back.
    states[:] = [None if each is state else each for each in states]
    return state


def reads_ahead() -> bool:
    """Whether the caller takes each batch a step early."""
    fetcher = _caller_in("loops.fetchers")
    return hasattr(fetcher, "batches") and fetcher.length is None


def current_epoch(method: str | None = None) -> int | None:
    """Return the epoch that Lightning is training, if its fit loop, or that `method` of it, is the caller."""
    loop = _caller_in("loops.fit_loop", method)
    return None if loop is None else int(loop.epoch_progress.current.processed)


def has_reached_limit(batches: int) -> bool:
    """Whether `limit_train_batches` ends an epoch after so many batches."""
    limit = _caller_in("loops.fit_loop").trainer.limit_train_batches
    return type(limit) is int and batches >= limit


def is_saving() -> bool:
    """Whether Lightning is writing a checkpoint, which it does on all ranks at once."""
    return _caller_in("loops.fit_loop", "on_save_checkpoint") is not None


def _caller_in(module: str, method: str | None = None) -> Any:
    """Return the object of the nearest method on the stack that is defined in one of Lightning's modules."""
    names = f"lightning.pytorch.{module}", f"pytorch_lightning.{module}"
    if sys.modules.keys().isdisjoint(names):
        return None
    frame: Any = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") in names and method in (None, frame.f_code.co_name):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
