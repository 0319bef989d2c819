"""What an Iterator reads from: a job on a daemon, or the same plan run in place."""

from collections.abc import Iterator
from typing import Any, Protocol


class Feed(Protocol):
    def next_run(self) -> tuple[int, Iterator[Any]] | None:
        """Wait for more elements. Return how many and an iterator over them, or None at the end."""

    def facts(self) -> dict[str, Any]: ...

    def interrupt(self) -> None:
        """Make a `next_run` that waits in another thread return None soon."""

    def close(self) -> None: ...


class Readable(Protocol):
    """A Dataset, as an Iterator sees it."""

    @property
    def element_spec(self) -> Any: ...

    def _open(self, epoch: int | None) -> tuple[Feed, int]:
        """Start the given epoch, or the next. Return its feed and its number."""
