"""The iterator that trainers read from."""

import collections.abc
from time import perf_counter
from typing import Any, Self

from feedline.feed import Feed
from feedline_protocol.failure import Failure

_NOTHING: Any = object()
_STARVED_SHARE = 0.1  # of its time that a trainer must spend waiting for the pipeline to be the bottleneck


class Iterator:
    """One epoch of a dataset. After an ElementError, `next` goes on with the following element."""

    def __init__(self, feed: Feed, epoch: int) -> None:
        self.epoch = epoch
        self._feed = feed
        self._run: collections.abc.Iterator[Any] = iter(())
        self._left = self._received = 0  # of the current run, and of all runs
        self._open = True
        self._first_arrival = self._last_arrival = self._waited = 0.0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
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

    def _wait(self) -> None:
        if not self._open:
            raise StopIteration
        began = perf_counter()
        run = self._feed.next_run()
        if run is None:
            self.close()
            raise StopIteration
        self._left, self._run = run
        self._last_arrival = perf_counter()
        if self._received:
            self._waited += self._last_arrival - began
        else:
            self._first_arrival = self._last_arrival
        self._received += self._left

    def close(self) -> None:
        """End the job. Elements that were received stay valid."""
        self._received -= self._left
        self._open, self._left, self._run = False, 0, _NOTHING
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stats(self) -> dict[str, Any]:
        """Say where the time went. `bottleneck` is an operator's name, or "consumer"."""
        facts = self._feed.facts()
        operators = [dict(entry) for entry in facts.get("operators", ())]
        elapsed = (perf_counter() if self._open else self._last_arrival) - self._first_arrival
        starved = operators and self._waited >= _STARVED_SHARE * elapsed
        return {
            "bottleneck": max(operators, key=lambda entry: entry["seconds"])["name"]
            if starved
            else "consumer",
            "prefetch": facts.get("prefetch", 0),
            "skipped": list(facts.get("skipped", ())),
            "elements": self._received - self._left,
            "wait_seconds": self._waited,
            "operators": operators,
        }
