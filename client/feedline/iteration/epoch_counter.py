"""Which epoch a dataset reads next.

Each dataset counts its own epochs. A loop may derive its dataset anew in each epoch, so a new dataset starts where
the last one like it, on the same source, had got to when the new one was made.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, islice
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from feedline.checkpoint.outline import settings_of
from feedline_engine.plan import Node, Payload
from feedline_engine.runtime import is_inside_pipeline

_MOST_REMEMBERED = 1024  # counts of one kind of dataset
# Datasets that differ in one of these are parts or variants of the data, and never one pipeline on a schedule.
_TELLING_APART = ("name", "start", "step", "rank", "seed", "order_seed")

# It starts from the time, so that it is ahead of the counts that were pickled by an earlier process.
_clock = count(time.time_ns())
_lock = threading.Lock()
_sampled_fingerprints: WeakKeyDictionary[Payload, str] = WeakKeyDictionary()


class Upcoming(NamedTuple):
    """A value of the count. Of those that apply to a dataset, the one that was set last holds."""

    time: int = 0
    epoch: int = 0
    #: Whether `set_epoch` or a state gave the number.
    chosen: bool = False
    #: The same for all the epochs of a dataset, and of those that are derived in its place.
    series: int = 0


class _Kinds(NamedTuple):
    """Hashes by which a dataset finds the earlier ones that it stands in for."""

    settings: int  # the same operators, arguments and functions
    lines: int  # written on the same lines, perhaps with another batch size or function
    loop: int  # that, and also read through the same calls


@dataclass(eq=False)
class _Ancestor:
    """What a dataset keeps for those that are derived from it."""

    is_source: bool
    #: From its last `set_epoch` or resume.
    upcoming: Upcoming = field(default_factory=Upcoming)
    #: Of a source, the counts that each kind of derived dataset has had.
    derived: dict[int, list[Upcoming]] = field(default_factory=dict)


class EpochCounter:
    def __init__(self, parents: Sequence["EpochCounter"] = ()) -> None:
        self._made, self._as_ancestor = next(_clock), _Ancestor(not parents)
        self._ancestors: tuple[_Ancestor, ...] = tuple(
            {each: None for parent in parents for each in (*parent._ancestors, parent._as_ancestor)}
        )
        self._own: Upcoming | None = None
        self._kinds: _Kinds | None = None

    def upcoming(self, plan: Node) -> Upcoming:
        """Return the next epoch, and leave the count alone."""
        own = self._own or self._inherited(plan)
        latest = max([own, *(each.upcoming for each in self._ancestors)])
        return latest._replace(series=own.series or self._made)

    def choose(self, plan: Node, epoch: int) -> None:
        """Make `epoch` the next of this dataset, and of those derived from it."""
        self._identify(plan)
        with _lock:
            self._as_ancestor.upcoming = self._set(self.upcoming(plan), epoch, chosen=True)

    @contextmanager
    def starting(self, plan: Node, resumed: int | None) -> Iterator[Upcoming]:
        """Take the next epoch, or count on from one that is resumed. If it fails to start, it is given back."""
        self._identify(plan)
        if resumed is not None:
            yield self.upcoming(plan)._replace(epoch=resumed, chosen=True)
            with _lock:
                following = self._set(self.upcoming(plan), resumed + 1, chosen=False, anywhere=True)
                self._as_ancestor.upcoming = following
            return
        with _lock:
            taken = self.upcoming(plan)
            following = self._set(taken, taken.epoch + 1, chosen=False)
        try:
            yield taken
        except BaseException:
            with _lock:
                if self._own is following:
                    self._set(following, taken.epoch, taken.chosen)
            raise

    def _set(self, before: Upcoming, epoch: int, chosen: bool, anywhere: bool = False) -> Upcoming:
        """`anywhere` also reaches datasets that other calls read, since a program resumes outside its loop."""
        self._own = Upcoming(max(next(_clock), before.time + 1), epoch, chosen, before.series)
        if kinds := self._kinds:
            for source in (each for each in self._ancestors if each.is_source):
                for kind in (kinds.settings, kinds.lines if anywhere else kinds.loop):
                    counts = source.derived.setdefault(kind, [])
                    counts.append(self._own)
                    del counts[:-_MOST_REMEMBERED]
        return self._own

    def _inherited(self, plan: Node) -> Upcoming:
        if is_inside_pipeline() or not (sources := [each for each in self._ancestors if each.derived]):
            return Upcoming()
        kinds = self._kinds or _kinds_of(plan)
        counts = (each for source in sources for kind in kinds for each in source.derived.get(kind, ()))
        return max((each for each in counts if each.time < self._made), default=Upcoming())

    def _identify(self, plan: Node) -> None:
        # A function's calls must not depend on each other, so what one derives always starts afresh.
        if self._ancestors and not self._kinds and not is_inside_pipeline():
            self._kinds = _kinds_of(plan)


def _kinds_of(plan: Node) -> _Kinds:
    nodes = list(plan.walk())
    outline = repr([(type(node), *(getattr(node, name, None) for name in _TELLING_APART)) for node in nodes])
    settings = repr([(node.title, settings_of(node), _sampled_fingerprint_of(node)) for node in nodes])
    lines = hash((outline, *(node.site for node in nodes)))
    return _Kinds(hash((outline, settings)), lines, hash((lines, *_callers())))


def _sampled_fingerprint_of(node: Node) -> str:
    if not node.calls_user or node.payload is None:
        return ""
    if node.payload not in _sampled_fingerprints:
        from feedline.fingerprint.sampled import sampled_fingerprint

        _sampled_fingerprints[node.payload] = sampled_fingerprint(node.user)
    return _sampled_fingerprints[node.payload]


def _callers() -> Iterator[object]:
    """Yield the file, lines and columns of each call on the stack, except for Feedline's own."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith("feedline."):
            code = frame.f_code
            yield code.co_filename, next(islice(code.co_positions(), max(0, frame.f_lasti) // 2, None), None)
        frame = frame.f_back


def _in_child() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_in_child)
