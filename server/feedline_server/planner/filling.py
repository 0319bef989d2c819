"""The stages and streams that fill caches.

A cache of an indexed input gives references that only name positions. They are reordered like any others, and
the stage that finally needs their values has the missing ones made first.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from feedline_engine.operators.caching import FIRST_EPOCH, Keeping, WriteChunks
from feedline_engine.plan import Node
from feedline_protocol.hashing import Indices, Pass, mix_all
from feedline_protocol.messages import Action, Done, Warned
from feedline_protocol.refs import Merged, Positions, Refs, Relabelled, as_indices, join, leaves, with_leaves
from feedline_server.autotune.estimates import TASK_BYTES
from feedline_server.planner.basic_streams import PositionStream
from feedline_server.planner.caches import ByPositionCache, CacheRecord, InOrderCache
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import PlannedTask
from feedline_server.planner.storing import StoredStream, StoringStage
from feedline_server.planner.stream import STRIDE, Backlog, OneToOneStream, QueueStream, Stream

_LEAST_SEGMENTS = 32  # A cache with a limit keeps whole segments, so each should be a small part of it.
_CHUNK_SECONDS = 0.2  # Each task makes a file and waits for the disk, so tasks should be few.


class _CacheStage(StoringStage):
    """Makes a cache's input. For a cache on disk, each task also writes its rows to the chunk store."""

    most_task_bytes = TASK_BYTES

    def __init__(self, scope: Scope, cache: Keeping, source: Stream) -> None:
        self.cache = cache
        on_disk = isinstance(cache, WriteChunks)
        if on_disk:
            self.action, self.least_task_seconds = Action.WRITE_CHUNKS, _CHUNK_SECONDS
        if cache.max_bytes:
            self.most_task_bytes = max(1, min(self.most_task_bytes, cache.max_bytes // _LEAST_SEGMENTS))
        super().__init__(scope, cache if on_disk else cache.input, source)
        self.unordered = False  # Rows are stored by position.

    def made_nodes(self) -> list[Node]:
        return list(self.cache.input.fused())

    def note_full(self, rows: CacheRecord) -> None:
        if not rows.is_full and not self.cache.max_bytes:
            self.scope.printed.append(Warned(self.cache.no_room()))
        rows.is_full = True


class ChunkWritingStage(_CacheStage):
    """Fills a chunk store in order. A last task then marks the store as complete."""

    def __init__(self, scope: Scope, cache: WriteChunks, source: Stream) -> None:
        super().__init__(scope, cache, source)
        self.position = cache.stored
        self._last_task: PlannedTask | None = None
        self._rows = CacheRecord()

    @property
    def exhausted(self) -> bool:
        return super().exhausted and self._last_task is not None

    def next_task(self, idle: Container[int]) -> PlannedTask | None:
        if self.source.ended and self._last_task is None and all(planned.done for planned in self.tasks):
            self._last_task = self.enqueue(Positions(self.node.id, range(0), Pass(0, 0)))
        return super().next_task(idle)

    def finish(self, planned: PlannedTask, done: Done) -> None:
        super().finish(planned, done)
        if not done.had_room:
            self.note_full(self._rows)
        if planned is self._last_task and done.measures[0]:
            self.scope.written[self.node.id] = self.position


class CacheStream(Stream):
    """Reads a cache that fills in order. If it needs more rows and no other reader is making them, it does so."""

    def __init__(
        self, node: Keeping, cache: InOrderCache, input_from: Callable[[int], Stream], scope: Scope
    ) -> None:
        super().__init__()
        self._node, self._cache, self._input_from, self._scope = node, cache, input_from, scope
        self._position = 0
        self._filler: _CacheStage | None = None
        self._rest: StoredStream | None = None  # the rows for which the cache has no room
        cache.readers[self] = scope.wake

    def remaining(self) -> int | None:
        return len(self._cache) - self._position if self._cache.whole else None

    def pull(self, limit: int) -> Refs | None:
        cache, parts = self._cache, list[Refs]()
        self._scope.agenda.ask_again = True  # Another job may be filling the cache.
        if self._position + limit > len(cache) and not cache.whole and not cache.is_full:
            if cache.collect is None:
                self._filler, cache.collect = self._open_stage(), self._collect
                self._filler.on_progress = cache.wake_readers
            cache.collect()
        while limit and self._position < len(cache):
            parts.append(cache.rows(self._position, limit))
            self._position, limit = self._position + len(parts[-1]), limit - len(parts[-1])
        self.ended = cache.whole and self._position == len(cache)
        if cache.is_full and limit:
            self._rest = self._rest or StoredStream(self._filler or self._open_stage())
            parts += filter(None, [self._rest.pull(limit)])
            self.ended = self._rest.ended
        return join(parts) if parts else None

    def _open_stage(self) -> _CacheStage:
        return _CacheStage(self._scope, self._node, self._input_from(len(self._cache)))

    def _collect(self) -> None:
        filler, cache = self._filler, self._cache
        assert filler
        while not cache.is_full and filler.tasks and (done := filler.tasks[0].done):
            segment = filler.tasks[0].segment
            if segment and not self._scope.caches.has_room(cache, segment, self._node.max_bytes):
                filler.note_full(cache)
            else:
                filler.pop_finished()
                cache.append(segment, done.produced)
            self._scope.wake()
        cache.whole = filler.exhausted and not cache.is_full

    def close(self) -> None:
        super().close()
        self._cache.readers.pop(self, None)
        if self._filler:
            self._collect()
            self._filler.close()
            self._filler.on_progress = None
            self._cache.collect = self._filler = None
            self._cache.wake_readers()
        if self._rest:
            self._rest.close()


@dataclass(slots=True)
class Cached(Refs):
    """Positions of a cache, which may not have them yet. These never leave the coordinator."""

    node: Keeping
    cache: ByPositionCache
    positions: Positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, chosen: Indices | slice) -> "Cached":
        return Cached(self.node, self.cache, self.positions[chosen])

    @classmethod
    def _join(cls, parts: "list[Cached]") -> "Cached":  # type: ignore[override]
        return replace(parts[0], positions=Positions._join([part.positions for part in parts]))

    def resolved(self) -> Refs:
        """Return references to the rows, which must all be there."""
        positions, pass_ = as_indices(self.positions.positions), self.positions.pass_

        def part(in_heap: int, chosen: Indices) -> Refs:
            return self.cache.rows(positions[chosen]) if in_heap else self.positions[chosen]

        rows: Refs
        if self.cache.on_disk is None:
            rows = self.cache.rows(positions)
        else:
            rows = Merged.of(self.cache.in_heap(positions).astype(np.int64), part)
        return Relabelled(rows, mix_all(pass_.keys, positions), self.node.id, positions)


class CachedPositionStream(OneToOneStream):
    def __init__(self, node: Keeping, cache: ByPositionCache, pass_: Pass) -> None:
        super().__init__(PositionStream(node, pass_))
        self._node, self._cache = node, cache

    def made_of(self, refs: Refs, first: int) -> Refs:
        assert isinstance(refs, Positions)
        return Cached(self._node, self._cache, refs)


class _ClaimStage(_CacheStage):
    """Makes claimed positions. It goes on whether or not its reader does, as others may be waiting for them."""

    def __init__(self, scope: Scope, node: Keeping, rows: ByPositionCache) -> None:
        self.claims, self._rows = QueueStream(), rows
        super().__init__(scope, node, self.claims)

    def finish(self, planned: PlannedTask, done: Done) -> None:
        assert isinstance(planned.refs, Positions)
        positions, rows = as_indices(planned.refs.positions)[: done.produced], self._rows
        super().finish(planned, done)
        self.remove(planned)
        assert planned.segment
        if rows.on_disk is None:
            had_room = self.scope.caches.has_room(rows, planned.segment, self.cache.max_bytes)
            rows.put(positions, planned.segment, keep=had_room)
        else:
            had_room = done.had_room
            rows.put(positions, planned.segment, keep=False)
            rows.on_disk[done.written] = True
        if not had_room:
            self.note_full(rows)
        rows.wake_readers()


@dataclass
class _Pending:
    refs: Refs
    claimed: list[tuple[ByPositionCache, Indices]] = field(default_factory=list)


class FillingStream(Stream):
    """Gives its source's references once their caches have the rows. It reads ahead to keep the workers busy."""

    def __init__(self, source: Stream, scope: Scope) -> None:
        super().__init__(source)
        self._source, self._scope = source, scope
        self._pending: deque[_Pending] = deque()
        self._ready = Backlog()
        self._stages: dict[ByPositionCache, _ClaimStage] = {}
        self._pending_count = self._claimed_count = 0
        self.ended = source.ended

    def remaining(self) -> int | None:
        left = 0 if self._source.ended else self._source.remaining()
        return None if left is None else left + self._pending_count + len(self._ready)

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        while len(self._ready) < limit and (self._pending or self._read(limit - len(self._ready))):
            if not self._claim(self._pending[0]):
                break
            self._ready.add(with_leaves(self._pending[0].refs, _resolved))
            self._release_first()
        while (count := self._read_ahead_count()) and self._read(count):
            self._claim(self._pending[-1])
        refs = self._ready.take(limit)
        if self._source.ended and not self._pending and not self._ready:
            self.close()
        return refs

    def _read(self, count: int) -> bool:
        if self._source.ended or (refs := self._source.pull(count)) is None:
            return False
        self._pending.append(_Pending(refs))
        self._pending_count += len(refs)
        return True

    def _read_ahead_count(self) -> int:
        """Return how many more references to read ahead: about one task's worth of missing rows, or none."""
        if not self._claimed_count or len(self._pending) >= self._scope.tuner.stalled_depth:
            return 0
        stage = max(self._stages.values(), key=lambda stage: stage.sizer.length)
        fitting = self._scope.read_ahead_bytes() // max(1, int(stage.sizer.bytes_each))
        if self._claimed_count >= min(stage.depth * stage.sizer.length, fitting):
            return 0
        for_a_task = stage.sizer.length * self._pending_count // self._claimed_count
        return max(1, min(for_a_task, 2 * self._pending_count, STRIDE))

    def _claim(self, pending: _Pending) -> bool:
        """Have the missing rows made. Return whether all are there."""
        is_ready = True
        for refs in _cached_in(pending.refs):
            cache = refs.cache
            if not len(lacking := cache.lacks(as_indices(refs.positions.positions))):
                continue
            is_ready = False
            self._scope.agenda.ask_again = True  # Another job may have claimed them.
            if cache not in self._stages:
                self._stages[cache] = _ClaimStage(self._scope, refs.node, cache)
                cache.readers[self] = self._scope.wake
            if len(claimed := cache.claim(lacking)):
                stage = self._stages[cache]
                stage.claims.waiting.add(Positions(stage.cache.input.id, claimed, FIRST_EPOCH))
                pending.claimed.append((cache, claimed))
                self._claimed_count += len(claimed)
                self._scope.agenda.add(stage)
        return is_ready

    def _release_first(self) -> None:
        pending = self._pending.popleft()
        self._pending_count -= len(pending.refs)
        for cache, claimed in pending.claimed:
            cache.release(claimed)
            self._claimed_count -= len(claimed)

    def close(self) -> None:
        super().close()
        self._ready = Backlog()
        while self._pending:
            self._release_first()
        while self._stages:
            cache, stage = self._stages.popitem()
            stage.close()
            del cache.readers[self]
            cache.wake_readers()


def _cached_in(refs: Refs) -> Iterator[Cached]:
    return (leaf for leaf in leaves(refs) if isinstance(leaf, Cached))


def _resolved(leaf: Refs) -> Refs:
    return leaf.resolved() if isinstance(leaf, Cached) else leaf
