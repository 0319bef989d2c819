"""One epoch of a dataset: the plan that it runs, and how far it has come. It may outlive several jobs."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from feedline import variable
from feedline.checkpoint import recording, restoring, seeds
from feedline.checkpoint.new_filters import with_new_filters, with_stand_ins
from feedline.checkpoint.states import BLOCK_ORDER, BUFFERED_ORDER
from feedline.compile.distributing import depends_on_epoch
from feedline.compile.file_order import follow_files
from feedline.compile.function_copies import with_fresh_state
from feedline.compile.passes import prepare
from feedline.compile.sharing import with_reader_id
from feedline.compile.slices import check_slices
from feedline.debug import LocalJob, in_debug_mode, runs_in_place
from feedline.feed import Feed, JobEvicted
from feedline.iteration.epoch_counter import EpochCount
from feedline.iteration.epoch_monitor import EpochMonitor, MonitoredFeed
from feedline.session.addresses import chosen_address, user_address
from feedline.session.connection import Connection, connection_to, with_reconnect
from feedline.session.job import RemoteJob
from feedline.session.snapshot import Snapshot
from feedline.sources.memory import Owned, Range
from feedline_engine.operators.batching import Batch
from feedline_engine.operators.caching import WriteChunks
from feedline_engine.operators.expanding import Generate
from feedline_engine.operators.ordering import Repeat, Slice
from feedline_engine.operators.trainers import Distribute, Share, distribution_of, split_in
from feedline_engine.operators.tuning import Discard, options_of
from feedline_engine.operators.windowing import is_located
from feedline_engine.plan import Node, Payload, transform
from feedline_engine.reporting.accounts import accounts
from feedline_engine.resume import Journal
from feedline_engine.runtime import is_inside_pipeline
from feedline_engine.source import MapAll
from feedline_engine.unordered import unordered_nodes
from feedline_protocol.errors import DaemonError, DaemonGone, PipelineError
from feedline_protocol.locks import Lock
from feedline_protocol.messages import Join, ProgressEvents
from feedline_protocol.plain import to_plain

# Next-epoch prefetch waits so many seconds after a first epoch, so that a dataset that is read once makes no
# needless calls.
_FIRST_PREFETCH_DELAY = 0.02

Result = TypeVar("Result")


@dataclass(eq=False)
class SourceState:
    """What all the datasets that are derived from one source share, in this process."""

    epochs_started: int = 0
    #: For each seed that was drawn in this process, the seed of a restored state that takes its place.
    restored_seeds: dict[int, int] = field(default_factory=dict)
    #: The latest values of the Variables. They are one payload, which is sent again only when they change.
    variables: Payload = field(default_factory=lambda: Payload({}))
    #: The number by which a share knows this reader.
    reader_id: int = field(default_factory=lambda: secrets.randbits(63))
    #: The address of the daemon that `reconnect` waits for.
    awaited_address: str | None = None
    #: For each cache on disk, by its operator's nonce, what keeps it from being pruned between epochs too.
    held_caches: dict[int, object] = field(default_factory=dict)

    def with_reconnect(
        self,
        seconds: float | None,
        attempt: Callable[[], Result],
        cancelled: Callable[[], bool] | None = None,
    ) -> Result:
        """Wait for a lost daemon. After a wait in vain, the next epoch may start one of its own."""
        try:
            return with_reconnect(seconds, attempt, cancelled)
        except DaemonError:
            self.awaited_address = None
            raise


@dataclass(frozen=True)
class EpochInputs:
    """What an epoch needs of its Dataset."""

    plan: Node
    source_states: tuple[SourceState, ...]
    address: str | None
    map_all: MapAll


class Epoch:
    def __init__(
        self, inputs: EpochInputs, number: int, count: EpochCount | None, state: Any, strict: bool
    ) -> None:
        """`count` is None for an epoch that leaves the dataset's count alone. `state` must have been checked."""
        self.number, self._inputs, self._count = number, inputs, count
        self._source_state = inputs.source_states[0]
        #: Guards the journal, and is never held during a wait, so that any thread can take a state at once.
        self.lock = Lock(reentrant=True)
        # A window's elements are in this process already, so it needs no daemon.
        self._is_window = all(isinstance(node.user, Owned) for node in inputs.plan.walk() if not node.inputs)
        self._in_place = runs_in_place() or self._is_window
        #: The arguments of each `_join`, which is called again after a reconnect.
        self._joined_shares: list[tuple[Node, str, tuple[Any, ...]]] = []
        self._snapshot = Snapshot()

        plan = transform(inputs.plan, follow_files)
        fit = restoring.fitted(plan, state, strict) if state else restoring.Fit(plan, {}, {})
        self._variables = variable.snapshot() | fit.variables
        drawn = {own: saved for each in inputs.source_states for own, saved in each.restored_seeds.items()}
        drawn |= fit.drawn
        self._unprepared_plan = seeds.with_drawn(fit.plan, drawn)
        self._order = state.get("order", BUFFERED_ORDER) if state else BLOCK_ORDER
        plan = self._prepared(with_stand_ins(self._unprepared_plan) if state else self._unprepared_plan)
        check_steps(plan)
        self._salted_plan, self.start = plan, 0
        self._operator_states: dict[str, Any] = {}
        if state:
            self._salted_plan, self.start, saved = restoring.resume_point(plan, state)
            plan, self._operator_states = with_new_filters(self._salted_plan, number, self.start, saved)
        self.plan = transform(plan, partial(with_reader_id, self._source_state.reader_id))

        self._held_caches = _hold_caches(self.plan)
        self._source_state.held_caches |= self._held_caches

        self._is_over, self._opened = bool(state and state["over"]), False
        self._journal = None if unordered_nodes(self.plan) else self._journal_from(self.start)
        check_slices(seeds.with_drawn(inputs.plan, drawn), number, resumed=bool(state))
        self._monitor = self._rank_monitor()
        self._resumed = bool(state)
        for source_state in inputs.source_states:  # This comes last: a refused state must leave no trace.
            source_state.restored_seeds |= fit.drawn

    def _journal_from(self, position: int) -> Journal:
        return Journal(self.plan, self.number, position, self._operator_states)

    def open(self, position: int) -> Feed:
        """Start a job at `position`: the epoch's start, or else the end of what an earlier job delivered."""
        feed = self._job(position)
        if not is_inside_pipeline() and not self._is_window:
            # The functions are described before any can change here, and while the first delivery is on its way.
            self._description  # noqa: B018
        return MonitoredFeed(self._monitor, feed, position - self.start) if self._monitor else feed

    def check_empty_epoch(self) -> None:
        """Raise if an epoch of unknown length gave no element because a batch after `distribute` was dropped."""
        if self._resumed or self.plan.cardinality >= 0:
            return
        nodes = _from_distribute_on(self.plan)
        if any(isinstance(node, Slice | Repeat) and node.cardinality == 0 for node in nodes):
            return  # The user has asked for no elements, as with take(0).
        for node in nodes:
            if isinstance(node, Batch) and node.drop_remainder:
                raise _no_full_batch(node)

    def _job(self, position: int, discarded: int = 0) -> Feed:
        """With `discarded`, the job gives only placeholders, for so many elements."""
        if self._is_over:
            return LocalJob(self.plan, self.number, None)
        if self._journal and self._opened:  # The new job reports its progress from `position` on again.
            with self.lock:
                self._operator_states = self._journal.operator_states(position)
                self._journal = self._journal_from(position)
        self._opened = True
        if self._in_place:
            rest = self._journal.rest if self._journal else self.plan
            if in_debug_mode():
                # A later job replays a function that keeps state, so this one must leave it unused.
                rest = transform(rest, with_fresh_state)
            return LocalJob(self.plan, self.number, _discarding(rest, discarded))
        plan = _discarding(self.plan, discarded)
        delay = None if discarded else self._next_epoch_delay()
        return RemoteJob(
            self._connection(), self._snapshot, plan, self.number, position, self._operator_states, delay
        )

    @property
    def can_skip(self) -> bool:
        """Whether a new job may start further on. The readers of a share must stay with each other."""
        shares = (node for node in self.plan.walk() if isinstance(node, Share) and not node.is_internal)
        return self._journal is not None and not any(shares)

    def skip(self, position: int, count: int) -> Iterator[int]:
        """Skip `count` elements, and record their progress events. Yield the length of each run that is skipped."""
        goal = position + count
        if is_located(self.plan):
            length = self.plan.cardinality
            yield max(0, (goal if length < 0 else min(goal, length)) - position)
            return
        while position < goal:
            feed = self._job(position, goal - position)
            try:
                while run := feed.next_elements():
                    self.record_progress(feed.progress_events, position)
                    feed.progress_events.clear()
                    position += run[0]
                    yield run[0]
                self.record_progress(feed.progress_events, position)
                return
            except JobEvicted:
                continue
            except DaemonGone as lost:
                self.reconnect(lost, position).close()
            finally:
                feed.close()

    def operator_states(self, position: int) -> dict[str, Any]:
        recording.refuse_stateless(self._inputs.plan)
        assert self._journal
        return self._journal.operator_states(position)

    def counts(self, position: int, tokens: Mapping[int, int]) -> dict[str, Any]:
        """Return what the elements before `position` were made of. `tokens` has those that each source gave."""
        return accounts(self.plan, self._journal.counts(position) if self._journal else None, tokens)

    def reconnect(self, lost: DaemonGone, position: int, cancelled: Callable[[], bool] | None = None) -> Feed:
        """Go on once a daemon is back, if the options allow that and the pipeline has a state."""
        if not self._journal or split_in(self.plan):
            raise DaemonError(
                "lost the daemon: it was stopped or killed. This pipeline cannot go on in another, as its order is "
                'not fixed: it has deterministic=False or share(mode="split"). Start the epoch again.'
            ) from None
        if (seconds := options_of(self.plan).get("reconnect")) == 0:
            raise lost

        def attempt() -> Feed:
            for share in self._joined_shares.copy():
                self._join(*share)
            return self.open(position)

        return self._source_state.with_reconnect(seconds, attempt, cancelled)

    def _rank_monitor(self) -> EpochMonitor | None:
        distribute = distribution_of(self.plan)
        if not distribute or not self._count or not depends_on_epoch(distribute):
            return None
        connection = None if self._in_place else partial(connection_to, self._inputs.address, start=False)
        return EpochMonitor(self._inputs.plan, distribute, self._count, connection)

    def _connection(self) -> Connection:
        connection = connection_to(
            self._inputs.address or chosen_address() or self._source_state.awaited_address
        )
        # While the user's own daemon restarts, another must not start by itself.
        if connection.address == user_address() and options_of(self._inputs.plan).get("reconnect") != 0:
            self._source_state.awaited_address = connection.address
        return connection

    def record_progress(self, progress_events: ProgressEvents, position: int) -> None:
        if self._journal:
            with self.lock:
                self._journal.add(progress_events, position)

    def state(self, position: int) -> dict[str, Any]:
        recording.refuse_stateless(self._inputs.plan)
        assert self._journal
        return recording.state_at(
            self.plan, self._journal, self.number, position, self._is_over, self._description
        )

    @cached_property
    def _description(self) -> recording.Description:
        return recording.description(self._unprepared_plan, self._salted_plan, self._variables, self._order)

    def _prepared(self, plan: Node) -> Node:
        if not _equal(self._source_state.variables.value, self._variables):
            self._source_state.variables = Payload(self._variables)
        join = None if self._in_place else self._join
        buffers = self._order == BUFFERED_ORDER
        return prepare(
            plan, self._inputs.map_all, self._source_state.variables, join, buffers_shuffles=buffers
        )

    def _join(self, node: Node, signature: str, own_seeds: tuple[Any, ...]) -> tuple[Any, ...]:
        """Join a share on the daemon, and return the seeds of its first reader."""
        assert isinstance(node, Share)
        connection = self._connection()
        with connection.uploader.lock:
            request = Join(node.group, signature, own_seeds, connection.uploader.send(node).payload_id)
            first_seeds = connection.control.ask(request, Join).seeds
        others = [share for share in self._joined_shares if share[0] is not node]
        self._joined_shares = [*others, (node, signature, first_seeds)]
        return first_seeds

    def _next_epoch_delay(self) -> float | None:
        """Return the seconds until the daemon may prefetch the next epoch, or None if it must not.

        A generator may read live data, a cache on disk changes the plan once it is whole, and a reader of a share
        must not claim elements or count as present before its trainer asks.
        """
        for node in self.plan.walk():
            claims = isinstance(node, Share) and (node.mode == "split" or node.consumers)
            if claims or isinstance(node, Generate) or (isinstance(node, WriteChunks) and not node.whole):
                return None
        if not self._count or self.start or self._operator_states:
            return None
        return 0.0 if self._source_state.epochs_started else _FIRST_PREFETCH_DELAY


def _hold_caches(plan: Node) -> dict[int, object]:
    caches = [node for node in plan.walk() if isinstance(node, WriteChunks) and not node.is_save]
    if not caches:
        return {}
    from feedline.storage.usage import Hold  # Most pipelines have no cache on disk, and need not import it.

    return {node.nonce: Hold(node.user.folder) for node in caches}


def _discarding(plan: Node, steps: int) -> Node:
    if not steps:
        return plan
    placeholders = Payload(Range(0, 0, steps, np.dtype(np.uint8)))
    return Discard(inputs=(plan,), id=plan.id + 1, title="skip", steps=steps, payload=placeholders)


def check_steps(plan: Node) -> None:
    """Refuse a length that is too large, or that is 0 on each rank once a remainder is dropped.

    The plan's ranks must be settled.
    """
    for node in plan.walk():
        node.cardinality  # noqa: B018  (It refuses a length that is too large.)
    for node in _from_distribute_on(plan):
        if node.cardinality == 0 and (total := node.input.cardinality) > 0:
            if isinstance(node, Distribute):
                raise node.too_few(total)
            if isinstance(node, Batch):
                raise _no_full_batch(node)


def _from_distribute_on(plan: Node) -> list[Node]:
    """Return the plan's `distribute` and the operators after it, or nothing if it has none."""
    distribute = distribution_of(plan)
    return list(plan.walk())[distribute.extent - 1 :] if distribute else []


def _no_full_batch(batch: Batch) -> PipelineError:
    return PipelineError(
        f"{batch.label} drops its remainder, and each rank has fewer than {batch.size:,} elements, so the epoch "
        "has no step. Use a smaller batch or fewer ranks, or drop_remainder=False."
    )


def _equal(one: dict[str, Any], other: dict[str, Any]) -> bool:
    try:
        return bool(to_plain(one) == to_plain(other))
    except TypeError:
        return False
