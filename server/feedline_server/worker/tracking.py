"""Recording the files that a task reads, for each cache on disk that it helps to fill."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from feedline_protocol.operators.caching import Shelve
from feedline_protocol.runtime import Runtime
from feedline_protocol.transport.messages import Action, Task


def _caches_fed_by(runtime: Runtime, task: Task) -> list[Shelve]:
    """Nodes are numbered after their inputs, so those that feed one come just before it."""
    first = task.node if task.action == Action.SHELVE else task.node + 1
    return [
        later
        for later in runtime.nodes[first:]
        if type(later) is Shelve and later.tracks_files and later.id - later.extent < task.node
    ]


def tracking_files(runtime: Runtime, task: Task) -> AbstractContextManager[None]:
    caches = _caches_fed_by(runtime, task)
    return _tracking(runtime, caches) if caches else nullcontext()


@contextmanager
def _tracking(runtime: Runtime, caches: list[Shelve]) -> Iterator[None]:
    with ExitStack() as stack:
        for cache in caches:
            tracker = cache.tracker(runtime)
            stack.callback(cache.record_files, tracker)
            stack.enter_context(tracker)
        yield
