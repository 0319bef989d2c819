"""The interface that an Iterator reads from: a job on a daemon, or the same plan run in this process."""

from collections.abc import Iterator
from typing import Any, Protocol

from feedline_protocol.messages import ProgressEvents


class JobEvicted(Exception):
    """The daemon has ended the job early, with no error. The iterator must resume it in a new job."""


class Feed(Protocol):
    #: The events that came with the runs so far. The iterator moves them to the journal.
    progress_events: ProgressEvents

    @property
    def can_retry(self) -> bool:
        """After `next_elements` has raised, as on Ctrl-C: whether it can be called again with no element lost."""

    def next_elements(self) -> tuple[int, Iterator[Any]] | None:
        """Wait for a run of elements. Return its length and an iterator over it, or None at the end."""

    def stats(self) -> dict[str, Any]:
        """Return the job's statistics."""

    def interrupt(self) -> None:
        """Make a `next_elements` that waits in another thread return None soon."""

    def close(self) -> None: ...
