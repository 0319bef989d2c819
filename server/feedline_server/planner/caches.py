"""The caches in the daemon's memory. Each is a list of segments, found by its input's fingerprint."""

from bisect import bisect_right
from collections.abc import Callable
from weakref import WeakValueDictionary

import numpy as np

from feedline_protocol.elements.collate import objects
from feedline_protocol.refs import Stored
from feedline_protocol.shm.segments import address_of
from feedline_server.memory.heap import ObjectStore, Segment


class CachedRows:
    """One cache. Whichever reader needs more rows fills it, in its own job. If that leaves, the next goes on."""

    def __init__(self) -> None:
        self.whole = False
        #: While a reader fills the cache, this appends the rows that its stage has finished.
        self.collect: Callable[[], None] | None = None
        self.readers: dict[object, Callable[[], None]] = {}  # The function that wakes each reader's job.
        self.addresses: list[int] = []
        self._segments: list[Segment] = []
        self._starts = [0]

    def __len__(self) -> int:
        return self._starts[-1]

    def append(self, segment: Segment | None, rows: int) -> None:
        if segment:  # A task that made no rows has none.
            self.addresses.append(address_of(segment.heap.file, segment.offset))
            self._segments.append(segment)
            self._starts.append(len(self) + rows)

    def rows(self, position: int, limit: int) -> Stored:
        """Return up to `limit` rows from `position`, all from one segment."""
        n = bisect_right(self._starts, position) - 1
        first, count = position - self._starts[n], min(limit, self._starts[n + 1] - position)
        holds = objects([self._segments[n]])
        return Stored(np.array([self.addresses[n]]), np.array([first]), np.array([0, count]), holds)

    def wake_readers(self) -> None:
        for wake in self.readers.values():
            wake()


class Caches:
    def __init__(self) -> None:
        self._by_key: WeakValueDictionary[tuple[str, ObjectStore | None], CachedRows] = WeakValueDictionary()
        # A dataset holds only its latest cache, since the old rows are useless once its files or functions change.
        self._by_payload: dict[int, CachedRows] = {}

    def get(self, key: str, payload_id: int, store: ObjectStore | None) -> CachedRows:
        cache = self._by_payload[payload_id] = self._by_key.setdefault((key, store), CachedRows())
        return cache

    def release(self, payload_id: int) -> None:
        self._by_payload.pop(payload_id, None)

    def drop_lost(self, store: ObjectStore, addresses: set[int]) -> None:
        """Forget the caches that held these lost segments, so that their next readers fill new ones."""
        for (key, place), cache in list(self._by_key.items()):
            if place is store and not addresses.isdisjoint(cache.addresses):
                del self._by_key[key, place]
                self._by_payload = {n: other for n, other in self._by_payload.items() if other is not cache}
