"""Following one rank through one epoch, and comparing it with the other ranks at a few of its steps."""

import hashlib
import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from feedline.agreement.exchange import collective_calls, exchange
from feedline.agreement.readings import MOST_READINGS, Reading, disagreement
from feedline.checkpoints.outline import settings_of
from feedline.counting import Upcoming
from feedline.feed import Feed
from feedline.preparing import ranks
from feedline.session.connection import Connection
from feedline_protocol.errors import PipelineError
from feedline_protocol.operators.trainers import Distribute
from feedline_protocol.plan import Node
from feedline_protocol.resuming.tracing import is_transparent

_EXACT_STEPS = 32  # so many are handed on one by one, so that a look at a few batches is counted exactly
_MOST_PIPELINES = 256


class _History:
    """What this process has read of a pipeline, as one rank."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        #: For each series of epochs, its latest reading, and the watch over it for as long as that is in use.
        self.latest: dict[int, tuple[Reading, weakref.ref[Watch]]] = {}


_histories: dict[tuple[str, int], _History] = {}


class Watch:
    def __init__(
        self,
        plan: Node,
        distribute: Distribute,
        counted: Upcoming,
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
        self._series, self._reading = counted.series, Reading(counted.epoch, counted.chosen)
        self._history: _History | None = None
        self._before: Reading | None = None
        self._next_check = 0
        self._fault: str | None = None
        self.is_open = True

    def begin(self, steps: int) -> None:
        """Note that the epoch has started, or goes on in a new job after so many `steps`."""
        self.is_open, self._reading.least_steps, self._reading.most_steps = True, steps, steps
        if self._history:
            return
        key = self._pipeline, self._rank
        self._history = history = _histories[key] = _histories.pop(key, _History())
        before, its_watch = history.latest.pop(self._series, (None, None))
        if before and its_watch and not self._reading.chosen and before.epoch + 1 == self._reading.epoch:
            watch, self._before = its_watch(), before
            before.left = True
            before.was_open = before.may_go_on = bool(watch and watch.is_open)
        history.latest[self._series] = self._reading, weakref.ref(self)
        history.readings = [*history.readings, self._reading][-MOST_READINGS:]
        _keep_latest(history.latest, MOST_READINGS)
        _keep_latest(_histories, _MOST_PIPELINES)

    def allow(self, count: int) -> int:
        """Return how many of `count` elements may be handed on before the next call. Raise if ranks disagree."""
        reading, steps = self._reading, self._reading.most_steps
        came_back, reading.left = reading.left, False
        allowed = 1 if steps < _EXACT_STEPS else count
        reading.least_steps, reading.most_steps = steps + 1, steps + allowed
        if self._before and steps:
            self._before.may_go_on = False
        if came_back or steps >= self._next_check:
            self._next_check = max(1, 2 * steps)
            self._check()
        return allowed

    def end(self) -> None:
        """Note that the epoch has no more elements. Raise if ranks disagree."""
        self._reading.least_steps, self._reading.ended = self._reading.most_steps, True
        if self._before:
            self._before.may_go_on = False
        self._check()

    def raise_fault(self) -> None:
        if self._fault:
            raise PipelineError(
                f"the ranks of {self._label} disagree on the epoch, so they would repeat some elements and miss "
                f"others: {self._fault}. Each iter() starts the next epoch. Look at batches with dataset.peek() or "
                "dataset.iterator(epoch=0), or call dataset.set_epoch(epoch) on every rank before each epoch."
            )

    def _check(self) -> None:
        assert self._history
        own, reading = self._history.readings, self._reading
        reading.last_call = collective_calls()
        if reading.least_steps <= 1:
            reading.first_call = reading.last_call
        for rank, candidates in exchange(self._pipeline, self._rank, own, self._connection):
            faults = [disagreement(self._rank, own, rank, others) for others in candidates]
            if all(faults):
                self._fault = faults[0]
        self.raise_fault()


class WatchedFeed:
    def __init__(self, watch: Watch, feed: Feed, steps: int) -> None:
        self._watch, self._feed, self.news = watch, feed, feed.news
        self._run: tuple[int, Iterator[Any]] | None = None
        self._interrupted = False
        watch.begin(steps)

    @property
    def intact(self) -> bool:
        return self._feed.intact

    def next_run(self) -> tuple[int, Iterator[Any]] | None:
        self._watch.raise_fault()
        self._run = self._run or self._feed.next_run()
        if self._run is None:
            if not self._interrupted:
                self._watch.end()
            return None
        count, elements = self._run
        allowed = self._watch.allow(count)
        self._run = (count - allowed, elements) if allowed < count else None
        return allowed, (islice(elements, allowed) if self._run else elements)

    def facts(self) -> dict[str, Any]:
        return self._feed.facts()

    def interrupt(self) -> None:
        self._interrupted = True
        self._feed.interrupt()

    def close(self) -> None:
        self._run, self._watch.is_open = None, False
        self._feed.close()


def _rank_of(distribute: Distribute) -> int:
    """A rank that was given may be shared by the stages of a model, so the process group's comes first."""
    return ranks.detect()[0] if distribute.rank is None or ranks.torch_distributed() else distribute.rank


def _keep_latest(entries: dict[Any, Any], most: int) -> None:
    for key in list(entries)[:-most]:
        entries.pop(key, None)
