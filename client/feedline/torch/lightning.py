"""What a loader must know of Lightning when it has no `len`.

Lightning then takes each batch one step early, to learn which is the last. It takes the first before it announces
the epoch, and saves the loader's state with a batch still unused. It has no public way to tell a loader of either,
so these functions look at the callers of `next`.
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
    loop = _caller_in("loops.fit_loop", "setup_data")
    return None if loop is None else int(loop.epoch_progress.current.processed)


def _caller_in(module: str, method: str | None = None) -> Any:
    """Return the object of the nearest method on the stack that is defined in one of Lightning's modules."""
    names = f"lightning.pytorch.{module}", f"pytorch_lightning.{module}"
    frame: Any = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") in names and method in (None, frame.f_code.co_name):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
