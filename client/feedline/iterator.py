"""The iterator that trainers read from."""

import collections.abc
import threading
from collections.abc import Callable, Mapping
from itertools import islice
from time import perf_counter
from typing import Any, Protocol, Self

from feedline import checks
from feedline.checkpoints.states import checked
from feedline.devices.ahead import towards_device
from feedline.epoch import Epoch
from feedline.feed import Feed, FellBehind
from feedline.iterator_forms import HasSpec, Optional, check_fits, spec_from
from feedline_protocol.errors import DaemonGone, PipelineError
from feedline_protocol.failure import Failure
from feedline_protocol.plan import Node
from feedline_protocol.reporting.verdict import judge

_NOTHING: Any = object()
_NOT_STARTED = "this iterator has not started. Call its initializer first."
_MOST_LOSSES = 5  # of daemons, with no element between: this pipeline may be what ends them


class Readable(Protocol):
    """A Dataset, as an Iterator sees it."""

    _plan: Node

    @property
    def element_spec(self) -> Any: ...

    def _begin(self, epoch: int | None, state: Any, strict: bool) -> tuple[Epoch, Feed]:
        """Start the given epoch or that of the state, or else the next."""


class Iterator(HasSpec):
    """One epoch of a dataset. After an ElementError, `next` goes on with the following element.

    Threads may share it.
    """

    def __init__(self, dataset: Readable | None = None, spec: Any = None) -> None:
        """Make an iterator that an initializer must start. `iter(dataset)` gives one that has started."""
        self.epoch: int | None = None
        self._dataset, self._spec = dataset, spec
        self._feed: Feed | None = None
        self._epoch: Epoch | None = None
        self._reading = dataset
        self._lock = threading.RLock()
        self._reset()

    def _reset(self) -> None:
        self._run: collections.abc.Iterator[Any] = _NOTHING
        self._left = self._received = 0  # of the current run, and of all runs
        self._open, self._closing = True, False
        self._first_arrival = self._first_wait = self._waited = self._ended = 0.0

    def _start(
        self, dataset: Readable, epoch: int | None = None, state: Any = None, strict: bool = True
    ) -> Self:
        if state is None:
            self.close()
        deliver = towards_device(dataset._plan)
        begun, feed = dataset._begin(epoch, state, strict)  # a state that is refused leaves this as it was
        self.close()
        with self._lock:
            self._epoch, self.epoch, self._reading = begun, begun.number, dataset
            self._deliver, self._feed = deliver, deliver(feed)
            self._reset()
        return self

    @classmethod
    @checks.alias("spec", "output_types")
    def from_structure(cls, output_types: Any, output_shapes: Any = None) -> Self:
        """Make an iterator for any dataset whose elements fit a spec, or dtypes and shapes."""
        return cls(spec=spec_from(output_types, output_shapes))

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec if self._dataset else self._spec

    @checks.alias("ds", "dataset")
    def make_initializer(self, dataset: Readable, name: str | None = None) -> Callable[[], None]:
        """Return a function that starts this iterator on the next epoch of `dataset`."""
        if dataset is not self._dataset:
            check_fits(self.element_spec, dataset.element_spec)

        def initialize() -> None:
            self._start(dataset)

        return initialize

    @property
    def initializer(self) -> Callable[[], None]:
        if self._dataset is None:
            raise PipelineError("this iterator has no dataset of its own. Use make_initializer(dataset).")
        return self.make_initializer(self._dataset)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._lock:
            if not self._left:
                self._wait()
            self._left -= 1
            element = next(self._run)
            if not self._left:
                self._run = _NOTHING  # it holds the block
        if type(element) is Failure:
            raise element.error()
        return element

    get_next = next = __next__

    def get_next_as_optional(self) -> Optional:
        return Optional(*islice(self, 1))

    def _wait(self) -> None:
        if self._feed is None or self._epoch is None:
            raise PipelineError(_NOT_STARTED)
        if not self._open:
            raise StopIteration
        began, position = perf_counter(), self._epoch.start + self._received
        losses = 0
        while True:
            try:
                run = self._feed.next_run()
                break
            except FellBehind:
                self._feed.close()
                self._feed = self._deliver(self._epoch.open(position))
            except DaemonGone as lost:
                losses += 1
                if losses > _MOST_LOSSES:
                    raise
                try:
                    feed = self._epoch.reconnect(lost, position, lambda: self._closing)
                except DaemonGone:
                    if self._closing:  # by another thread
                        raise StopIteration from None
                    raise
                self._feed, dead = self._deliver(feed), self._feed
                dead.close()
        self._epoch.hear(self._feed.news, position)
        self._feed.news.clear()
        if run is None:
            self._waited += perf_counter() - began if self._received else 0
            self.close()
            raise StopIteration
        self._left, self._run = run
        if self._received:
            self._waited += perf_counter() - began
        else:
            self._first_arrival = perf_counter()
            self._first_wait = self._first_arrival - began
        self._received += self._left

    def state_dict(self) -> dict[str, Any]:
        """Say what has been received, in values that JSON can hold. This needs no daemon."""
        with self._lock:
            if self._epoch is None:
                raise PipelineError(_NOT_STARTED)
            return self._epoch.state(self._epoch.start + self._received - self._left)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go on from a state. Without `strict`, a mixture's weights may have changed, and datasets been added."""
        if self._reading is None:
            raise PipelineError(_NOT_STARTED)
        self._start(self._reading, None, checked(state), strict)

    def close(self) -> None:
        """End the job. Elements that were received stay valid."""
        self._closing = True
        if self._feed:
            self._feed.interrupt()
        with self._lock:
            self._received -= self._left
            self._ended = self._ended or perf_counter()
            self._open, self._left, self._run = False, 0, _NOTHING
            if self._feed:
                self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stats(self) -> dict[str, Any]:
        """Say where the time went. `bottleneck` is an operator's name, or "consumer"."""
        facts = self._feed.facts() if self._feed else {}
        elapsed = (self._ended or perf_counter()) - self._first_arrival if self._first_arrival else 0.0
        operators = [dict(entry) for entry in facts.get("operators", ())]
        # The first wait includes starting up, so only as much of it counts as the operators explain.
        first = min(self._first_wait, sum(entry["seconds"] for entry in operators) / max(1, self._received))
        wait_share = (self._waited + first) / (elapsed + first or 1)
        return judge(facts, wait_share) | {
            "prefetch": facts.get("prefetch", 0),
            "skipped": list(facts.get("skipped", ())),
            "elements": self._received - self._left,
            "wait_seconds": self._waited,
            "wait_share": wait_share,
            "operators": operators,
            "stages": list(facts.get("stages", ())),
            "choices": list(facts.get("choices", ())),
        }
