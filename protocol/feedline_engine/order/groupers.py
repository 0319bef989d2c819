"""Groupers form groups of rows from their measures alone. Debug mode and the coordinator run the same ones."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, ClassVar, TypeAlias

from feedline_engine.order.resume_states import GrouperResumeState

#: Rows, and a number that is passed to the operator's `combine` and hashed into the output's key.
Group: TypeAlias = tuple[list[Any], int]
#: Reports a dropped element, given its error's summary and whether to warn.
Skip: TypeAlias = Callable[[str, bool], None]


class Grouper:
    """Decides one pass's groups. A row is an opaque handle to an element."""

    #: Set this to end the dataset early.
    stopped = False
    #: The attributes that a checkpoint saves besides `rows`. Their values must be plain, such as numbers.
    saved: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self.rows: list[Any] = []  # The rows that wait for a group.

    def add(self, row: Any, measure: Any) -> list[Group]:
        """Take one row, and return the groups that are now complete."""
        raise NotImplementedError

    def finish(self) -> list[Group]:
        """Return the remaining groups when the input ends."""
        return []

    def offer(self, row: Any, measure: Any) -> list[Group]:
        """Call `add`, except for a failure, which has no measure and is at once a group of its own."""
        return [([row], 0)] if measure is None else self.add(row, measure)

    def drop(self, places: list[int]) -> None:
        """Give up, if it can, the rows at these places among those just restored. A changed filter rejects them."""

    def save(self) -> tuple[list[Any], list[Any]]:
        """Return the waiting rows, and plain notes of all other state. Checkpoints store both."""
        return self.rows, [getattr(self, name) for name in self.saved]

    def restore(self, rows: list[Any], notes: list[Any]) -> None:
        self.rows = rows
        vars(self).update(zip(self.saved, deepcopy(notes), strict=True))


class InOrder(Grouper):
    """A grouper of consecutive rows. A failure closes the open group, and so keeps its place in the order."""

    def offer(self, row: Any, measure: Any) -> list[Group]:
        return [*self.finish(), ([row], 0)] if measure is None else self.add(row, measure)


class Resumed(Grouper):
    """Wraps a grouper after a resume. Its first rows belong to groups, open or closed, from before the checkpoint."""

    def __init__(self, inner: Grouper, state: GrouperResumeState) -> None:
        super().__init__()
        self._inner, self._state, self._missing = inner, state, state.lead
        self._dropped: set[int] = set()
        if not state.lead:
            inner.restore([], state.notes)

    def offer(self, row: Any, measure: Any) -> list[Group]:
        if not self._missing:
            groups = self._inner.offer(row, measure)
            self.stopped = self._inner.stopped
            return groups
        if measure is None:
            self._dropped.add(len(self.rows))
        self.rows.append(row)
        self._missing -= 1
        if self._missing:
            return []
        rows, self.rows = self.rows, []
        self._inner.restore([rows[n] for n in self._state.waiting], self._state.notes)
        self._inner.drop([place for place, n in enumerate(self._state.waiting) if n in self._dropped])
        return [([rows[n] for n in members], number) for members, number in self._state.groups]

    def finish(self) -> list[Group]:
        return self._inner.finish()

    def save(self) -> tuple[list[Any], list[Any]]:
        return (self.rows, self._state.notes) if self._missing else self._inner.save()
