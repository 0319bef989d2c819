"""Debug mode: running a plan in the calling thread, through each operator's sequential definition."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from feedline_engine.call_seeds import caller_for
from feedline_engine.lineage import Lineage
from feedline_engine.operators.tuning import options_of, runtime_for
from feedline_engine.plan import Node
from feedline_engine.reporting.statistics import operator_stats
from feedline_engine.runtime import Item, is_inside_pipeline, next_inside_pipeline
from feedline_protocol.elements.copying import private_copy
from feedline_protocol.failure import Disagreement, Failure
from feedline_protocol.hashing import Pass

_enabled = False


def enable_debug_mode(enabled: bool = True) -> None:
    """Make new iterators run everything in the calling thread, so that `pdb` works. The output is the same.

    No daemon is used, `share` does not share, and `element_timeout` is ignored.

    Args:
        enabled: False goes back to the daemon.
    """
    global _enabled
    _enabled = enabled


def runs_in_place() -> bool:
    """Whether iterators run in this thread: in debug mode, and inside a pipeline's function."""
    return _enabled or is_inside_pipeline()


def in_debug_mode() -> bool:
    """Whether debug mode applies here. Inside a pipeline's function, it makes no difference."""
    return _enabled and not is_inside_pipeline()


class LocalJob:
    """A Feed that runs its plan in this thread, one element at a time."""

    def __init__(self, plan: Node, epoch: int, rest: Node | None) -> None:
        """`rest` is the part of `plan` that is left to run, if any is."""
        self._plan, self._runtime = plan, runtime_for(plan)
        self._runtime.meters_calls = True
        # Inside another pipeline's function, that call's seed covers this dataset's draws too.
        self._runtime.caller = None if is_inside_pipeline() else caller_for(plan)
        self._worker_env = options_of(plan).get("worker_env", {})
        self._skipped: list[str] = []
        self._failure: Failure | None = None
        self.progress_events = self._runtime.progress_events
        self._items = rest.iterate(self._runtime, Pass.of_epoch(epoch)) if rest else iter(())

    @property
    def can_retry(self) -> bool:
        return self._failure is not None  # Any other exception has ended the operators' generators.

    def next_records(self) -> list[tuple[int, int, str | None]] | None:
        """Make the next element, and return the source, record and any description of all that went into it."""
        lineage = self._runtime.lineage = Lineage()
        item = self._next_item()
        return None if item is None else list(dict.fromkeys(lineage.records(item.source, item.record)))

    def next_elements(self) -> tuple[int, Iterator[Any]] | None:
        item = self._next_item()
        return None if item is None else (1, iter([private_copy(item.value)]))

    def _next_item(self) -> Item | None:
        caller = self._runtime.caller
        session = caller.session(in_worker=False) if caller else nullcontext()
        with session, _environment(self._worker_env):
            try:
                item = next_inside_pipeline(self._runtime.variables, self._items)
            except Disagreement as error:
                self._failure = error.failure
        if self._failure:
            raise self._failure.error()
        for summary, warn in self._runtime.skipped:
            self._skipped.append(summary)
            if warn:
                logging.getLogger("feedline").warning("Skipped an element: %s", summary)
        self._runtime.skipped.clear()
        return item

    def stats(self) -> dict[str, Any]:
        meter = self._runtime.meter
        operators = operator_stats(self._plan, meter, 1, {})
        return {"skipped": self._skipped, "operators": operators, "tokens": list(meter.tokens.items())}

    def interrupt(self) -> None:
        """A function that is running in place cannot be stopped."""

    def close(self) -> None:
        self._items = iter(())


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
