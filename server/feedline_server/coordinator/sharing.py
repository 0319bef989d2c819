"""Shared computations, and which readers share one: those of one name, and the ranks of one pipeline."""

from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from feedline_engine.operators.trainers import AMONG_RANKS, Share, distribution_of
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Pass
from feedline_protocol.messages import Done, Evicted, Join, Printed, Refused, Warned
from feedline_server.coordinator.job import NO_CLIENT, Job
from feedline_server.coordinator.pools import Pool
from feedline_server.coordinator.scheduler import Scheduler
from feedline_server.memory.blocks import Block
from feedline_server.planner.scope import Scope
from feedline_server.planner.shared_rows import SharedRows, SharedStream
from feedline_server.planner.stage import PlannedTask
from feedline_server.planner.stream import Stream

_JOINING_SECONDS = 30.0  # A window keeps its start for so long, for readers that are yet to come.
_LINGERING_SECONDS = 5.0  # A window that holds a whole pass is kept for so long with no reader.
_WINDOW_SHARE, _MOST_WINDOW_BYTES = 4, 2 << 30
_MOST_REMEMBERED = 4096  # A group remembers so many passes of a split that have been dealt out.


class SharedJob(Job):
    """A job that has no trainer: it computes what the readers of one window share."""

    def __init__(self, opener: Job, node: Share, pool: Pool, most_bytes: Callable[[], int]) -> None:
        super().__init__(NO_CLIENT, opener.request, opener.plan, pool, opener.services)
        self.scope.tuner.threads = opener.scope.tuner.threads
        self._node = node
        wake_stages = self.scope.wake
        self.rows = SharedRows(node, self.scope, wake_stages, most_bytes)

        def wake() -> None:
            wake_stages()
            self.rows.wake_readers()

        self.scope.wake = wake

    def next_task(self, idle: Container[int], room: int) -> PlannedTask | None:
        planned = super().next_task(idle, room)
        if self.scope.needs_another_pull:  # Only a reader's pull moves the last stream on.
            self.rows.wake_readers()
        return planned

    def finish(self, planned: PlannedTask, done: Done, allowance: int) -> None:
        super().finish(planned, done, allowance)
        self.rows.wake_readers()

    def beneficiaries(self) -> list[Scope]:
        return [reader.scope for reader in self.rows.readers]

    def status(self) -> dict[str, Any]:
        node = self._node
        return {
            "id": self.id,
            "name": "the ranks' common stages" if node.mode == AMONG_RANKS else node.group,
            "pipeline": node.input.chain(),
            "readers": len(self.rows.readers),
            "stages": [stage.stats() for stage in self.scope.stages],
        }

    def show(self, printed: Printed | Warned) -> None:
        for scope in self.beneficiaries()[:1]:
            scope.printed.append(printed)
            scope.wake()

    def report_fault(self, fault: Refused | Evicted) -> None:
        self.rows.fail(fault)

    def stop(self) -> list[Block]:
        self.over = True
        self.rows.source.close()
        self.flush()
        return []


@dataclass(eq=False)
class _Group:
    """The readers that have called `share` with one name."""

    first: Join
    holders: set[tuple[int, int]] = field(default_factory=set)  # each one's client and payload id
    pool: Pool | None = None
    gathered: bool = False  # whether the wait for `consumers` readers is over
    #: The passes of a split that are over, so that a late reader does not get their elements again.
    dealt: dict[Hashable, SharedRows] = field(default_factory=dict)
    #: With `consumers`, the pass that each reader has joined last.
    latest: dict[tuple[int, int], SharedRows] = field(default_factory=dict)


@dataclass(eq=False)
class _Window:
    """One pass of a shared computation."""

    key: Hashable
    node: Share
    group: _Group | None
    job: SharedJob
    most_readers: int | None
    opened: float
    last_read: float
    before: SharedRows | None = None  # with `consumers`, the pass whose readers are expected in this one


class Sharing:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._groups: dict[str, _Group] = {}
        self._windows: list[_Window] = []

    def join(self, client: int, request: Join) -> Join:
        group = self._groups.get(request.name)
        if group and group.first.signature != request.signature:
            reading = any(window.group is group and window.job.rows.readers for window in self._windows)
            if reading or any(holder != client for holder, _ in group.holders):
                raise PipelineError(
                    f"share({request.name!r:.200}) has readers of a different pipeline or mode. Before share, all "
                    "must have the same operators, functions and data. Move what differs after it, or use another name."
                )
            self._dissolve(group)
        group = self._groups.setdefault(request.name, _Group(request))
        group.holders.add((client, request.payload))
        return replace(request, seeds=group.first.seeds)

    def release(self, client: int, payload_id: int | None = None) -> None:
        """Note that the client has dropped one payload, or all of them."""
        for group in list(self._groups.values()):
            group.holders = {
                held for held in group.holders if held[0] != client or payload_id not in (None, held[1])
            }
            clients = {holder for holder, _ in group.holders}
            group.latest = {reader: rows for reader, rows in group.latest.items() if reader[0] in clients}
            if not group.holders:
                self._dissolve(group)

    def open(self, job: Job, node: Share, pass_: Pass, start: Callable[[Scope], Stream]) -> Stream:
        """Return a job's stream from a window that admits it, or from a new one, whose source `start` makes."""
        group = None if node.mode == AMONG_RANKS else self._groups.get(node.group)
        if group and not group.pool:
            group.pool = job.pool
            group.pool.users += 1
        pool = group.pool if group and group.pool else job.pool
        if pool.store is not job.pool.store:  # The job's workers could not read the rows.
            if node.mode == "split":
                raise PipelineError(
                    f"{node.label} has a reader with another executor or environment. On Ray, the readers of a "
                    "split must have the same cluster, interpreter, folder, variables and modules."
                )
            pool = job.pool
        # Ranks that have workers of their own still compute alike, as the node's key has their variables.
        place = (repr(pool.environment), pool.store) if node.mode == AMONG_RANKS else pool
        key = group, place, node.key, pass_, node.resume_state and node.resume_state.origin
        reader_id = job.client, node.reader_id
        candidates = [window.job.rows for window in reversed(self._windows) if window.key == key]
        if group and key in group.dealt:
            candidates.append(group.dealt[key])
        rows = next((rows for rows in candidates if _admits(rows, reader_id)), None)
        if not rows:
            window = self._start(key, group, job, node, pool, start)
            window.before = group.latest.get(reader_id) if group else None
            rows = window.job.rows
            rows.expects_reader = window.before is not None
        if group and rows.in_step and not rows.splits:
            group.latest[reader_id] = rows
        stream = SharedStream(rows, node, job.scope, reader_id)
        if rows.splits and job.split_progress:
            stream.on_read = job.split_progress.open(node, rows)
            stream.has_more_for_trainer = job.has_more_for_trainer
        self._gather(group)
        return stream

    def tidy(self) -> None:
        """Apply the timeouts, and close windows. This is called between events, when no stream is in a pull."""
        now = self.scheduler.now
        for window in list(self._windows):
            rows, node = window.job.rows, window.node
            if rows.expects_reader:
                self._review_expected(window)
            if rows.is_gathering:
                self._gather(window.group)
            elif rows.joinable and not rows.splits:
                timeout = max(_JOINING_SECONDS, 0 if node.consumers is None else node.timeout)
                if len(rows.reader_ids) == window.most_readers or now - window.opened > timeout:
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
        assert window.group and before
        expected = {reader for reader, last in window.group.latest.items() if last is before}
        if expected - before.left_early and rows.joinable:
            if self.scheduler.now - window.opened < node.timeout:
                return
            text = f"A reader of {node.label} has not come to this epoch in {node.timeout:g} s."
            _warn_readers(window, f"{text} Going on without it.")
        rows.expects_reader, window.before = False, None
        rows.wake_readers()

    def _is_worth_keeping(self, window: _Window) -> bool:
        rows, group = window.job.rows, window.group
        if rows.splits:
            latest = next(other for other in reversed(self._windows) if other.group is group)
            return group is not None and bool(group.holders) and latest is window and not rows.is_dealt
        recent = self.scheduler.now - window.last_read < _LINGERING_SECONDS
        return rows.ended and rows.joinable and (recent or rows.expects_reader)

    def _start(
        self,
        key: Hashable,
        group: _Group | None,
        opener: Job,
        node: Share,
        pool: Pool,
        start: Callable[[Scope], Stream],
    ) -> _Window:
        job = SharedJob(opener, node, pool, self._window_bytes)
        job.rows.source = start(job.scope)
        job.rows.is_gathering = bool(group and node.consumers and not group.gathered)
        ranks = distribution_of(opener.plan) if node.mode == AMONG_RANKS else None
        most_readers = ranks.parts * ranks.replicas if ranks else node.consumers
        now = self.scheduler.now
        self._windows.append(_Window(key, node, group, job, most_readers, now, now))
        self.scheduler.add(job)
        return self._windows[-1]

    def _window_bytes(self) -> int:
        shares = max(_WINDOW_SHARE, 2 * len(self._windows))
        return min(_MOST_WINDOW_BYTES, self.scheduler.memory.budget // shares)

    def _gather(self, group: _Group | None) -> None:
        """Let a group's readers begin, once there are enough of them or the wait is over."""
        if not group:
            return
        own = [window for window in self._windows if window.group is group]
        if not (waiting := [window for window in own if window.job.rows.is_gathering]):
            return
        present, node = sum(len(window.job.rows.readers) for window in own), waiting[0].node
        too_few = present < (node.consumers or 0)
        if too_few and self.scheduler.now - waiting[0].opened < node.timeout:
            return
        group.gathered = True
        for window in waiting:
            window.job.rows.is_gathering, window.opened = False, self.scheduler.now
            window.job.rows.wake_readers()
            if too_few:
                text = f"Only {present} of {node.consumers} readers came to {node.label}"
                _warn_readers(window, f"{text} in {node.timeout:g} s. Going on without the others.")

    def _close(self, window: _Window) -> None:
        self._windows.remove(window)
        if window.job.id in self.scheduler.jobs:
            self.scheduler.remove(window.job)
        rows = window.job.rows
        rows.close()
        if rows.splits and window.group and not rows.is_gathering and not rows.failed:
            window.group.dealt[window.key] = rows
            if len(window.group.dealt) > _MOST_REMEMBERED:
                del window.group.dealt[next(iter(window.group.dealt))]

    def _dissolve(self, group: _Group) -> None:
        del self._groups[group.first.name]
        group.holders.clear()
        if group.pool:
            self.scheduler.pools.release(group.pool)


def _warn_readers(window: _Window, text: str) -> None:
    for reader in window.job.rows.readers:
        reader.scope.printed.append(Warned(text))


def _admits(rows: SharedRows, reader_id: Hashable) -> bool:
    """A reader that comes again to the same pass means to read it anew."""
    return (
        rows.joinable
        and not rows.failed
        and (reader_id not in rows.reader_ids or (rows.splits and bool(rows.readers)))
    )
