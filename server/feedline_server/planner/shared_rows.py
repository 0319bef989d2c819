"""A window on one computation's references, for readers in several jobs.

Sharing is only a saving. A reader that the window has left behind lapses, and its trainer resumes in another.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Hashable
from typing import NamedTuple

from feedline_engine.operators.trainers import Share
from feedline_protocol.messages import Address, Evicted, ProgressEvents, Refused
from feedline_protocol.refs import Refs, join
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import Nothing, Stream

_LEAST_CHUNK = 1024
_CHUNKS_IN_STEP = 3  # that a reader may be ahead, with `consumers`
_REFERENCE_BYTES = 32


class _Chunk(NamedTuple):
    start: int
    refs: Refs
    weight: int  # the bytes that had been made before it


class SharedRows:
    source: Stream

    def __init__(
        self, node: Share, scope: Scope, wake_stages: Callable[[], None], most_bytes: Callable[[], int]
    ) -> None:
        self.scope, self._wake_stages, self._most_bytes = scope, wake_stages, most_bytes
        self.splits, self.in_step = node.mode == "split", node.consumers is not None
        self._depth = len(node.resume_state.address) if node.resume_state else 0
        self.readers: list[SharedStream] = []
        self.reader_ids: set[Hashable] = set()  # of all who have joined
        self.quitters: set[Hashable] = set()  # those who left before the end
        self.expects = False  # a reader that is in step but yet to come, and so counts as being at the start
        self.waits = False  # for more readers, before it gives anything
        self.ended = self.failed = False
        self._chunks: list[_Chunk] = []
        self._end = self._weight = self._dealt = 0
        # What a reader that joins must be told, for as long as one may.
        self._past: tuple[ProgressEvents, list[tuple[str, bool]]] | None = None if self.splits else ([], [])

    @property
    def joinable(self) -> bool:
        return self.splits or self._past is not None

    @property
    def is_dealt(self) -> bool:
        return self.ended and self._dealt == self._end

    def admit(self, reader: SharedStream, reader_id: Hashable) -> None:
        self.readers.append(reader)
        self.reader_ids.add(reader_id)
        if self._past:
            reader.handle_event(*self._past)

    def admit_no_more(self) -> None:
        self._past = None
        self._trim()

    def leave(self, reader: SharedStream) -> None:
        if reader in self.readers:
            self.readers.remove(reader)
            self._trim()

    def read(self, reader: SharedStream, limit: int) -> Refs | None:
        if self.waits:
            return None
        position, parts = self._dealt if self.splits else reader.position, []
        if position + limit > self._end and not self.ended and not self._holds_back(position):
            self._extend(max(limit, _LEAST_CHUNK))
        number = bisect_right(self._chunks, position, key=lambda chunk: chunk.start) - 1
        while limit and position < self._end:
            start, refs, _ = self._chunks[number]
            parts.append(refs[position - start : min(len(refs), position - start + limit)])
            number, position, limit = number + 1, position + len(parts[-1]), limit - len(parts[-1])
        reader.position = self._dealt = position
        reader.ended = self.ended and position == self._end
        self._trim()
        return join(parts) if parts else None

    def fail(self, fault: Refused | Evicted) -> None:
        self.failed = True
        for reader in self.readers:
            reader.scope.fault = fault
        self.wake_readers()
        self.close()

    def close(self) -> None:
        self.source.close()
        self.source, self.ended, self._past, self._chunks = Nothing(), True, None, []
        self.readers, self._dealt = [], self._end

    def wake_readers(self) -> None:
        for reader in self.readers:
            reader.scope.wake()

    def _holds_back(self, position: int) -> bool:
        if self.splits or not self.in_step:
            return False
        slowest = 0 if self.expects else min(reader.position for reader in self.readers)
        ahead = [
            chunk for chunk in self._chunks[-_CHUNKS_IN_STEP:] if chunk.start + len(chunk.refs) > slowest
        ]
        return slowest < position and len(ahead) == _CHUNKS_IN_STEP

    def _extend(self, limit: int) -> None:
        scope, unfinished = self.scope, self.scope.unfinished
        scope.unfinished = False
        refs = self.source.pull(limit)
        if refs is not None:
            self._chunks.append(_Chunk(self._end, refs, self._weight))
            self._end += len(refs)
            self._weight = scope.made_bytes + _REFERENCE_BYTES * self._end
        self.ended = self.source.ended
        progress_events, skipped = (
            [(address[self._depth :], segment) for address, segment in scope.progress_events],
            scope.skipped.copy(),
        )
        scope.progress_events.clear()
        scope.skipped.clear()
        for reader in self.readers:
            reader.handle_event(progress_events, skipped)
        if self._past:
            self._past[0].extend(progress_events)
            self._past[1].extend(skipped)
        if refs is not None or self.ended or scope.unfinished:
            self.wake_readers()
        scope.unfinished |= unfinished
        self._wake_stages()

    def _trim(self) -> None:
        if self.expects:  # that reader needs the start, and holds the others back meanwhile
            return
        while len(self._chunks) > 1 and self._weight - self._chunks[0].weight > self._most_bytes():
            self._past, second = None, self._chunks[1].start
            behind = [reader for reader in self.readers if reader.position < second]
            if self.splits or (behind and (self.in_step or len(behind) == len(self.readers))):
                break
            for reader in behind:
                self.readers.remove(reader)
                reader.scope.fault = Evicted()
                reader.scope.wake()
            del self._chunks[0]
        if self._past is None:
            read = (
                self._dealt
                if self.splits
                else min((reader.position for reader in self.readers), default=self._end)
            )
            while self._chunks and self._chunks[0].start + len(self._chunks[0].refs) <= read:
                del self._chunks[0]


class SharedStream(Stream):
    def __init__(self, rows: SharedRows, node: Share, scope: Scope, reader_id: Hashable) -> None:
        super().__init__()
        self._rows, self._reader_id, self.scope, self.position = rows, reader_id, scope, 0
        self._address: Address = node.resume_state.address if node.resume_state else ()
        rows.admit(self, reader_id)

    def handle_event(self, progress_events: ProgressEvents, skipped: list[tuple[str, bool]]) -> None:
        if not self._rows.splits:
            self.scope.progress_events += [
                ((*self._address, *address), segment) for address, segment in progress_events
            ]
        self.scope.skipped += skipped

    def pull(self, limit: int) -> Refs | None:
        if self.ended or self.scope.fault:
            return None
        refs = self._rows.read(self, limit)
        if refs is not None and self._rows.in_step:
            self._rows.wake_readers()  # this one may have held them back
        return refs

    def close(self) -> None:
        if not self.ended:
            self._rows.quitters.add(self._reader_id)
        super().close()
        self._rows.leave(self)
        self._rows.wake_readers()
