"""Counting epochs: which one a dataset reads next.

Each dataset counts its own epochs. A loop may derive its dataset anew in each epoch, so a new dataset starts where
the last one like it, on the same source, had got to when the new one was made.
"""

import os
import sys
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
from feedline_protocol.locks import Lock

_MOST_REMEMBERED = 1024  # A source keeps so many counts under one match key.
# Datasets that differ in one of these fields are different parts or orders of the data, so they count apart.
_IDENTIFYING_FIELDS = ("name", "start", "step", "rank", "seed", "order_seed")

# This logical clock starts from the time, so that it is ahead of counts that an earlier process pickled.
_clock = count(time.time_ns())
_lock = Lock()
_sampled_fingerprints: WeakKeyDictionary[Payload, str] = WeakKeyDictionary()


class EpochCount(NamedTuple):
    """The number of a next epoch. Of the counts that apply to a dataset, the one with the latest time holds."""

    time: int = 0
    epoch: int = 0
    #: Whether `set_epoch` or a state gave the number.
    chosen: bool = False
    #: An id that all epochs of a dataset share, also with the datasets that a loop derives in its place.
    series: int = 0


class _MatchKeys(NamedTuple):
    """Hashes by which a dataset finds the earlier ones whose count it continues."""

    settings: int  # the same operators, arguments and functions
    lines: int  # written on the same lines, perhaps with another batch size or function
    loop: int  # written on the same lines, and also iterated from the same call stack


@dataclass(eq=False)
class _Ancestor:
    """What a dataset keeps for those that are derived from it."""

    is_source: bool
    #: The count from the dataset's last `set_epoch` or resume.
    upcoming: EpochCount = field(default_factory=EpochCount)
    #: Only a source has these: the counts that its derived datasets have had, by match key.
    derived: dict[int, list[EpochCount]] = field(default_factory=dict)


class EpochCounter:
    def __init__(self, parents: Sequence["EpochCounter"] = ()) -> None:
        self._made_at, self._as_ancestor = next(_clock), _Ancestor(not parents)
        self._ancestors: tuple[_Ancestor, ...] = tuple(
            {each: None for parent in parents for each in (*parent._ancestors, parent._as_ancestor)}
        )
        self._own: EpochCount | None = None
        self._keys: _MatchKeys | None = None

    def upcoming(self, plan: Node) -> EpochCount:
        """Return the next epoch, and leave the count alone."""
        own = self._own or self._inherited(plan)
        latest = max([own, *(each.upcoming for each in self._ancestors)])
        return latest._replace(series=own.series or self._made_at)

    def choose(self, plan: Node, epoch: int) -> None:
        """Make `epoch` the next of this dataset, and of those derived from it."""
        self._identify(plan)
        with _lock:
            self._as_ancestor.upcoming = self._set(self.upcoming(plan), epoch, chosen=True)

    @contextmanager
    def starting(self, plan: Node, resumed: int | None) -> Iterator[EpochCount]:
        """Take the next epoch, or count on from one that is resumed. An epoch that fails to start is not counted."""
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

    def _set(self, before: EpochCount, epoch: int, chosen: bool, anywhere: bool = False) -> EpochCount:
        """Set the count. With `anywhere` it also applies to other call stacks: a program resumes outside its loop."""
        self._own = EpochCount(max(next(_clock), before.time + 1), epoch, chosen, before.series)
        if keys := self._keys:
            for source in (each for each in self._ancestors if each.is_source):
                for key in (keys.settings, keys.lines if anywhere else keys.loop):
                    counts = source.derived.setdefault(key, [])
                    counts.append(self._own)
                    del counts[:-_MOST_REMEMBERED]
        return self._own

    def _inherited(self, plan: Node) -> EpochCount:
        if is_inside_pipeline() or not (sources := [each for each in self._ancestors if each.derived]):
            return EpochCount()
        keys = self._keys or _keys_of(plan)
        counts = (each for source in sources for key in keys for each in source.derived.get(key, ()))
        return max((each for each in counts if each.time < self._made_at), default=EpochCount())

    def _identify(self, plan: Node) -> None:
        # A function's calls must not depend on each other, so the datasets that it derives start from epoch 0.
        if self._ancestors and not self._keys and not is_inside_pipeline():
            self._keys = _keys_of(plan)


def _keys_of(plan: Node) -> _MatchKeys:
    nodes = list(plan.walk())
    outline = repr(
        [(type(node), *(getattr(node, name, None) for name in _IDENTIFYING_FIELDS)) for node in nodes]
    )
    settings = repr([(node.title, settings_of(node), _sampled_fingerprint_of(node)) for node in nodes])
    lines = hash((outline, *(node.site for node in nodes)))
    return _MatchKeys(hash((outline, settings)), lines, hash((lines, *_callers())))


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


def _reset_lock() -> None:
    global _lock
    _lock = Lock()


os.register_at_fork(after_in_child=_reset_lock)
