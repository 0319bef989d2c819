"""A window on one computation's references, for readers in several jobs.

Sharing only saves work. A reader that falls behind the window is evicted, and its trainer resumes from its state.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Hashable
from typing import NamedTuple

from feedline_engine.operators.trainers import Share
from feedline_protocol.messages import Address, Evicted, ProgressEvents, Refused
from feedline_protocol.refs import Refs, join
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import Backlog, EmptyStream, Stream

_LEAST_PART = 1024
_PARTS_IN_STEP = 3  # With `consumers`, a reader may be this many parts ahead of the slowest.
_REFERENCE_BYTES = 32


class _Part(NamedTuple):
    start: int
    stop: int
    refs: Refs
    bytes_before: int  # So many bytes had been made before this part.


class _History(NamedTuple):
    """What a late reader must be told of."""

    progress_events: ProgressEvents
    skipped: list[tuple[str, bool]]


class SharedRows:
    source: Stream

    def __init__(
        self, node: Share, scope: Scope, wake_stages: Callable[[], None], most_bytes: Callable[[], int]
    ) -> None:
        self.scope, self._wake_stages, self._most_bytes = scope, wake_stages, most_bytes
        self.splits, self.in_step = node.mode == "split", node.consumers is not None
        self._depth = len(node.resume_state.address) if node.resume_state else 0
        self.readers: list[SharedStream] = []
        self.reader_ids: set[Hashable] = set()  # The ids of all readers that have ever joined.
        self.left_early: set[Hashable] = set()  # The ids of those that left before the end.
        self.expects_reader = False  # Whether one of the `consumers` has yet to join, and needs the start.
        self.is_gathering = False  # Whether it gives nothing until more readers have joined.
        self.ended = self.failed = self._closed = False
        self._parts: list[_Part] = []
        self._returned = Backlog()  # A reader of a split was dealt these, and left before it received them.
        self._end = self._made_bytes = self._dealt = 0
        #: This is None once no reader may join.
        self._history: _History | None = None if self.splits else _History([], [])

    @property
    def joinable(self) -> bool:
        return self.splits or self._history is not None

    @property
    def is_dealt(self) -> bool:
        return self.ended and self._dealt == self._end and not self._returned

    def admit(self, reader: SharedStream, reader_id: Hashable) -> None:
        self.readers.append(reader)
        self.reader_ids.add(reader_id)
        if self._history:
            reader.add_progress(*self._history)

    def admit_no_more(self) -> None:
        self._history = None
        self._trim()

    def leave(self, reader: SharedStream) -> None:
        if reader in self.readers:
            self.readers.remove(reader)
            self._trim()

    def read(self, reader: SharedStream, limit: int) -> Refs | None:
        if self.is_gathering:
            return None
        if self._returned:
            return self._returned.take(limit)
        position = self._dealt if self.splits else reader.position
        parts = []
        if position + limit > self._end and not self.ended and not self._holds_back(position):
            self._extend(max(limit, _LEAST_PART))
        number = bisect_right(self._parts, position, key=lambda part: part.start) - 1
        while limit and position < self._end:
            start, stop, refs, _ = self._parts[number]
            parts.append(refs[position - start : min(stop, position + limit) - start])
            taken = len(parts[-1])
            number, position, limit = number + 1, position + taken, limit - taken
        reader.position = self._dealt = position
        # Another reader of a split may yet leave, so this one stays open until its trainer has nothing left.
        stays = len(self.reader_ids) > 1 and reader.has_more_for_trainer()
        reader.ended = self.ended and position == self._end and not stays
        self._trim()
        return join(parts) if parts else None

    def give_back(self, refs: Refs) -> None:
        if not self._closed:
            self._returned.add(refs)
            self.wake_readers()

    def fail(self, fault: Refused | Evicted) -> None:
        self.failed = True
        for reader in self.readers:
            reader.scope.fault = fault
        self.wake_readers()
        self.close()

    def close(self) -> None:
        self.source.close()
        self.source, self.ended, self._history, self._parts = EmptyStream(), True, None, []
        self.readers, self._dealt, self._returned, self._closed = [], self._end, Backlog(), True

    def wake_readers(self) -> None:
        for reader in self.readers:
            reader.scope.wake()

    def _holds_back(self, position: int) -> bool:
        if self.splits or not self.in_step:
            return False
        slowest = 0 if self.expects_reader else min(reader.position for reader in self.readers)
        latest = self._parts[-_PARTS_IN_STEP:]
        return slowest < position and sum(part.stop > slowest for part in latest) == _PARTS_IN_STEP

    def _extend(self, limit: int) -> None:
        scope, unfinished = self.scope, self.scope.needs_another_pull
        scope.needs_another_pull = False
        refs = self.source.pull(limit)
        if refs is not None:
            self._parts.append(_Part(self._end, self._end + len(refs), refs, self._made_bytes))
            self._end += len(refs)
            self._made_bytes = scope.made_bytes + _REFERENCE_BYTES * self._end
        self.ended = self.source.ended
        progress_events = [(address[self._depth :], event) for address, event in scope.progress_events]
        skipped = scope.skipped.copy()
        scope.progress_events.clear()
        scope.skipped.clear()
        for reader in self.readers:
            reader.add_progress(progress_events, skipped)
            reader.scope.meter.turns.update(scope.meter.turns)
        scope.meter.turns.clear()
        if self._history:
            self._history.progress_events.extend(progress_events)
            self._history.skipped.extend(skipped)
        if refs is not None or self.ended or scope.needs_another_pull:
            self.wake_readers()
        scope.needs_another_pull |= unfinished
        self._wake_stages()

    def _trim(self) -> None:
        if self.expects_reader:  # The expected reader needs the start, and holds the others back meanwhile.
            return
        while len(self._parts) > 1 and self._made_bytes - self._parts[0].bytes_before > self._most_bytes():
            self._history, second = None, self._parts[1].start
            behind = [reader for reader in self.readers if reader.position < second]
            if self.splits or (behind and (self.in_step or len(behind) == len(self.readers))):
                break
            for reader in behind:
                self.readers.remove(reader)
                reader.scope.fault = Evicted()
                reader.scope.wake()
            del self._parts[0]
        if self._history is None:
            slowest = min((reader.position for reader in self.readers), default=self._end)
            while self._parts and self._parts[0].stop <= (self._dealt if self.splits else slowest):
                del self._parts[0]


class SharedStream(Stream):
    def __init__(self, rows: SharedRows, node: Share, scope: Scope, reader_id: Hashable) -> None:
        super().__init__()
        self._rows, self._reader_id, self.scope, self.position = rows, reader_id, scope, 0
        #: Called with the rows that it gives, if its job keeps account of them.
        self.on_read: Callable[[Refs], None] | None = None
        self.has_more_for_trainer: Callable[[], bool] = lambda: False
        self._address: Address = node.resume_state.address if node.resume_state else ()
        rows.admit(self, reader_id)

    def add_progress(self, progress_events: ProgressEvents, skipped: list[tuple[str, bool]]) -> None:
        if not self._rows.splits:
            self.scope.progress_events += [((*self._address, *at), event) for at, event in progress_events]
        self.scope.skipped += skipped

    def pull(self, limit: int) -> Refs | None:
        if self.ended or self.scope.fault:
            return None
        self.scope.agenda.ask_again = True  # Another job makes these rows.
        refs = self._rows.read(self, limit)
        if refs is not None and self.on_read:
            self.on_read(refs)
        if refs is not None and self._rows.in_step:
            self._rows.wake_readers()  # This reader may have held them back.
        return refs

    def close(self) -> None:
        if not self.ended:
            self._rows.left_early.add(self._reader_id)
        super().close()
        self._rows.leave(self)
        self._rows.wake_readers()
