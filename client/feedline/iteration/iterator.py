"""The iterator that trainers read from, in all of tf.data's forms."""

import collections.abc
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain, islice
from time import perf_counter
from typing import Any, Protocol, Self

from feedline import checks
from feedline.checkpoint.recording import refuse_stateless
from feedline.checkpoint.states import checked
from feedline.devices.prefetch import device_wrapper
from feedline.feed import Feed, JobEvicted
from feedline.iteration.epoch import Epoch
from feedline.iteration.specs import HasSpec, check_fits, spec_from
from feedline_engine.plan import Node
from feedline_engine.process.signals import signals_deferred
from feedline_engine.reporting.statistics import judge
from feedline_protocol.errors import DaemonGone, ElementError, PipelineError
from feedline_protocol.failure import Failure
from feedline_protocol.locks import Lock

_NOTHING: Any = object()
_NOT_STARTED = "this iterator has not started. Call its initializer first."
_REOPEN_SECONDS = 2.0
_MOST_LOSSES = 5  # After so many lost daemons with no element between, this pipeline may be the cause.


class Optional:
    """What `Iterator.get_next_as_optional` returns: the next element, or nothing at the end."""

    def __init__(self, *value: Any) -> None:
        self._value = value

    def has_value(self) -> bool:
        return bool(self._value)

    def get_value(self) -> Any:
        if not self._value:
            raise PipelineError("this Optional is empty: the iterator had ended. Check has_value() first.")
        return self._value[0]


class Readable(Protocol):
    """A Dataset, as an Iterator sees it."""

    _plan: Node

    @property
    def element_spec(self) -> Any: ...

    def _begin(self, epoch: int | None, state: Any, strict: bool) -> tuple[Epoch, Feed]:
        """Start the given epoch or that of the state, or else the next."""


class Iterator(HasSpec):
    """One epoch of a dataset. `iter(dataset)` makes one, and the end of a `with` block closes it.

    After an `ElementError`, `next` goes on with the following element. After a Ctrl-C, it goes on with the element
    that was awaited. Threads may share it. `get_next()` and `next()` are tf.data's names for `next(iterator)`.

    Attributes:
        epoch: The number of the epoch that it reads, or None before it has started.
    """

    def __init__(self, dataset: Readable | None = None, spec: Any = None) -> None:
        self.epoch: int | None = None
        self._dataset, self._spec = dataset, spec
        self._feed: Feed | None = None
        self._current_dataset = dataset
        self._lock = Lock(reentrant=True)
        self._reset(None)

    def _reset(self, epoch: Epoch | None) -> None:
        self._epoch = epoch
        self._run: collections.abc.Iterator[Any] = _NOTHING
        self._received = 0  # This counts the elements of all runs so far.
        self._left = 0  # So many of the current run's elements have not been taken yet.
        self._open, self._closing, self._must_reopen = True, False, False
        self._first_arrival = self._first_wait = self._waited = self._ended = 0.0

    def _start(
        self, dataset: Readable, epoch: int | None = None, state: Any = None, strict: bool = True
    ) -> Self:
        if state is None:  # With a state, the present epoch stays open until that state is accepted.
            self.close()
        deliver = device_wrapper(dataset._plan)
        begun, feed = dataset._begin(epoch, state, strict)
        self.close()
        with self._lock:
            self.epoch, self._current_dataset = begun.number, dataset
            self._deliver, self._feed = deliver, deliver(feed)
            self._reset(begun)
        return self

    @classmethod
    @checks.alias("spec", "output_types")
    def from_structure(cls, output_types: Any, output_shapes: Any = None) -> Self:
        """Make an iterator that `make_initializer` can start on any dataset whose elements fit a spec.

        Args:
            output_types: The spec, or the elements' dtypes. It may also be given as `spec`.
            output_shapes: The shapes that go with dtypes.

        Examples:
            >>> iterator = fl.Iterator.from_structure(fl.TensorSpec([None], np.int64))
            >>> start_training = iterator.make_initializer(Dataset.range(6).batch(3))
            >>> start_training()
            >>> print(*iterator)
            [0 1 2] [3 4 5]
        """
        return cls(spec=spec_from(output_types, output_shapes))

    @property
    def element_spec(self) -> Any:
        """The elements' structure, with an `fl.TensorSpec` or `fl.DatasetSpec` for each leaf."""
        return self._dataset.element_spec if self._dataset else self._spec

    @checks.alias("ds", "dataset")
    def make_initializer(self, dataset: Readable, name: str | None = None) -> Callable[[], None]:
        """Return a function that starts this iterator on the next epoch of a dataset.

        Args:
            dataset: A dataset whose elements fit this iterator's spec. It may also be given as `ds`.
            name: Unused.
        """
        if dataset is not self._dataset:
            check_fits(self.element_spec, dataset.element_spec)

        def initialize() -> None:
            self._start(dataset)

        return initialize

    @property
    def initializer(self) -> Callable[[], None]:
        """A function that starts this iterator on the next epoch of its own dataset."""
        if self._dataset is None:
            raise PipelineError("this iterator has no dataset of its own. Use make_initializer(dataset).")
        return self.make_initializer(self._dataset)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        """Return the next element, as `next(iterator)` does, or raise `StopIteration` at the epoch's end."""
        # Python runs signal handlers as a call returns. The loops take an element with no call, so that it is
        # always either counted and in `element`, or neither.
        element = _NOTHING
        try:
            with self._lock:
                while element is _NOTHING:
                    if not self._left:
                        self._wait()
                    try:
                        for element in self._run:  # noqa: B007
                            self._left -= 1
                            break
                        else:  # An exception has ended the run early.
                            self._drop_run()
                    except Exception:  # This element could not be unpacked or copied, and counts as failed.
                        self._left -= 1
                        raise
                    except BaseException:
                        self._drop_run()
                        raise
                if not self._left:
                    self._run = _NOTHING  # The run holds its block, which should be released now.
            if type(element) is not Failure:
                return element
            error = element.error()
        except BaseException:
            if element is not _NOTHING:
                self._put_back(element)
            raise
        raise error

    def _put_back(self, element: Any) -> None:
        """Make `next` give again an element that a Ctrl-C kept from the trainer."""
        with self._lock:
            if self._open:
                self._run = chain([element], self._run if self._left else ())
                self._left += 1

    def _drop_run(self) -> None:
        """Give up the rest of the current run. A new job will make those elements again."""
        self._received, self._left, self._run = self._received - self._left, 0, _NOTHING
        self._must_reopen = True

    get_next = next = __next__

    def get_next_as_optional(self) -> Optional:
        """Return an object with `has_value()`, which is false at the end, and `get_value()`, the next element."""
        return Optional(*islice(self, 1))

    def skip(self, n: int) -> int:
        """Pass over the next elements, and return how many there were. It makes only what decides the order.

        With `distribute`, call it on every rank at the same step.

        Args:
            n: How many elements to pass over, failed ones included.

        Examples:
            >>> iterator = iter(Dataset.range(100).batch(2))
            >>> print(iterator.skip(20), next(iterator))
            20 [40 41]
        """
        count = checks.integer(n, "skip's n", 0)
        with self._lock:
            return self._skip(count)

    def _skip(self, count: int) -> int:
        if self._feed is None or self._epoch is None:
            raise PipelineError(_NOT_STARTED)
        first = self._taken
        while self._open and self._taken < first + count:
            before = self._taken
            missing = first + count - before
            if missing > self._left and self._epoch.can_skip:
                self._drop_run()
                self._feed.close()
                for skipped in self._epoch.skip(self._epoch.start + self._received, missing):
                    self._received += skipped
                break
            with suppress(ElementError, StopIteration):
                next(self)
            if self._taken == before and self._open:
                next(self)  # That error has ended the iteration, so the caller must see it.
        return self._taken - first

    @property
    def _taken(self) -> int:
        return self._received - self._left

    def _wait(self) -> None:
        """Wait for the next run of elements, or raise StopIteration."""
        if self._feed is None or self._epoch is None:
            raise PipelineError(_NOT_STARTED)
        if not self._open:
            raise StopIteration
        began, position = perf_counter(), self._epoch.start + self._received
        if self._must_reopen:
            self._reopen(position)
        try:
            run = self._next_elements(position)
            if run is None and not position and not self._closing:
                self._epoch.check_empty_epoch()
            self._epoch.record_progress(self._feed.progress_events, position)
            self._feed.progress_events.clear()
            arrival = perf_counter()
        except BaseException:
            self._must_reopen = not self._feed.can_retry
            raise
        if run is None:
            if self._received:
                self._waited += arrival - began
            self.close()
            raise StopIteration
        self._left, self._run = run
        if self._first_arrival:
            self._waited += arrival - began
        else:
            self._first_arrival, self._first_wait = arrival, arrival - began
        self._received += self._left

    def _reopen(self, position: int) -> None:
        """Replace a job that was interrupted with elements in hand by one that starts at the first of them."""
        assert self._feed and self._epoch
        try:
            refuse_stateless(self._epoch.plan)
        except PipelineError as reason:
            raise PipelineError(
                f"this iterator was interrupted, as by Ctrl-C, and cannot go on without losing elements: {reason} "
                "Or start a new iterator."
            ) from None
        with signals_deferred(_REOPEN_SECONDS):  # Another Ctrl-C would leave a job that nobody closes.
            self._feed.close()
            self._feed, self._must_reopen = self._deliver(self._epoch.open(position)), False

    def _next_elements(self, position: int) -> tuple[int, collections.abc.Iterator[Any]] | None:
        """Ask the feed for a run, and replace the feed if its job was evicted or its daemon lost."""
        assert self._feed and self._epoch
        losses = 0
        while True:
            try:
                return self._feed.next_elements()
            except JobEvicted:
                self._feed.close()
                self._feed = self._deliver(self._epoch.open(position))
            except DaemonGone as lost:
                losses += 1
                if losses > _MOST_LOSSES:
                    raise
                try:
                    feed = self._epoch.reconnect(lost, position, lambda: self._closing)
                except DaemonGone:
                    if self._closing:  # Another thread has closed this iterator.
                        raise StopIteration from None
                    raise
                self._feed, dead = self._deliver(feed), self._feed
                dead.close()

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint of what the trainer has received, in values that JSON can hold.

        This needs no daemon, and answers even while another thread waits in `next`. Prefetched elements do not count.

        Examples:
            >>> dataset = Dataset.range(5)
            >>> iterator = iter(dataset)
            >>> print(next(iterator), "|", *dataset.iterator(state=iterator.state_dict()))
            0 | 1 2 3 4
        """
        return self._state_before(0)

    def _state_before(self, unused: int) -> dict[str, Any]:
        """Return the state without the last `unused` elements, which a framework has read ahead."""
        return self._at_position(lambda epoch, taken: epoch.state(epoch.start + max(0, taken - unused)))

    def _at_position(self, read: Callable[[Epoch, int], dict[str, Any]]) -> dict[str, Any]:
        """Call `read` with the epoch and the number of elements taken, without waiting for a thread in `next`."""
        while epoch := self._epoch:
            with epoch.lock:
                # Threads switch only at calls and loops. There is none between these reads of `_epoch`, `_received`
                # and `_left`, nor between their writes, so the three agree.
                if self._epoch is epoch:
                    return read(epoch, self._received - self._left)
        raise PipelineError(_NOT_STARTED)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go on from a checkpoint. The dataset's next `iter` then reads the epoch after the checkpoint's.

        Args:
            state: What `state_dict` returned. A state that is refused leaves this iterator as it was.
            strict: False accepts a new or changed `filter`, and a mixture's new weights or datasets. It also keeps each
                Variable's present value. Nothing that was delivered comes again.
        """
        if self._current_dataset is None:
            raise PipelineError(_NOT_STARTED)
        self._start(self._current_dataset, None, checked(state), strict)

    def close(self) -> None:
        """End the epoch, and free its work in the daemon. Elements that were received stay valid."""
        self._closing = True
        if self._feed:
            self._feed.interrupt()
        with self._lock:
            self._ended = self._ended or perf_counter()
            self._received -= self._left
            self._open, self._left, self._run = False, 0, _NOTHING
            if self._feed:
                self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stats(self) -> dict[str, Any]:
        """Return statistics that say where the time went.

        `verdict` says in a sentence why the trainer waits, and `bottleneck` is an operator's name or "consumer".
        The other keys include `elements`, `wait_seconds`, `wait_share`, `prefetch`, `skipped`, `operators`,
        `stages` and `choices`. `sources` has the `documents`, `tokens` and `passes` of each dataset in a mixture,
        and `packing` the documents and tokens that `pack` has cut or dropped.
        """
        report = self._feed.stats() if self._feed else {}
        elapsed = (self._ended or perf_counter()) - self._first_arrival if self._first_arrival else 0.0
        operators = [dict(entry) for entry in report.get("operators", ())]
        # The first wait includes starting up, so only as much of it counts as the operators explain.
        first = min(self._first_wait, sum(entry["seconds"] for entry in operators) / max(1, self._received))
        wait_share = (self._waited + first) / (elapsed + first or 1)
        tokens, counts = dict(report.get("tokens", ())), {}
        if self._epoch:
            counts = self._at_position(lambda epoch, taken: epoch.counts(epoch.start + taken, tokens))
        return {
            **judge(report, wait_share),
            **counts,
            "prefetch": report.get("prefetch", 0),
            "skipped": list(report.get("skipped", ())),
            "elements": self._received - self._left,
            "wait_seconds": self._waited,
            "wait_share": wait_share,
            "operators": operators,
            "stages": list(report.get("stages", ())),
            "choices": list(report.get("choices", ())),
        }
