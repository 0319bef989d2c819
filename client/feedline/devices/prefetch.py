"""Keeping a few elements on their way to a device."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from feedline.devices import names
from feedline.devices.copiers import Copier, place_in_jax, place_in_torch
from feedline.feed import Feed
from feedline_engine.operators.tuning import destination_of
from feedline_engine.plan import Node
from feedline_protocol.failure import Failure


def device_wrapper(plan: Node) -> Callable[[Feed], Feed]:
    """Return a wrapper for each of an iterator's feeds. This raises at once if the plan's device is absent."""
    if not (last := destination_of(plan)):
        return lambda feed: feed
    return partial(DeviceFeed, _copier(last.device), last.ahead)


def _copier(name: str) -> Copier:
    if names.is_jax(name):
        return Copier(partial(place_in_jax, names.jax_target(name)))
    if (device := names.torch_device(name)).type != "cuda":
        return Copier(partial(place_in_torch, device))
    from feedline.devices.cuda import CudaCopier

    return CudaCopier(device)


class DeviceFeed:
    """Gives out one element at a time, so the iterator above it counts only what the trainer has received.

    Copies run asynchronously once they have begun, so this needs no thread.
    """

    def __init__(self, copier: Copier, ahead: int, feed: Feed) -> None:
        self._copier, self._ahead, self._feed = copier, ahead, feed
        self.progress_events = feed.progress_events
        self._begun: deque[Callable[[], Any]] = deque()
        self._arrived: deque[Any] = deque()
        self._ended = False
        self._error: Exception | None = None  # The feed's error is raised after the elements before it.

    @property
    def can_retry(self) -> bool:
        return self._feed.can_retry and self._error is None

    def next_elements(self) -> tuple[int, Iterator[Any]] | None:
        while len(self._begun) <= self._ahead and (self._arrived or self._fetch()):
            self._begun.append(self._begin(self._arrived[0]))
            self._arrived.popleft()  # This comes last, so that a Ctrl-C during the copy loses nothing.
        if self._begun:
            # A generator defers `finish`, so that a failed copy counts as that element's error.
            return 1, (finish() for finish in [self._begun.popleft()])
        error, self._error = self._error, None
        if error:
            raise error
        return None

    def _fetch(self) -> bool:
        while not (self._arrived or self._ended or self._error):
            try:
                run = self._feed.next_elements()
            except Exception as error:
                self._error = error
            else:
                self._ended = run is None
                self._arrived.extend(islice(run[1], run[0]) if run else ())
        return bool(self._arrived)

    def _begin(self, element: Any) -> Callable[[], Any]:
        if type(element) is Failure:
            return lambda: element
        try:
            return self._copier.begin(element)
        except Exception as error:
            error.add_note("It was raised as prefetch_to_device copied this element.")
            return partial(_raise, error)

    def stats(self) -> dict[str, Any]:
        return self._feed.stats()

    def interrupt(self) -> None:
        self._feed.interrupt()

    def close(self) -> None:
        self._begun.clear()
        self._arrived.clear()
        self._copier.wait()
        self._feed.close()


def _raise(error: Exception) -> None:
    raise error
