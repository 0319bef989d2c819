"""Counting a loader's batches and waits, and showing them in `feedline top`."""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter, sleep
from typing import Any

from feedline.session import loader_reports
from feedline.torch.loader import blocks

_PERIOD = 0.5  # seconds
_LONG_WAIT = 0.05  # of the trainer's time


@dataclass(eq=False)
class Tally:
    """One epoch's counts."""

    title: str
    workers: int
    epoch: int
    batches: int = 0
    finished: bool = False
    is_open: bool = True
    began: float = field(default_factory=perf_counter)
    waited: float = 0.0
    #: Gives the number of busy workers, and of batches that are ready.
    count_batches: Callable[[], tuple[int, int]] = lambda: (0, 0)
    #: The rest is what Lightning does with the batches, which is known from the first `next` on.
    lightning_epoch: int | None = None
    unused: Callable[[], int] | None = None
    is_read_ahead: bool = False
    before_last: Any = None  # The progress before the last batch, if that is read ahead.

    def facts(self) -> dict[str, Any]:
        elapsed = perf_counter() - self.began
        share, (busy, ready) = min(1.0, self.waited / elapsed), self.count_batches()
        if share < _LONG_WAIT:
            bottleneck, verdict = "consumer", "The loader keeps up with its trainer."
        else:
            advice = "Raise num_workers if cores are free" if self.workers else "Set num_workers=fl.AUTOTUNE"
            bottleneck, verdict = (
                self.title,
                f"The trainer waits {share:.0%} of its time for the dataset. {advice}.",
            )
        stage = {
            "name": self.title,
            "running": busy,
            "workers": self.workers,
            "task_elements": 1,
            "ready": ready,
        }
        return {
            "pipeline": self.title,
            "epoch": self.epoch,
            "delivered": self.batches,
            "rate": self.batches / elapsed,
            "wait_share": share,
            "prefetch": busy + ready,
            "bottleneck": bottleneck,
            "verdict": verdict,
            "stages": [stage | {"depth": busy + ready, "bytes": 0}],
        }


_shown: list[weakref.ref[Tally]] = []
_lock = threading.Lock()
_is_running = False


def show(tally: Tally) -> None:
    """Report an epoch for as long as it is open."""
    global _is_running
    with _lock:
        _shown.append(weakref.ref(tally))
        was_running, _is_running = _is_running, True
    if not was_running:
        threading.Thread(target=_report, name="feedline-loaders", daemon=True).start()


def _report() -> None:
    """The same thread frees idle blocks, since a validation loader is not read for most of the time."""
    global _is_running
    while True:
        has_blocks = [each.trim() for each in list(blocks.every)]
        with _lock:
            facts = _facts_of_open_epochs()
            if not facts and not any(has_blocks):
                loader_reports.write([])
                _is_running = False
                return
        loader_reports.write(facts)
        sleep(_PERIOD)


def _facts_of_open_epochs() -> list[dict[str, Any]]:
    tallies = [tally for tally in (known() for known in _shown) if tally and tally.is_open]
    _shown[:] = map(weakref.ref, tallies)
    return [tally.facts() for tally in tallies]


def _in_child() -> None:
    global _lock, _is_running
    _lock, _is_running = threading.Lock(), False
    _shown.clear()


os.register_at_fork(after_in_child=_in_child)
