"""Caches in the daemon's memory: one copy for every job whose pipeline has the same fingerprint."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from weakref import WeakValueDictionary

from feedline_protocol.layout.pieces import address_of
from feedline_protocol.refs import Refs, Stored, join
from feedline_server.memory.heap import ObjectStore, Piece
from feedline_server.planner.scope import Scope
from feedline_server.planner.storing import StoringStage, piece_rows
from feedline_server.planner.stream import Stream


class CachedRows:
    """Whichever reader needs more rows fills the cache, in its own job. If it leaves, the next goes on."""

    def __init__(self) -> None:
        self.whole = False
        self.filler: StoringStage | None = None
        self.readers: dict[CacheStream, Scope] = {}
        self._pieces: list[Piece | None] = []
        self._starts = [0]

    def __len__(self) -> int:
        return self._starts[-1]

    def rows(self, position: int, limit: int) -> Stored:
        number = bisect_right(self._starts, position) - 1
        first = position - self._starts[number]
        return piece_rows(
            self._pieces[number], first, min(first + limit, self._starts[number + 1] - self._starts[number])
        )

    def holds_any(self, addresses: set[int]) -> bool:
        return any(address_of(piece.heap.file, piece.offset) in addresses for piece in self._pieces if piece)

    def harvest(self) -> None:
        if not self.filler:
            return
        while run := self.filler.pop_finished():
            assert run.done
            self._pieces.append(run.piece)
            self._starts.append(len(self) + run.done.produced)
            self.filler.scope.wake()
        self.whole = self.filler.exhausted

    def wake_readers(self) -> None:
        for scope in self.readers.values():
            scope.wake()


class CacheStream(Stream):
    def __init__(self, cache: CachedRows, open_filler: Callable[[int], StoringStage], scope: Scope) -> None:
        super().__init__()
        self._cache, self._open_filler = cache, open_filler
        self._position = 0
        self._filler: StoringStage | None = None
        cache.readers[self] = scope

    def remaining(self) -> int | None:
        return len(self._cache) - self._position if self._cache.whole else None

    def pull(self, limit: int) -> Refs | None:
        cache, parts = self._cache, []
        if self._position + limit > len(cache) and not cache.whole:
            if cache.filler is None:
                cache.filler = self._filler = self._open_filler(len(cache))
                self._filler.on_progress = cache.wake_readers
            cache.harvest()
        while limit and self._position < len(cache):
            parts.append(cache.rows(self._position, limit))
            self._position, limit = self._position + len(parts[-1]), limit - len(parts[-1])
        self.ended = cache.whole and self._position == len(cache)
        return join(parts) if parts else None

    def close(self) -> None:
        super().close()
        self._cache.readers.pop(self, None)
        if self._filler:
            self._cache.harvest()
            self._filler.close()
            self._filler.on_progress = None
            self._cache.filler = self._filler = None
            self._cache.wake_readers()


class Caches:
    def __init__(self) -> None:
        self._by_key: WeakValueDictionary[tuple[str, ObjectStore | None], CachedRows] = WeakValueDictionary()
        # A dataset holds only its latest: once its files or functions change, it has no use for the old rows.
        self._by_parcel: dict[int, CachedRows] = {}

    def get(self, key: str, parcel: int, store: ObjectStore | None) -> CachedRows:
        cache = self._by_parcel[parcel] = self._by_key.setdefault((key, store), CachedRows())
        return cache

    def release(self, parcel: int) -> None:
        self._by_parcel.pop(parcel, None)

    def drop_lost(self, store: ObjectStore, addresses: set[int]) -> None:
        """The next reader of a cache that held one of these pieces fills a new one."""
        for (key, place), cache in list(self._by_key.items()):
            if place is store and cache.holds_any(addresses):
                del self._by_key[key, place]
                self._by_parcel = {n: other for n, other in self._by_parcel.items() if other is not cache}
