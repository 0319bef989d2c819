"""Tracking how far a loader's epoch has come, for `state_dict` and for `feedline top`."""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter, sleep
from typing import Any

from feedline.session import loader_reports
from feedline.torch.loader.fetching import Fetcher
from feedline.torch.loader.progress import Progress
from feedline.torch.loader.sampling import ResumableSampler
from feedline.torch.loader.transport import all_blocks
from feedline.torch.loader.workers import WorkerPool
from feedline_protocol.locks import Lock

_REPORT_SECONDS = 0.5
_LONG_WAIT = 0.05  # A trainer that waits for this share of its time is limited by its loader.


@dataclass(eq=False)
class Tracker:
    """One epoch's counts. The loader keeps this, and not the iterator, whose end must stop the workers."""

    title: str
    sampler: ResumableSampler
    source: Fetcher | WorkerPool
    workers: int
    seeds: tuple[int, int | None]
    origin: dict[str, int]
    history: list[int]
    batches: int = 0
    finished: bool = False
    began: float = field(default_factory=perf_counter)
    waited: float = 0.0
    #: The rest describes what Lightning does with the batches, and is set by the first `next`.
    lightning_epoch: int | None = None
    unused_batches: Callable[[], int] | None = None
    is_read_ahead: bool = False
    before_last: Progress | None = None  # The progress before the last batch, if batches are read ahead.

    def progress(self) -> Progress:
        """Return the progress, without a batch that Lightning has read ahead and not yet trained on."""
        if not self.finished and self.before_last and self.unused_batches and self.unused_batches():
            return self.before_last
        return self.delivered()

    def delivered(self) -> Progress:
        source = self.source
        if isinstance(source, WorkerPool):
            pending, next_worker = source.pending_indices(), source.next_worker()
            positions = [worker.delivered for worker in source.workers]
        else:
            pending, next_worker = [], 0
            positions = [source.position(self.batches, len(self.history), self.finished)]
        return Progress(
            self.batches,
            self.finished,
            self.sampler.position(pending),
            positions,
            *self.seeds,
            workers=self.workers,
            next_worker=next_worker,
            lightning_epoch=self.lightning_epoch,
            origin=self.origin,
            history=self.history,
        )

    def stats(self) -> dict[str, Any]:
        """Describe the epoch as `feedline status` describes a job."""
        busy = ready = 0
        if isinstance(self.source, WorkerPool):
            unanswered = [len(worker.unanswered) for worker in self.source.workers]
            busy, ready = sum(map(bool, unanswered)), max(0, len(self.source.requests) - sum(unanswered))
        elapsed = perf_counter() - self.began
        share = min(1.0, self.waited / elapsed)
        bottleneck, verdict = "consumer", "The loader keeps up with its trainer."
        if share >= _LONG_WAIT:
            advice = "Raise num_workers if cores are free" if self.workers else "Set num_workers=fl.AUTOTUNE"
            bottleneck = self.title
            verdict = f"The trainer waits {share:.0%} of its time for the dataset. {advice}."
        stage = {"name": self.title, "running": busy, "workers": self.workers, "task_elements": 1}
        return {
            "pipeline": self.title,
            "epoch": len(self.history),
            "delivered": self.batches,
            "rate": self.batches / elapsed,
            "wait_share": share,
            "prefetch": busy + ready,
            "bottleneck": bottleneck,
            "verdict": verdict,
            "stages": [stage | {"ready": ready, "depth": busy + ready, "bytes": 0}],
        }


_shown: weakref.WeakKeyDictionary[Tracker, None] = weakref.WeakKeyDictionary()  # An ordered set.
_lock, _is_running = Lock(), False


def show_in_top(tracker: Tracker) -> None:
    """Report an epoch for as long as it is being read."""
    global _is_running
    with _lock:
        _shown[tracker] = None
        was_running, _is_running = _is_running, True
    if not was_running:
        threading.Thread(target=_report, name="feedline-loaders", daemon=True).start()


def _report() -> None:
    """Write the reports. This thread also frees idle blocks, since a validation loader is seldom read."""
    global _is_running
    while True:
        has_blocks = [blocks.trim() for blocks in list(all_blocks)]
        with _lock:
            stats = _stats_of_running()
            if not stats and not any(has_blocks):
                loader_reports.write([])
                _is_running = False
                return
        loader_reports.write(stats)
        sleep(_REPORT_SECONDS)


def _stats_of_running() -> list[dict[str, Any]]:
    return [each.stats() for each in _shown if not (each.finished or each.sampler.is_released)]


def _in_child() -> None:
    global _lock, _is_running
    _lock, _is_running = Lock(), False
    _shown.clear()


os.register_at_fork(after_in_child=_in_child)
