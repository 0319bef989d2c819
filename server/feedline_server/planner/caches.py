"""The coordinator's books of the caches: which rows each has, and where they lie."""

from bisect import bisect_right
from collections.abc import Callable
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.elements.collate import objects
from feedline_protocol.hashing import Indices
from feedline_protocol.refs import Stored
from feedline_protocol.shm.segments import address_of
from feedline_server.memory.heap import ObjectStore, Segment

_ABSENT, _CLAIMED = 0, -1


class CacheRecord:
    """What the coordinator records of every kind of cache."""

    def __init__(self) -> None:
        self.readers: dict[object, Callable[[], None]] = {}  # The function that wakes each reader's job.
        self.addresses: list[int] = []  # It keeps the segments at these addresses.
        self.nbytes = 0
        self.is_full = False

    def wake_readers(self) -> None:
        for wake in self.readers.values():
            wake()


class InOrderCache(CacheRecord):
    """A cache that fills in order. Whichever reader needs more rows fills it. If that leaves, the next goes on."""

    def __init__(self) -> None:
        super().__init__()
        self.whole = False
        #: While a reader fills the cache, this appends the rows that its stage has finished.
        self.collect: Callable[[], None] | None = None
        self._segments: list[Segment] = []
        self._starts = [0]

    def __len__(self) -> int:
        return self._starts[-1]

    def append(self, segment: Segment | None, rows: int) -> None:
        if segment:  # A task that made no rows has none.
            self.addresses.append(address_of(segment.heap.file, segment.offset))
            self._segments.append(segment)
            self._starts.append(len(self) + rows)
            self.nbytes += segment.size

    def rows(self, position: int, limit: int) -> Stored:
        """Return up to `limit` rows from `position`, all from one segment."""
        n = bisect_right(self._starts, position) - 1
        first, count = position - self._starts[n], min(limit, self._starts[n + 1] - position)
        holds = objects([self._segments[n]])
        return Stored(np.array([self.addresses[n]]), np.array([first]), np.array([0, count]), holds)

    def copy_to(self, other: "ByPositionCache") -> None:
        for n, segment in enumerate(self._segments):
            other.put(np.arange(self._starts[n], self._starts[n + 1]), segment, keep=True)


class ByPositionCache(CacheRecord):
    """A cache that fills in any order. A reader claims the positions that it lacks, so each is made once.

    Rows for which there is no room, or that also went to disk, stay only until their claim is released.
    """

    def __init__(self, length: int, on_disk: NDArray[np.bool_] | None = None) -> None:
        super().__init__()
        self.on_disk = on_disk
        # A position has the number of its segment's slot, which is above 0, and its row there.
        self._slots, self._rows = np.zeros(length, np.int32), np.zeros(length, np.int32)
        self._segments, self._slot_addresses = np.empty(1, object), np.zeros(1, np.int64)
        self._unreleased = np.zeros(1, np.int64)  # the rows of each slot that is not kept
        self._free_slots: list[int] = []

    def lacks(self, positions: Indices) -> Indices:
        """Return the positions that cannot be read yet."""
        lacking: Indices = positions[self._slots[positions] <= _ABSENT]
        return lacking if self.on_disk is None else lacking[~self.on_disk[lacking]]

    def claim(self, lacking: Indices) -> Indices:
        """Return, once each and in their order, the positions that the caller must now make."""
        unclaimed = lacking[self._slots[lacking] == _ABSENT]
        self._slots[unclaimed], self._rows[unclaimed] = _CLAIMED, np.arange(len(unclaimed))
        return unclaimed[self._rows[unclaimed] == np.arange(len(unclaimed))]  # type: ignore[no-any-return]

    def put(self, positions: Indices, segment: Segment, keep: bool) -> None:
        if not self._free_slots:
            count = len(self._segments)
            self._free_slots = list(range(count, 2 * count))
            self._segments = np.append(self._segments, [None] * count)
            self._slot_addresses = np.pad(self._slot_addresses, (0, count))
            self._unreleased = np.pad(self._unreleased, (0, count))
        slot, address = self._free_slots.pop(), address_of(segment.heap.file, segment.offset)
        self._segments[slot], self._slot_addresses[slot] = segment, address
        self._slots[positions], self._rows[positions] = slot, np.arange(len(positions))
        if keep:
            self.addresses.append(address)
            self.nbytes += segment.size
        else:
            self._unreleased[slot] = len(positions)

    def release(self, claimed: Indices) -> None:
        slots = self._slots[claimed]
        passing = (slots > _ABSENT) & (self._unreleased[slots] > 0)
        self._slots[claimed[passing | (slots == _CLAIMED)]] = _ABSENT
        for slot, count in zip(*np.unique(slots[passing], return_counts=True), strict=True):
            self._unreleased[slot] -= count
            if not self._unreleased[slot]:
                self._segments[slot] = None
                self._free_slots.append(int(slot))

    def in_heap(self, positions: Indices) -> NDArray[np.bool_]:
        return self._slots[positions] > _ABSENT

    def rows(self, positions: Indices) -> Stored:
        slots, rows = self._slots[positions], self._rows[positions]
        (starts,) = np.append(True, (slots[1:] != slots[:-1]) | (rows[1:] != rows[:-1] + 1)).nonzero()
        slots, bounds = slots[starts], np.append(starts, len(positions))
        return Stored(
            self._slot_addresses[slots], rows[starts].astype(np.int64), bounds, self._segments[slots]
        )


_Key: TypeAlias = tuple[str, ObjectStore | None, bool]  # The flag says that the cache fills in any order.


class Caches:
    """The caches in the daemon's memory, each found by its input's fingerprint."""

    def __init__(self) -> None:
        self._by_key: WeakValueDictionary[_Key, CacheRecord] = WeakValueDictionary()
        # A dataset holds only its latest cache, since the old rows are useless once its files or functions change.
        self._by_payload: dict[int, CacheRecord] = {}

    def in_order(self, key: str, payload_id: int, store: ObjectStore | None) -> InOrderCache:
        cache = self._by_payload[payload_id] = self._by_key.setdefault((key, store, False), InOrderCache())
        assert isinstance(cache, InOrderCache)
        return cache

    def by_position(
        self, key: str, payload_id: int, store: ObjectStore | None, length: int
    ) -> ByPositionCache:
        cache = self._by_key.get((key, store, True))
        if not isinstance(cache, ByPositionCache):
            cache = self._by_key[key, store, True] = ByPositionCache(length)
            if isinstance(earlier := self._by_key.get((key, store, False)), InOrderCache):
                earlier.copy_to(cache)
        self._by_payload[payload_id] = cache
        return cache

    def has_room(self, cache: CacheRecord, segment: Segment, max_bytes: int | None) -> bool:
        if max_bytes is not None and cache.nbytes + segment.size > max_bytes:
            return False
        return not segment.is_overflow

    def release(self, payload_id: int) -> None:
        self._by_payload.pop(payload_id, None)

    def drop_lost(self, store: ObjectStore, addresses: set[int]) -> None:
        """Forget the caches that held these lost segments, so that their next readers fill new ones."""
        for key, cache in list(self._by_key.items()):
            if key[1] is store and not addresses.isdisjoint(cache.addresses):
                del self._by_key[key]
                self._by_payload = {n: other for n, other in self._by_payload.items() if other is not cache}
