"""What an Iterator reads from: a job on a daemon, or the same plan run in place."""

from collections.abc import Iterator
from typing import Any, Protocol

from feedline_protocol.messages import ProgressEvents


class JobEvicted(Exception):
    """The job has ended early through no fault. Another must go on from where it got to."""


class Feed(Protocol):
    #: What has come with the runs so far, for the journal. The reader empties it.
    progress_events: ProgressEvents

    @property
    def intact(self) -> bool:
        """After `next_run` has raised, as on Ctrl-C: whether it can be called again with no element lost."""

    def next_run(self) -> tuple[int, Iterator[Any]] | None:
        """Wait for more elements. Return how many and an iterator over them, or None at the end."""

    def facts(self) -> dict[str, Any]: ...

    def interrupt(self) -> None:
        """Make a `next_run` that waits in another thread return None soon."""

    def close(self) -> None: ...
