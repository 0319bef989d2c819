"""Arrangers form groups of rows, seeing only their measures. Debug mode and the coordinator run the same ones."""

from typing import Any, TypeAlias

from feedline_protocol.courses import ArrangerCourse

Group: TypeAlias = tuple[list[Any], int]  # rows, and a number for `combine`


class Arranger:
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


class InOrder(Arranger):
    """Its groups are runs of rows, so a failure can come after all that came before it."""

    def offer(self, row: Any, measure: Any) -> list[Group]:
        return [*self.finish(), ([row], 0)] if measure is None else self.add(row, measure)


class Resumed(Arranger):
    """Its first rows are those of groups that were formed before a checkpoint, and those that `inner` held."""

    def __init__(self, inner: Arranger, course: ArrangerCourse) -> None:
        self._inner, self._course = inner, course
        self._rows: list[Any] | None = [] if course.lead else None
        if not course.lead:
            inner.restore([], course.notes)

    def offer(self, row: Any, measure: Any) -> list[Group]:
        rows, course = self._rows, self._course
        if rows is None:
            groups = self._inner.offer(row, measure)
            self.stopped = self._inner.stopped
            return groups
        rows.append(row)
        if len(rows) < course.lead:
            return []
        self._rows = None
        self._inner.restore([rows[n] for n in course.waiting], course.notes)
        return [([rows[n] for n in members], number) for members, number in course.groups]

    def finish(self) -> list[Group]:
        return self._inner.finish()
