"""Checking that the ranks of a `distribute` read the same epoch, without any rank waiting for another.

A rank may be any number of epochs ahead, or read alone, so different epochs at one moment prove nothing.

Each rank posts what it has read (`readings.py`) where the others can see it (`exchange.py`), and compares theirs
with its own at a few of its steps (`watching.py`).
"""

import hashlib
import json
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any
from weakref import WeakSet

from feedline import ranks
from feedline.checkpoint.outline import settings_of
from feedline.feed import Feed
from feedline.iteration.epoch_counter import Upcoming
from feedline.session.connection import Connection
from feedline_engine.operators.trainers import Distribute
from feedline_engine.plan import Node
from feedline_engine.resume.tracing import is_transparent
from feedline_protocol.errors import DaemonError, PipelineError
from feedline_protocol.messages import OtherRanks, Progress

MOST_READINGS = 32  # that a rank keeps of one pipeline
_LOOK = 8  # up to so many steps may be only a look at the data
_IN_STEP = 3  # collective calls within an iteration, from which ranks count as training together


@dataclass
class Reading:
    """One iteration. Elements are handed on in runs, so its number of steps is known only between two bounds."""

    epoch: int
    chosen: bool  # by `set_epoch` or a state
    least_steps: int = 0
    most_steps: int = 0
    ended: bool = False
    #: Whether the rank has counted on to the next epoch, and not come back to this one.
    left: bool = False
    #: Whether its iterator was still open then.
    was_open: bool = False
    #: Whether it was, and the rank has taken at most one step of the next epoch.
    may_go_on: bool = False
    #: How many collective calls the process group had made at its first step, and at the last that was posted.
    first_call: int = 0
    last_call: int = 0

    @property
    def is_more_than_a_look(self) -> bool:
        return self.ended or self.least_steps > _LOOK


def disagreement(rank: int, own: list[Reading], other_rank: int, others: list[Reading]) -> str | None:
    """Say how two ranks' readings, each in order, show that they are in different epochs."""
    return (
        _left_early(rank, own, other_rank, others)
        or _left_early(other_rank, others, rank, own)
        or _began_apart(rank, own, other_rank, others)
        or _in_step_apart(rank, own, other_rank, others)
    )


def _left_early(rank: int, own: list[Reading], other_rank: int, others: list[Reading]) -> str | None:
    """Ranks take equal steps, so one that stays in an epoch for longer than another is beside that one's next."""
    for staying in _since_last_chosen(own):
        theirs = [each for each in others if each.epoch == staying.epoch]
        has_caught_up = len(theirs) >= sum(each.epoch == staying.epoch for each in own)
        if not has_caught_up or theirs[-1] not in _since_last_chosen(others):
            continue
        if all(_was_left_before(each, staying) for each in theirs):
            return (
                f"rank {other_rank} left epoch {staying.epoch} after {theirs[-1].most_steps:,} of its steps and "
                f"began epoch {staying.epoch + 1}, while rank {rank} read on"
            )
    return None


def _was_left_before(reading: Reading, staying: Reading) -> bool:
    if not reading.left or reading.may_go_on or reading.chosen != staying.chosen:
        return False
    # A rank that still has its iterator may come back to it, and the others are then only a few steps further.
    margin = _LOOK if reading.was_open and not staying.ended else 0
    return staying.least_steps > reading.most_steps + margin


def _began_apart(rank: int, own: list[Reading], other_rank: int, others: list[Reading]) -> str | None:
    """A rank that is ahead has been through the other's epoch. Neither has, if only one of them has resumed."""
    for one, other in ((own, others), (others, own)):
        if not one or not one[-1].is_more_than_a_look or len(other) >= MOST_READINGS:
            return None
        if any(each.epoch == one[-1].epoch for each in other):
            return None
    return f"rank {rank} reads epoch {own[-1].epoch}, and rank {other_rank} reads epoch {others[-1].epoch}"


def _in_step_apart(rank: int, own: list[Reading], other_rank: int, others: list[Reading]) -> str | None:
    """Ranks that meet in the same collective calls train together, so neither is merely ahead."""
    if not own or not others or own[-1].first_call != others[-1].first_call:
        return None
    for latest, theirs in ((own[-1], others), (others[-1], own)):
        if latest.last_call - latest.first_call < _IN_STEP:
            return None
        for each in theirs:
            is_past = (each.ended or each.left) and each.last_call <= latest.first_call
            if each.epoch == latest.epoch and not is_past:
                return None
    return (
        f"rank {rank} reads epoch {own[-1].epoch} in step with epoch {others[-1].epoch} of rank {other_rank}"
    )


def _since_last_chosen(readings: list[Reading]) -> list[Reading]:
    """Choosing an epoch puts right whatever was wrong before."""
    return readings[max((number for number, each in enumerate(readings) if each.chosen), default=0) :]


#: Process groups whose store has failed, or whose connection to it belongs to the process that forked this one.
_unusable: WeakSet[Any] = WeakSet()


def exchange(
    pipeline: str, rank: int, readings: list[Reading], connection: Callable[[], Connection] | None
) -> list[tuple[int, list[list[Reading]]]]:
    """Post a rank's readings. Return other ranks, each with the readings of every process that may be that rank."""
    text = json.dumps([list(vars(reading).values()) for reading in readings])
    found = _through_store(pipeline, text)
    if connection:
        with suppress(DaemonError):  # the job reports a lost daemon, or waits for it
            request = Progress(f"{ranks.launch()} {pipeline}", rank, os.getppid(), text)
            found += connection().control.ask(request, OtherRanks).readings.items()
    return [
        (other, [[Reading(*row) for row in json.loads(each)] for each in texts]) for other, texts in found
    ]


def collective_calls() -> int:
    """Return how many collective calls this rank has made in the default process group, or 0 if it is not known."""
    if torch := ranks.torch_distributed():
        with suppress(RuntimeError, AttributeError):  # not every backend counts them
            return int(torch.group.WORLD._get_sequence_number_for_group())
    return 0


def _through_store(pipeline: str, text: str) -> list[tuple[int, tuple[str, ...]]]:
    torch = ranks.torch_distributed()
    if not torch or torch.group.WORLD in _unusable:
        return []
    rank, size = torch.get_rank(), torch.get_world_size()
    # If any ranks disagree, two neighbours do. So the store's load grows only with the number of ranks.
    others = sorted({0, (rank - 1) % size, (rank + 1) % size} - {rank})
    # The store may outlive a restart of the ranks.
    prefix = f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{pipeline}/"
    try:
        store = torch.distributed_c10d._get_default_store()
        store.set(f"{prefix}{rank}", text)
        posted = [other for other in others if store.check([f"{prefix}{other}"])]  # `get` alone would wait
        return [(other, (store.get(f"{prefix}{other}").decode(),)) for other in posted]
    except RuntimeError:  # the rank that held the store may have finished
        _unusable.add(torch.group.WORLD)
        return []


def _in_child() -> None:
    if torch := ranks.torch_distributed():
        _unusable.add(torch.group.WORLD)


os.register_at_fork(after_in_child=_in_child)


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
        self._watch, self._feed, self.progress_events = watch, feed, feed.progress_events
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
