"""The journal keeps one epoch's operator states up to date, from the position where it started or resumed."""

from contextlib import nullcontext
from time import perf_counter
from typing import Any

import numpy as np

from feedline_engine.operators.trainers import distribution_of
from feedline_engine.order.index_set import IndexSet
from feedline_engine.plan import Node
from feedline_engine.process.signals import signals_deferred
from feedline_engine.resume.operator_states import OperatorState, StateMismatch, Visit, Walk
from feedline_engine.resume.regrouping import progress
from feedline_engine.resume.tracing import trace
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import ProgressEvents

# Events are folded into the states once they weigh this much, so that the trainer never pauses for long.
# A row of an array weighs 1.
_MOST_UNREAD = 1 << 17
_WEIGHT_OF_AN_OBJECT = 32
_UNREAD_FOR_EACH_HELD = 2
# A mixture reports no events, but its turns must still be counted. So a walk also comes after this many seconds,
# or after this many times as long as the last one took, if that is longer.
_LONGEST_APART, _WALKS_APART = 30.0, 20


class Journal:
    def __init__(
        self,
        plan: Node,
        epoch: int,
        position: int = 0,
        operator_states: dict[str, Any] | None = None,
        edited: frozenset[int] = frozenset(),
    ) -> None:
        self._plan, self._pass = plan, Pass.of_epoch(epoch)
        self._unread, began = 0, perf_counter()
        try:
            self._root = OperatorState.load(operator_states or {})
            #: The plan that gives the elements from `position` on, and reports its progress.
            self.rest = self._walk(position, Walk(trace, True, edited))
        except (StateMismatch, LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise PipelineError(
                f"the state is damaged: {error}. Give it as state_dict() returned it, or through JSON."
            ) from error
        self._walked = perf_counter()
        self._last_walk = self._walked - began

    def add(self, progress_events: ProgressEvents, position: int) -> None:
        """Record progress events, when the trainer has received `position` elements."""
        for address, event in progress_events:
            state = self._root
            for step in address:
                state = state.into(step)
            if type(event) is int:
                state.total = event
            else:
                state.progress_events.append(event)
            self._unread += _weight(event)
        elapsed = perf_counter() - self._walked
        # A walk is slow behind a large shuffle buffer, so it waits for more events. The threshold is a count
        # and not a time, since more events would make the walk slower, and so the next wait longer too.
        enough = max(_MOST_UNREAD, self._latest.held * _UNREAD_FOR_EACH_HELD)
        if self._unread > enough or elapsed > max(_LONGEST_APART, _WALKS_APART * self._last_walk):
            began = perf_counter()
            self._walk(position)
            self._walked, self._unread = perf_counter(), 0
            self._last_walk = self._walked - began

    def operator_states(self, position: int) -> dict[str, Any]:
        self._walk(position)
        return self.saved()

    def is_over(self, position: int) -> bool:
        total = self._root_visit().total(self._plan)
        return total is not None and position >= total

    def progress(self, position: int) -> dict[str, Any] | None:
        """Return how far all ranks have come together. Call `operator_states` first."""
        return progress(self._plan, position, self._root_visit()) if distribution_of(self._plan) else None

    def saved(self) -> dict[str, Any]:
        """Return the operator states at the position of the last walk."""
        return self._root.save()

    def counts(self, position: int) -> Walk:
        self._walk(position)
        return self._latest

    def _walk(self, position: int, walk: Walk | None = None) -> Node:
        root = self._root_visit(walk)
        self._latest = root.walk
        with nullcontext() if walk else signals_deferred():  # A walk changes the states in place.
            return root.resume(self._plan, IndexSet.onward(position))

    def _root_visit(self, walk: Walk | None = None) -> Visit:
        return Visit(self._root, (), self._pass, walk or Walk(trace, False))


def _weight(event: Any) -> int:
    if isinstance(event, list | tuple) and isinstance(event[0], np.ndarray):
        return _WEIGHT_OF_AN_OBJECT + len(event[0])
    return _WEIGHT_OF_AN_OBJECT * (len(event) if isinstance(event, list | tuple) else 1)
