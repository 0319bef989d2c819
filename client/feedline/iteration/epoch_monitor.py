"""Checking that the ranks of a `distribute` read the same epoch, without any rank waiting for another.

Each rank posts a history of its iterations, to its daemon and to the store of its torch process group. At a few of
its steps, an EpochMonitor compares the other ranks' histories with its own, by the rules in `agreement`.
"""

import hashlib
import json
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from feedline import ranks
from feedline.checkpoint.outline import settings_of
from feedline.feed import Feed
from feedline.iteration.agreement import MOST_ITERATIONS, Iteration, find_disagreement
from feedline.iteration.epoch_counter import EpochCount
from feedline.session.connection import Connection
from feedline_engine.operators.trainers import Distribute
from feedline_engine.plan import Node
from feedline_engine.resume.tracing import is_transparent
from feedline_protocol.errors import DaemonError, PipelineError
from feedline_protocol.messages import OtherRanks, Progress

_MOST_PIPELINES = 256
_EXACT_STEPS = 32  # So many elements are handed on singly, so that a peek's steps are known exactly.

#: Process groups whose store has failed, or whose connection to it belongs to the process that forked this one.
_unusable_groups: weakref.WeakSet[Any] = weakref.WeakSet()


def _exchange(
    pipeline: str, rank: int, iterations: list[Iteration], connection: Callable[[], Connection] | None
) -> list[tuple[int, list[list[Iteration]]]]:
    """Post a rank's iterations. Return other ranks, each with the iterations of every process that may be that rank."""
    text = json.dumps([list(vars(iteration).values()) for iteration in iterations])
    found = _through_store(pipeline, text)
    if connection:
        with suppress(DaemonError):  # The job itself reports a lost daemon, or waits for it.
            request = Progress(f"{ranks.launch()} {pipeline}", rank, os.getppid(), text)
            found += connection().control.ask(request, OtherRanks).readings.items()
    return [
        (other, [[Iteration(*row) for row in json.loads(each)] for each in texts]) for other, texts in found
    ]


def _collective_calls() -> int:
    """Return how many collective calls this rank has made in the default process group, or 0 if it is not known."""
    if torch := ranks.torch_distributed():
        with suppress(RuntimeError, AttributeError):  # Not every backend counts them.
            return int(torch.group.WORLD._get_sequence_number_for_group())
    return 0


def _through_store(pipeline: str, text: str) -> list[tuple[int, tuple[str, ...]]]:
    torch = ranks.torch_distributed()
    if not torch or torch.group.WORLD in _unusable_groups:
        return []
    rank, size = torch.get_rank(), torch.get_world_size()
    # If any ranks disagree, two neighbours do. So the store's load grows only with the number of ranks.
    others = sorted({0, (rank - 1) % size, (rank + 1) % size} - {rank})
    # The store may outlive a restart of the ranks.
    prefix = f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{pipeline}/"
    try:
        store = torch.distributed_c10d._get_default_store()
        store.set(f"{prefix}{rank}", text)
        posted = [other for other in others if store.check([f"{prefix}{other}"])]  # `get` would block.
        return [(other, (store.get(f"{prefix}{other}").decode(),)) for other in posted]
    except RuntimeError:  # The rank that held the store may have finished.
        _unusable_groups.add(torch.group.WORLD)
        return []


def _forget_store() -> None:
    if torch := ranks.torch_distributed():
        _unusable_groups.add(torch.group.WORLD)


os.register_at_fork(after_in_child=_forget_store)


@dataclass
class _History:
    """What this process has read of a pipeline, as one rank."""

    iterations: list[Iteration] = field(default_factory=list)
    #: For each series of epochs, its latest iteration, and that one's monitor while it is in use.
    latest: dict[int, tuple[Iteration, "weakref.ref[EpochMonitor]"]] = field(default_factory=dict)


_histories: dict[tuple[str, int], _History] = {}


class EpochMonitor:
    """Counts one epoch's steps on this rank, and compares with the other ranks whenever that count has doubled."""

    def __init__(
        self,
        plan: Node,
        distribute: Distribute,
        count: EpochCount,
        connection: Callable[[], Connection] | None,
    ) -> None:
        """`plan` is as it was written, and `distribute` as it was prepared."""
        self._label, self._connection = distribute.label, connection
        operators = [
            (type(node).__name__, settings_of(node)) for node in plan.walk() if not is_transparent(node)
        ]
        described = repr((operators, distribute.parts)).encode()
        self._pipeline = hashlib.blake2b(described, digest_size=16).hexdigest()
        self._rank = _rank_of(distribute)
        self._series, self._iteration = count.series, Iteration(count.epoch, count.chosen)
        self._history: _History | None = None
        self._previous: Iteration | None = None
        self._next_check = 0
        self._disagreement: str | None = None
        self.is_open = True

    def begin(self, steps: int) -> None:
        """Note that the epoch has started, or goes on in a new job after so many `steps`."""
        self.is_open, self._iteration.least_steps, self._iteration.most_steps = True, steps, steps
        if self._history:
            return
        key = self._pipeline, self._rank
        history = _histories.pop(key, _History())
        self._history = _histories[key] = history  # It is put in again, so that it counts as the latest.
        if latest := history.latest.pop(self._series, None):
            previous, its_monitor = latest[0], latest[1]()
            if not self._iteration.chosen and previous.epoch + 1 == self._iteration.epoch:
                self._previous, previous.left = previous, True
                previous.was_open = previous.may_go_on = bool(its_monitor and its_monitor.is_open)
        history.latest[self._series] = self._iteration, weakref.ref(self)
        history.iterations = [*history.iterations, self._iteration][-MOST_ITERATIONS:]
        _keep_latest(history.latest, MOST_ITERATIONS)
        _keep_latest(_histories, _MOST_PIPELINES)

    def allow(self, count: int) -> int:
        """Return how many of `count` elements may be handed on before the next call. Raise if ranks disagree."""
        iteration, steps = self._iteration, self._iteration.most_steps
        came_back, iteration.left = iteration.left, False
        allowed = 1 if steps < _EXACT_STEPS else count
        iteration.least_steps, iteration.most_steps = steps + 1, steps + allowed
        if self._previous and steps:
            self._previous.may_go_on = False
        if came_back or steps >= self._next_check:
            self._next_check = max(1, 2 * steps)
            self._check()
        return allowed

    def end(self) -> None:
        """Note that the epoch has no more elements. Raise if ranks disagree."""
        self._iteration.least_steps, self._iteration.ended = self._iteration.most_steps, True
        if self._previous:
            self._previous.may_go_on = False
        self._check()

    def raise_disagreement(self) -> None:
        if self._disagreement:
            raise PipelineError(
                f"the ranks of {self._label} disagree on the epoch, so they would repeat some elements and miss "
                f"others: {self._disagreement}. Each iter() starts the next epoch. Look at batches with "
                "dataset.peek() or dataset.iterator(epoch=0), or call dataset.set_epoch(epoch) on every rank before "
                "each epoch."
            )

    def _check(self) -> None:
        assert self._history
        own, iteration = self._history.iterations, self._iteration
        iteration.last_call = _collective_calls()
        if iteration.least_steps <= 1:
            iteration.first_call = iteration.last_call
        for rank, candidates in _exchange(self._pipeline, self._rank, own, self._connection):
            found = [find_disagreement(self._rank, own, rank, others) for others in candidates]
            if all(found):
                self._disagreement = found[0]
        self.raise_disagreement()


class MonitoredFeed:
    """A feed that hands on its elements in the runs that an EpochMonitor allows."""

    def __init__(self, monitor: EpochMonitor, feed: Feed, steps: int) -> None:
        self._monitor, self._feed, self.progress_events = monitor, feed, feed.progress_events
        self._run: tuple[int, Iterator[Any]] | None = None
        self._interrupted = False
        monitor.begin(steps)

    @property
    def can_retry(self) -> bool:
        return self._feed.can_retry

    def next_elements(self) -> tuple[int, Iterator[Any]] | None:
        self._monitor.raise_disagreement()
        self._run = self._run or self._feed.next_elements()
        if self._run is None:
            if not self._interrupted:
                self._monitor.end()
            return None
        count, elements = self._run
        allowed = self._monitor.allow(count)
        self._run = (count - allowed, elements) if allowed < count else None
        return allowed, (islice(elements, allowed) if self._run else elements)

    def stats(self) -> dict[str, Any]:
        return self._feed.stats()

    def interrupt(self) -> None:
        self._interrupted = True
        self._feed.interrupt()

    def close(self) -> None:
        self._run, self._monitor.is_open = None, False
        self._feed.close()


def _rank_of(distribute: Distribute) -> int:
    """Prefer the process group's rank, since the stages of one model may all be given the same `rank=`."""
    return ranks.detect()[0] if distribute.rank is None or ranks.torch_distributed() else distribute.rank


def _keep_latest(entries: dict[Any, Any], most: int) -> None:
    for key in list(entries)[:-most]:
        entries.pop(key, None)
