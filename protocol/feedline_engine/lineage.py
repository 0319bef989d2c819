"""Following elements back to their sources' records. Only `Dataset.origins` does, so training pays nothing."""

from collections.abc import Iterable, Iterator
from contextvars import ContextVar

#: While this is set, describing a record may take as long as reading its file.
describes_fully: ContextVar[bool] = ContextVar("describes_fully", default=False)

_JOINED = -1  # This stands in for the source of an element that is made of others.


class Lineage:
    def __init__(self) -> None:
        self._joined: list[tuple[list[tuple[int, int]], str | None]] = []

    def join(self, members: Iterable[tuple[int, int]], description: str | None = None) -> tuple[int, int]:
        """Return a source and a record that stand for all of these."""
        self._joined.append((list(members), description))
        return _JOINED, len(self._joined) - 1

    def records(
        self, source: int, record: int, description: str | None = None
    ) -> Iterator[tuple[int, int, str | None]]:
        """Yield the real sources and records, each with its description if that is not the source's own."""
        if source != _JOINED:
            yield source, record, description
            return
        members, own = self._joined[record]
        for member in members:
            yield from self.records(*member, description or own)
