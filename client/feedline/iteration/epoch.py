"""One epoch of a dataset: the plan that it runs, and how far it has come. It may outlive several jobs."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from feedline import variable
from feedline.checkpoint import recording, restoring, seeds
from feedline.compile.distributing import depends_on_epoch
from feedline.compile.file_order import follow_files
from feedline.compile.function_copies import with_fresh_state
from feedline.compile.passes import prepare
from feedline.compile.sharing import with_reader_id
from feedline.compile.slices import check_slices
from feedline.debug import LocalJob, runs_in_place
from feedline.feed import Feed
from feedline.iteration.agreement import Watch, WatchedFeed
from feedline.iteration.epoch_counter import Upcoming
from feedline.iteration.remainders import NeverEmpty, check_steps, dropping_batch
from feedline.session.addresses import chosen_address, user_address
from feedline.session.connection import Connection, connection_to, with_reconnect
from feedline.session.job import RemoteJob
from feedline.sources.memory import Owned
from feedline_engine.operators.caching import WriteChunks
from feedline_engine.operators.expanding import Generate
from feedline_engine.operators.trainers import Share, distribution_of, split_in
from feedline_engine.operators.tuning import options_of
from feedline_engine.plan import Node, Payload, transform
from feedline_engine.resume import Journal
from feedline_engine.runtime import is_inside_pipeline
from feedline_engine.source import MapAll
from feedline_engine.unordered import unordered_nodes
from feedline_protocol.errors import DaemonGone
from feedline_protocol.messages import Join, ProgressEvents
from feedline_protocol.plain import to_plain


@dataclass(eq=False)
class SourceState:
    started: int = 0  # how many epochs they have read, in this process
    #: Seeds that were drawn here, and those of a restored state that take their place.
    drawn: dict[int, int] = field(default_factory=dict)
    #: The latest values of the Variables. One payload, so that they are sent again only when they change.
    variables: Payload = field(default_factory=lambda: Payload({}))
    reader_id: int = field(default_factory=lambda: secrets.randbits(63))  # among the readers of a share
    awaited_address: str | None = None  # with `reconnect`


# A dataset that is read only once should not cost more calls than it needs, if its reader is quick to finish.
_FIRST_PREFETCH_DELAY = 0.02


@dataclass(frozen=True)
class Origin:
    """What an epoch needs of its Dataset."""

    plan: Node
    source_states: tuple[SourceState, ...]
    address: str | None
    map_all: MapAll


class Epoch:
    def __init__(
        self,
        origin: Origin,
        number: int,
        counted: Upcoming | None,
        state: dict[str, Any] | None = None,
        strict: bool = True,
    ) -> None:
        """`counted` is None for an epoch that leaves the dataset's count alone. `state` must have been checked."""
        self.number, self._origin, self._counted = number, origin, counted
        # A window's elements are here already.
        sources = (node for node in origin.plan.walk() if not node.inputs)
        is_window = all(isinstance(node.user, Owned) for node in sources)
        self._in_place = runs_in_place() or is_window
        self._names: list[tuple[Node, str, tuple[Any, ...]]] = []  # that it has joined, to join them again
        plan = transform(origin.plan, follow_files)
        fit = restoring.fitted(plan, state, strict) if state else restoring.Fit(plan, {}, {})
        self._variables = variable.snapshot() | fit.variables
        drawn = _merged_drawn(origin.source_states) | fit.drawn
        self._source_plan = seeds.with_drawn(fit.plan, drawn)
        plan = self._prepared(self._source_plan)
        check_steps(plan)
        plan, self.start, self._marks = restoring.placed(plan, state) if state else (plan, 0, {})
        self.over, self._opened = bool(state and state["over"]), False
        self.plan = transform(plan, partial(with_reader_id, origin.source_states[0].reader_id))
        self._journal = (
            None if unordered_nodes(self.plan) else Journal(self.plan, number, self.start, self._marks)
        )
        check_slices(seeds.with_drawn(origin.plan, drawn), number, resumed=bool(state))
        self._watch = self._watch_of_ranks()
        # If the length is not known, only reading can tell whether the remainder leaves a step.
        self._dropping = None if state or self.plan.cardinality >= 0 else dropping_batch(self.plan)
        for source_state in origin.source_states:  # only now: a state that is refused must leave no trace
            source_state.drawn |= fit.drawn
        if not is_inside_pipeline() and not is_window:
            self._description  # noqa: B018  (now, before any function has run and changed)

    def open(self, position: int) -> Feed:
        """Start a job at `position`, which is the start or, after an earlier job, what that has delivered."""
        feed = self._job(position)
        if self._dropping and not position:
            feed = NeverEmpty(feed, self._dropping)
        return WatchedFeed(self._watch, feed, position - self.start) if self._watch else feed

    def _job(self, position: int) -> Feed:
        if self.over:
            return LocalJob(self.plan, self.number, None)
        if self._journal and self._opened:  # the new job will bring the news from here on again
            self._marks = self._journal.operator_states(position)
            self._journal = Journal(self.plan, self.number, position, self._marks)
        self._opened = True
        if self._in_place:
            rest = self._journal.rest if self._journal else self.plan
            if runs_in_place() and not is_inside_pipeline():
                # A later job replays a function that keeps state, so this one must leave it unused.
                rest = transform(rest, with_fresh_state)
            return LocalJob(self.plan, self.number, rest)
        return RemoteJob(
            self._connection(), self.plan, self.number, position, self._marks, self._next_epoch_delay()
        )

    def reconnect(self, lost: DaemonGone, position: int, given_up: Callable[[], bool]) -> Feed:
        """Go on once a daemon is back, if the options allow that and the pipeline has a state."""
        if (
            not (seconds := options_of(self.plan).get("reconnect"))
            or not self._journal
            or split_in(self.plan)
        ):
            raise lost

        def attempt() -> Feed:
            for name in self._names.copy():
                self._join(*name)
            return self.open(position)

        return with_reconnect(seconds, attempt, given_up)

    def _watch_of_ranks(self) -> Watch | None:
        distribute = distribution_of(self.plan)
        if not distribute or not self._counted or not depends_on_epoch(distribute):
            return None
        connection = None if self._in_place else partial(connection_to, self._origin.address, start=False)
        return Watch(self._origin.plan, distribute, self._counted, connection)

    def _connection(self) -> Connection:
        source_state = self._origin.source_states[0]
        connection = connection_to(self._origin.address or chosen_address() or source_state.awaited_address)
        # While the user's own daemon restarts, another must not start by itself.
        if connection.address == user_address() and options_of(self._origin.plan).get("reconnect"):
            source_state.awaited_address = connection.address
        return connection

    def handle_event(self, progress_events: ProgressEvents, position: int) -> None:
        if self._journal:
            self._journal.add(progress_events, position)

    def state(self, position: int) -> dict[str, Any]:
        recording.refuse_stateless(self._origin.plan)
        assert self._journal
        return recording.state_at(
            self.plan, self._journal, self.number, position, self.over, self._description
        )

    @cached_property
    def _description(self) -> recording.Description:
        return recording.description(self._source_plan, self.plan, self._variables)

    def _prepared(self, plan: Node) -> Node:
        source_state = self._origin.source_states[0]
        if not _equal(source_state.variables.value, self._variables):
            source_state.variables = Payload(self._variables)
        return prepare(
            plan, self._origin.map_all, source_state.variables, None if self._in_place else self._join
        )

    def _join(self, node: Node, signature: str, own_seeds: tuple[Any, ...]) -> tuple[Any, ...]:
        assert isinstance(node, Share)
        connection = self._connection()
        with connection.shipper.lock:
            request = Join(node.group, signature, own_seeds, connection.shipper.payload_id_of(node))
            first_seeds = connection.control.ask(request, Join).seeds
        self._names = [*(name for name in self._names if name[0] is not node), (node, signature, first_seeds)]
        return first_seeds

    def _next_epoch_delay(self) -> float | None:
        """Generators may be live, a cache on disk changes the plan, and some readers must not claim ahead."""
        for node in self.plan.walk():
            claims = isinstance(node, Share) and (node.mode == "split" or node.consumers)
            if claims or isinstance(node, Generate) or (isinstance(node, WriteChunks) and not node.whole):
                return None
        if not self._counted or self.start or self._marks:
            return None
        return 0.0 if self._origin.source_states[0].started else _FIRST_PREFETCH_DELAY


def _merged_drawn(source_states: tuple[SourceState, ...]) -> dict[int, int]:
    return {own: saved for source_state in source_states for own, saved in source_state.drawn.items()}


def _equal(one: dict[str, Any], other: dict[str, Any]) -> bool:
    try:
        return bool(to_plain(one) == to_plain(other))
    except TypeError:
        return False
