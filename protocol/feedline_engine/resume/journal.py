"""One epoch's marks, from the position that it was started or resumed at."""

from contextlib import nullcontext
from time import perf_counter
from typing import Any

import numpy as np

from feedline_engine.operators.trainers import distribution_of
from feedline_engine.order.index_set import IndexSet
from feedline_engine.plan import Node
from feedline_engine.process.signals import signals_deferred
from feedline_engine.resume.operator_states import OperatorState, Place, StateMismatch
from feedline_engine.resume.regrouping import progress
from feedline_engine.resume.tracing import trace
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import ProgressEvents

# News is digested when there is this much, counting a row of an array as 1, so that the trainer never pauses long.
_MOST_UNREAD = 1 << 17
_WEIGHT_OF_AN_OBJECT = 32
_UNREAD_FOR_EACH_HELD = 2
_WALKS_APART = 20
_LONGEST_APART = 30.0  # seconds; a mixture brings no news, but its turns must be counted


class Journal:
    def __init__(
        self, plan: Node, epoch: int, position: int = 0, operator_states: dict[str, Any] | None = None
    ) -> None:
        self._plan, self._reading = plan, Pass.of_epoch(epoch)
        self._unread, self._held, began = 0, 0, perf_counter()
        try:
            self._root = OperatorState.load(operator_states or {})
            #: The plan that gives the elements from `position` on, and news of them.
            self.rest = self._walk(position, opening=True)
        except (StateMismatch, LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise PipelineError(
                f"the state is damaged: {error}. Give it as state_dict() returned it, or through JSON."
            ) from error
        self._walked = perf_counter()
        self._last_walk = self._walked - began

    def add(self, progress_events: ProgressEvents, position: int) -> None:
        """Take in news, when the trainer has received `position` elements."""
        for address, segment in progress_events:
            mark = self._root
            for step in address:
                mark = mark.into(step)
            if type(segment) is int:
                mark.total = segment
            else:
                mark.progress_events.append(segment)
            self._unread += _weight(segment)
        rested = perf_counter() - self._walked
        # A long walk, as behind a large shuffle buffer, waits for more news to be worth its while.
        # Its time is no measure of that: more news would make it longer, and so the next wait too.
        enough = max(_MOST_UNREAD, self._held * _UNREAD_FOR_EACH_HELD)
        if self._unread > enough or rested > max(_LONGEST_APART, _WALKS_APART * self._last_walk):
            began = perf_counter()
            self._walk(position)
            self._walked, self._unread = perf_counter(), 0
            self._last_walk = self._walked - began

    def operator_states(self, position: int) -> dict[str, Any]:
        self._walk(position)
        return self._root.save()

    def is_over(self, position: int) -> bool:
        total = self._place().total(self._plan)
        return total is not None and position >= total

    def progress(self, position: int) -> dict[str, Any] | None:
        """After `marks`, the same for any number of ranks."""
        return progress(self._plan, position, self._place()) if distribution_of(self._plan) else None

    def _walk(self, position: int, opening: bool = False) -> Node:
        held = 0

        def counting(node: Node, wanted: IndexSet, place: Place) -> Node:
            nonlocal held
            held += len(wanted.held)
            return trace(node, wanted, place)

        root = Place(self._root, (), self._reading, opening, counting)
        with nullcontext() if opening else signals_deferred():  # A walk changes the marks in place.
            rest = root.resume(self._plan, IndexSet.onward(position))
        self._held = held
        return rest

    def _place(self) -> Place:
        return Place(self._root, (), self._reading, False, trace)


def _weight(segment: Any) -> int:
    if isinstance(segment, list | tuple) and isinstance(segment[0], np.ndarray):
        return _WEIGHT_OF_AN_OBJECT + len(segment[0])
    return _WEIGHT_OF_AN_OBJECT * (len(segment) if isinstance(segment, list | tuple) else 1)
