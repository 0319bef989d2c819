"""Which readers share a computation: those of one name, and the ranks of one pipeline."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from feedline_engine.operators.trainers import AMONG_RANKS, Share, distribution_of
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Join, Warned
from feedline_server.coordinator.job import Job
from feedline_server.coordinator.pools import Pool, Pools
from feedline_server.coordinator.scheduler import Scheduler
from feedline_server.coordinator.shared_job import SharedJob
from feedline_server.memory.budget import Memory
from feedline_server.planner.scope import Scope
from feedline_server.planner.shared_rows import SharedRows, SharedStream
from feedline_server.planner.stream import Stream

_JOINING_SECONDS = 30.0  # for which a window keeps its start, for readers that are yet to come
_LINGERING_SECONDS = 5.0  # for which a whole one is kept with no reader
_WINDOW_SHARE, _MOST_WINDOW_BYTES = 4, 2 << 30
_MOST_REMEMBERED = 4096  # passes of a split that have been dealt out


@dataclass(eq=False)
class _Name:
    first: Join
    holders: set[tuple[int, int]] = field(default_factory=set)  # each one's client and parcel
    pool: Pool | None = None
    gathered: bool = False
    #: So that a reader which comes after the others does not get their elements again.
    dealt: dict[Hashable, SharedRows] = field(default_factory=dict)
    #: With `consumers`, the pass that each seat has joined last.
    latest: dict[tuple[int, int], SharedRows] = field(default_factory=dict)


@dataclass(eq=False)
class _Window:
    key: Hashable
    node: Share
    name: _Name | None
    job: SharedJob
    reader_ids: int | None  # how many readers there can be
    opened: float
    last_read: float
    before: SharedRows | None = None  # with `consumers`, the pass whose readers are expected in this one


@dataclass
class Sharing:
    pools: Pools
    memory: Memory
    scheduler: Scheduler
    _names: dict[str, _Name] = field(default_factory=dict)
    _windows: list[_Window] = field(default_factory=list)

    def join(self, client: int, request: Join) -> Join:
        name = self._names.get(request.name)
        if name and name.first.signature != request.signature:
            reading = any(window.name is name and window.job.rows.readers for window in self._windows)
            if reading or any(holder != client for holder, _ in name.holders):
                raise PipelineError(
                    f"share({request.name!r:.200}) has readers of a different pipeline or mode. Before share, all "
                    "must have the same operators, functions and data. Move what differs after it, or use another name."
                )
            self._dissolve(name)
        name = self._names.setdefault(request.name, _Name(request))
        name.holders.add((client, request.payload))
        return replace(request, seeds=name.first.seeds)

    def release(self, client: int, payload: int | None = None) -> None:
        """The client has dropped a parcel, or all."""
        for name in list(self._names.values()):
            name.holders = {
                held for held in name.holders if held[0] != client or payload not in (None, held[1])
            }
            clients = {holder for holder, _ in name.holders}
            name.latest = {
                reader_id: rows for reader_id, rows in name.latest.items() if reader_id[0] in clients
            }
            if not name.holders:
                self._dissolve(name)

    def open(self, job: Job, node: Share, reading: Pass, start: Callable[[Scope], Stream]) -> Stream:
        name = None if node.mode == AMONG_RANKS else self._names.get(node.group)
        if name and not name.pool:
            name.pool = job.pool
            name.pool.users += 1
        pool = name.pool if name and name.pool else job.pool
        if pool.store is not job.pool.store:  # its workers could not read the rows
            if node.mode == "split":
                raise PipelineError(
                    f"{node.label} has a reader with another executor or environment. On Ray, the readers of a "
                    "split must have the same cluster, interpreter, folder, variables and modules."
                )
            pool = job.pool
        # Ranks that have workers of their own still compute alike, as the node's key has their variables.
        place = (repr(pool.environment), pool.store) if node.mode == AMONG_RANKS else pool
        key = name, place, node.key, reading, node.resume_state and node.resume_state.origin
        reader_id = job.client, node.reader_id
        candidates = [window.job.rows for window in reversed(self._windows) if window.key == key]
        candidates += [name.dealt[key]] if name and key in name.dealt else []
        rows = next((rows for rows in candidates if _admits(rows, reader_id)), None)
        if not rows:
            window = self._start(key, name, job, node, pool, start)
            rows, window.before = window.job.rows, name.latest.get(reader_id) if name else None
            rows.expects = window.before is not None
        if name and rows.in_step and not rows.splits:
            name.latest[reader_id] = rows
        stream = SharedStream(rows, node, job.scope, reader_id)
        self._gather(name)
        return stream

    def tidy(self) -> None:
        """Called between events, when no stream is in the middle of a pull."""
        now = self.scheduler.now
        for window in list(self._windows):
            rows, node = window.job.rows, window.node
            if rows.expects:
                self._review_expected(window)
            if rows.waits:
                self._gather(window.name)
            elif rows.joinable and not rows.splits:
                timeouts = _JOINING_SECONDS if node.consumers is None else node.timeout
                if len(rows.reader_ids) == window.reader_ids or now - window.opened > max(
                    timeouts, _JOINING_SECONDS
                ):
                    rows.admit_no_more()
            if rows.readers:
                window.last_read = now
            if rows.ended and window.job.id in self.scheduler.jobs:
                self.scheduler.remove(window.job)
            if not rows.readers and not self._is_worth_keeping(window):
                self._close(window)

    def _review_expected(self, window: _Window) -> None:
        """Readers stay in step while one is between epochs, unless it has closed, died or stays away."""
        rows, node, before = window.job.rows, window.node, window.before
        assert window.name and before
        absent = {
            reader_id for reader_id, last in window.name.latest.items() if last is before
        } - before.quitters
        if absent and rows.joinable:
            if self.scheduler.now - window.opened < node.timeout:
                return
            text = f"A reader of {node.label} has not come to this epoch in {node.timeout:g} s."
            for reader in rows.readers:
                reader.scope.printed.append(Warned(f"{text} Going on without it."))
        rows.expects, window.before = False, None
        rows.wake_readers()

    def _is_worth_keeping(self, window: _Window) -> bool:
        rows, name = window.job.rows, window.name
        if rows.splits:
            latest = next(other for other in reversed(self._windows) if other.name is name)
            return name is not None and bool(name.holders) and latest is window and not rows.is_dealt
        recent = self.scheduler.now - window.last_read < _LINGERING_SECONDS
        return rows.ended and rows.joinable and (recent or rows.expects)

    def _start(
        self,
        key: Hashable,
        name: _Name | None,
        opener: Job,
        node: Share,
        pool: Pool,
        start: Callable[[Scope], Stream],
    ) -> _Window:
        job = SharedJob(opener, node, pool, self._window_bytes)
        job.rows.source = start(job.scope)
        job.rows.waits = bool(name and node.consumers and not name.gathered)
        ranks = distribution_of(opener.plan) if node.mode == AMONG_RANKS else None
        reader_ids = ranks.parts * ranks.replicas if ranks else node.consumers
        self._windows.append(
            _Window(key, node, name, job, reader_ids, self.scheduler.now, self.scheduler.now)
        )
        self.scheduler.add(job)
        return self._windows[-1]

    def _window_bytes(self) -> int:
        return min(_MOST_WINDOW_BYTES, self.memory.budget // max(_WINDOW_SHARE, 2 * len(self._windows)))

    def _gather(self, name: _Name | None) -> None:
        """Let a name's readers begin, once there are enough of them or the wait is over."""
        own = [window for window in self._windows if window.name is name] if name else []
        if not name or not (waiting := [window for window in own if window.job.rows.waits]):
            return
        present, node = sum(len(window.job.rows.readers) for window in own), waiting[0].node
        if present < (node.consumers or 0) and self.scheduler.now - waiting[0].opened < node.timeout:
            return
        name.gathered = True
        for window in waiting:
            window.job.rows.waits, window.opened = False, self.scheduler.now
            window.job.rows.wake_readers()
            for reader in window.job.rows.readers if present < (node.consumers or 0) else ():
                text = (
                    f"Only {present} of {node.consumers} readers came to {node.label} in {node.timeout:g} s."
                )
                reader.scope.printed.append(Warned(f"{text} Going on without the others."))

    def _close(self, window: _Window) -> None:
        self._windows.remove(window)
        if window.job.id in self.scheduler.jobs:
            self.scheduler.remove(window.job)
        rows = window.job.rows
        rows.close()
        if rows.splits and window.name and not rows.waits and not rows.failed:
            window.name.dealt[window.key] = rows
            if len(window.name.dealt) > _MOST_REMEMBERED:
                del window.name.dealt[next(iter(window.name.dealt))]

    def _dissolve(self, name: _Name) -> None:
        del self._names[name.first.name]
        name.holders.clear()
        if name.pool:
            self.pools.release(name.pool)


def _admits(rows: SharedRows, reader_id: Hashable) -> bool:
    """A reader that comes again to the same pass means to read it anew."""
    return (
        rows.joinable
        and not rows.failed
        and (reader_id not in rows.reader_ids or (rows.splits and bool(rows.readers)))
    )
