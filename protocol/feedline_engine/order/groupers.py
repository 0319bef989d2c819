"""Arrangers form groups of rows, seeing only their measures. Debug mode and the coordinator run the same ones."""

from typing import Any, TypeAlias

from feedline_engine.order.resume_states import GrouperResumeState

Group: TypeAlias = tuple[list[Any], int]  # rows, and a number for `combine`


class Grouper:
    stopped = False

    def add(self, row: Any, measure: Any) -> list[Group]:
        raise NotImplementedError

    def finish(self) -> list[Group]:
        return []

    def offer(self, row: Any, measure: Any) -> list[Group]:
        """A failure is a group of its own, at once."""
        return [([row], 0)] if measure is None else self.add(row, measure)

    def save(self) -> tuple[list[Any], list[Any]]:
        """Return the rows that it holds, and plain notes of all else. Checkpoints store both."""
        return [], []

    def restore(self, rows: list[Any], notes: list[Any]) -> None:
        pass


class InOrder(Grouper):
    """Its groups are runs of rows, so a failure can come after all that came before it."""

    def offer(self, row: Any, measure: Any) -> list[Group]:
        return [*self.finish(), ([row], 0)] if measure is None else self.add(row, measure)


class Resumed(Grouper):
    """Its first rows are those of groups that were formed before a checkpoint, and those that `inner` held."""

    def __init__(self, inner: Grouper, resume_state: GrouperResumeState) -> None:
        self._inner, self._resume_state = inner, resume_state
        self._rows: list[Any] | None = [] if resume_state.lead else None
        if not resume_state.lead:
            inner.restore([], resume_state.notes)

    def offer(self, row: Any, measure: Any) -> list[Group]:
        rows, resume_state = self._rows, self._resume_state
        if rows is None:
            groups = self._inner.offer(row, measure)
            self.stopped = self._inner.stopped
            return groups
        rows.append(row)
        if len(rows) < resume_state.lead:
            return []
        self._rows = None
        self._inner.restore([rows[n] for n in resume_state.waiting], resume_state.notes)
        return [([rows[n] for n in members], number) for members, number in resume_state.groups]

    def finish(self) -> list[Group]:
        return self._inner.finish()
