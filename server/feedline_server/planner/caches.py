"""Streams that keep elements: caches in the daemon's memory and on disk, and weighted samples."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Container
from weakref import WeakValueDictionary

import numpy as np

from feedline_engine.operators.ordering import Sample
from feedline_engine.plan import Node
from feedline_protocol.hashing import Pass, mix_all
from feedline_protocol.messages import Action, Done
from feedline_protocol.refs import Positions, Refs, Relabelled, Stored, join
from feedline_protocol.shm.segments import address_of
from feedline_server.autotune.estimates import TASK_BYTES
from feedline_server.memory.heap import ObjectStore, Segment
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import Run
from feedline_server.planner.storing import StoringStage, segment_rows
from feedline_server.planner.stream import STRIDE, Backlog, OneForOne, Stream


class CachedRows:
    """Whichever reader needs more rows fills the cache, in its own job. If it leaves, the next goes on."""

    def __init__(self) -> None:
        self.whole = False
        self.filler: StoringStage | None = None
        self.readers: dict[CacheStream, Scope] = {}
        self._segments: list[Segment | None] = []
        self._starts = [0]

    def __len__(self) -> int:
        return self._starts[-1]

    def rows(self, position: int, limit: int) -> Stored:
        number = bisect_right(self._starts, position) - 1
        first = position - self._starts[number]
        return segment_rows(
            self._segments[number], first, min(first + limit, self._starts[number + 1] - self._starts[number])
        )

    def holds_any(self, addresses: set[int]) -> bool:
        return any(
            address_of(segment.heap.file, segment.offset) in addresses
            for segment in self._segments
            if segment
        )

    def harvest(self) -> None:
        if not self.filler:
            return
        while run := self.filler.pop_finished():
            assert run.done
            self._segments.append(run.segment)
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
        self._by_payload: dict[int, CachedRows] = {}

    def get(self, key: str, payload: int, store: ObjectStore | None) -> CachedRows:
        cache = self._by_payload[payload] = self._by_key.setdefault((key, store), CachedRows())
        return cache

    def release(self, payload: int) -> None:
        self._by_payload.pop(payload, None)

    def drop_lost(self, store: ObjectStore, addresses: set[int]) -> None:
        """The next reader of a cache that held one of these pieces fills a new one."""
        for (key, place), cache in list(self._by_key.items()):
            if place is store and cache.holds_any(addresses):
                del self._by_key[key, place]
                self._by_payload = {n: other for n, other in self._by_payload.items() if other is not cache}


_CHUNK_SECONDS = 0.2  # each task makes a file and waits for the disk, so they are longer than others


class RenumberedStream(OneForOne):
    """Rows as the records of `node`, from number `start`."""

    def __init__(self, node: Node, source: Stream, reading: Pass, start: int = 0) -> None:
        super().__init__(source)
        self._node, self._reading, self._start = node, reading, start

    def made_of(self, refs: Refs, first: int) -> Refs:
        records = np.arange(len(refs)) + (self._start + first)
        return Relabelled(refs, mix_all(self._reading.keys, records), self._node.id, records)


class ChunkWritingStage(StoringStage):
    """Each task writes its rows to the shelf too. When all have, one more marks the shelf as whole."""

    action = Action.WRITE_CHUNKS
    most_task_bytes = TASK_BYTES
    least_task_seconds = _CHUNK_SECONDS

    def __init__(self, scope: Scope, node: Node, source: Stream, start: int) -> None:
        super().__init__(scope, node, source)
        self.position = start
        self.unordered = False  # rows are keyed by their place on the shelf
        self._sealing: Run | None = None

    def made_nodes(self) -> list[Node]:
        return list(self.node.input.fused())

    @property
    def exhausted(self) -> bool:
        return super().exhausted and self._sealing is not None

    def next_run(self, idle: Container[int]) -> Run | None:
        if self.source.ended and self._sealing is None and all(run.done for run in self.runs):
            self._sealing = self.enqueue(Positions(self.node.id, range(0), Pass(0, 0)))
        return super().next_run(idle)

    def finish(self, run: Run, done: Done) -> None:
        super().finish(run, done)
        if run is self._sealing and done.measures[0]:
            self.scope.written[self.node.id] = self.position


class SampleStream(Stream):
    """A sample of an input that has no positions: all of its references are gathered first."""

    def __init__(self, node: Sample, source: Stream, reading: Pass, scope: Scope) -> None:
        super().__init__(source)
        self._node, self._source, self._reading, self._scope = node, source, reading, scope
        self._arrived, self._position = Backlog(), 0
        self._all: Refs | None = None

    def remaining(self) -> int:
        return self._node.samples - self._position

    def pull(self, limit: int) -> Refs | None:
        if not self._source.ended and (refs := self._source.pull(STRIDE)) is not None:
            self._arrived.add(refs)
            self._scope.unfinished = True
        if self._source.ended and self._all is None:
            self._all = self._arrived.take(len(self._arrived))
        if self._all is None or not self.remaining():
            self.ended = self._source.ended
            return None
        positions = np.arange(self._position, self._position + min(limit, self.remaining()))
        self._position += len(positions)
        self.ended = not self.remaining()
        drawn = self._all[self._node.draws(positions, self._reading)]
        return Relabelled(drawn, mix_all(self._reading.keys, positions))
