"""What operators need while they run: calling users' functions, and naming the elements that fail."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import repeat
from threading import get_ident
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline_engine.functions import ranks
from feedline_engine.functions.caller import Caller
from feedline_engine.functions.seeding import Draws
from feedline_engine.lineage import Lineage
from feedline_engine.meter import Meter, NestedMeter
from feedline_engine.order.index_set import IndexSet
from feedline_engine.plan import Node
from feedline_engine.process.file_tracking import TRACKERS, note_paths
from feedline_protocol.elements.columns import Values, take
from feedline_protocol.errors import PipelineError
from feedline_protocol.failure import ELEMENT_ERRORS, Disagreement, Failure, is_transient
from feedline_protocol.hashing import Hashes, Indices, mix
from feedline_protocol.messages import ProgressEvents

Verdict: TypeAlias = tuple[str, bool]  # Why a call is refused, and whether that fault is transient.

_RETRY_PAUSES = (0.02, 0.1, 0.5)

# The value of each fl.Variable by name. It is set only while a pipeline's function may be running.
_variables: ContextVar[Mapping[str, Any] | None] = ContextVar("variables", default=None)
_worker_variables: Mapping[str, Any] | None = None  # A worker's threads all share these values.


def enter_worker(variables: Mapping[str, Any]) -> None:
    global _worker_variables
    _worker_variables = variables


def running_variables() -> Mapping[str, Any] | None:
    """Return the variables that the running iteration started with, or None outside any pipeline."""
    return _variables.get() if _worker_variables is None else _worker_variables


def is_inside_pipeline() -> bool:
    """Whether the caller may be a pipeline's function. A dataset that it iterates then runs in place."""
    return running_variables() is not None


@contextmanager
def inside_pipeline(variables: Mapping[str, Any]) -> Iterator[None]:
    token = _variables.set(variables)
    try:
        yield
    finally:
        _variables.reset(token)


def next_inside_pipeline(variables: Mapping[str, Any], items: Iterator["Item"]) -> "Item | None":
    """Return the next item. This avoids `with`, where a badly timed Ctrl-C would skip the reset."""
    outer = _variables.get()
    try:
        _variables.set(variables)
        return next(items, None)
    finally:
        _variables.set(outer)


@dataclass(slots=True)
class Item:
    """An element, with the key that seeds its random draws and the record that it came from."""

    value: Any
    key: int
    source: int  # The id of the node that read the record.
    record: int
    size: int = 0  # The bytes that it counts for in a shuffle's block.

    def holding(self, value: Any) -> "Item":
        return Item(value, self.key, self.source, self.record)


@dataclass(slots=True)
class Items:
    """Many items at once, with no Python object for each."""

    values: Values
    keys: Hashes
    source: int
    records: Indices
    sizes: Indices | None = None

    def __iter__(self) -> Iterator[Item]:
        sizes = repeat(0) if self.sizes is None else self.sizes.tolist()
        return map(Item, self.values, self.keys.tolist(), repeat(self.source), self.records.tolist(), sizes)

    def __getitem__(self, rows: Indices | slice) -> "Items":
        values = take(self.values, np.arange(len(self.keys))[rows])
        sizes = None if self.sizes is None else self.sizes[rows]
        return Items(values, self.keys[rows], self.source, self.records[rows], sizes)


def pick_outputs(outputs: Iterable[Item | Items], wanted: IndexSet) -> Iterator[Item | Items]:
    """Yield the outputs at the wanted positions, counting each row of an `Items` as one."""
    seen, start, held = 0, wanted.start, set(wanted.held.tolist())
    for found in outputs:
        size = 1 if isinstance(found, Item) else len(found.keys)
        if (seen >= start and wanted.stop is None) or (size == 1 and seen in held):
            yield found
        elif isinstance(found, Items):
            yield found[wanted.rows_in(seen, size)]
        seen += size
        if wanted.stop is not None and seen >= wanted.stop:
            return


def users_operators(last: Node) -> list[Node]:
    """Return the operators that call a user's function in a task of `last`, the latest first."""
    fused = [last, *(node for before in last.inputs for node in before.fused())]
    return [node for node in fused if node.calls_user]


class Calls(NamedTuple):
    """The call that a thread is making, so that a hang can be named. A loop records one for all its rows."""

    runtime: "Runtime"
    node: Node
    row: Callable[[], int]
    item: Callable[[int], Item] | Item


class Runtime:
    """The mutable state of one run of a bound plan, and the way in which its operators call users' code."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        #: Seeds and protects the calls of users' code. Without one, as inside another pipeline's function,
        #: they draw from the generators as they find them.
        self.caller: Caller | None = None
        #: The operator through which other ranks get the results of the present task, if there is one.
        self.common_to_ranks: Node | None = None
        #: A hook that runs before each call. If it returns a verdict, the call fails without being made.
        self.watch: Callable[[Node, int], Verdict | None] | None = None
        self.variables: Mapping[str, Any] = {}
        #: The errors that `ignore_errors` dropped, and whether to warn of each. The plan's runner empties it.
        self.skipped: list[tuple[str, bool]] = []
        self.states: dict[int, Any] = {}  # The state of each `scan`, by node id.
        #: What a checkpoint must know of the run so far. The plan's runner empties this too.
        self.progress_events: ProgressEvents = []
        #: Operators with lower ids come before `distribute`, and must give the same elements on every machine.
        self.agreed_below = 0
        self.ordering_below = 0  # Below this id, their values also decide the order.
        self.under_way: dict[int, tuple[Any, ...] | None] = {}  # The fields of Calls, by thread.
        self.meter = Meter()
        self.meters_calls = False  # Debug mode sets this, since it has no slices to time.
        #: Only `origins` sets this. It then lists what each element was made of that has more than one origin.
        self.lineage: Lineage | None = None
        self._outer: tuple[Runtime, Node, Item] | None = None

    def nest_in(self, outer: "Runtime", node: Node, item: Item) -> None:
        """Set up this runtime for the dataset that `node`'s function returned for `item`."""
        self._outer, self.skipped = (outer, node, item), outer.skipped
        self.caller = outer.caller and outer.caller.inside(node)
        self.under_way = outer.under_way
        if outer.meters_calls:
            self.meter, self.meters_calls = NestedMeter(outer.meter, node.id), True
        self.agreed_below = self.ordering_below = len(self.nodes) if node.id < outer.agreed_below else 0
        if outer.watch:
            self.watch = lambda inner, key: outer.watch(node, mix(key, inner.id)) if outer.watch else None

    def skip(self, summary: str, warn: bool) -> None:
        self.skipped.append((summary, warn))

    def may_loop(self, node: Node) -> bool:
        """Whether `node`'s code may run in a plain loop, without `call`. If so, that loop must run next."""
        return not self.watch and (not node.runs_user_code or not self.caller or self.caller.may_loop(node))

    def check_calls(self) -> None:
        """Raise RunAgain if a function has done what its faster path assumed it would not."""
        if self.caller:
            self.caller.check()
        if ranks.asked and self.common_to_ranks:
            raise PipelineError(
                f"a function before {self.common_to_ranks.label} has asked for its rank, by {min(ranks.asked)}, but "
                "all ranks share those results. Move the function after that operator, or read the rank in the "
                "trainer and pass it to the function as a value."
            )

    def call(
        self, node: Node, item: Item, fn: Callable[..., Any], *arguments: Any, series: Draws | None = None
    ) -> Any:
        """Return `fn(*arguments)`, or the Failure that it or the item already is.

        With a `series`, this is one step of a Python generator. It continues that step's draws, and is not retried.
        """
        if type(item.value) is Failure:
            return item.value
        if TRACKERS:
            note_paths(item.value)
        if self.watch and (verdict := self.watch(node, item.key)):
            return self.keep(node, Failure(node.label, self.origin(item), verdict[0], transient=verdict[1]))
        under_way, thread = self.under_way, get_ident()
        outer, under_way[thread] = under_way.get(thread), (self, node, int, item)
        try:
            if self.meters_calls and self.meter.node != node.id:
                with self.meter.timing(node.id) as cost:
                    cost.elements += node.keeps_positions  # Only then is each call one element.
                    return self._invoke(node, item, fn, arguments, series)
            return self._invoke(node, item, fn, arguments, series)
        except ELEMENT_ERRORS as error:
            if series:
                return self.failure(node, item, error)
            return self.recover(node, item, error, lambda: self._invoke(node, item, fn, arguments, None))
        finally:
            under_way[thread] = outer

    def _invoke(
        self, node: Node, item: Item, fn: Callable[..., Any], arguments: tuple[Any, ...], series: Draws | None
    ) -> Any:
        if self.caller and node.runs_user_code:
            return self.caller.call(node, item.key, fn, arguments, series)
        return fn(*arguments)

    def recover(self, node: Node, item: Item, error: BaseException, again: Callable[[], Any]) -> Any:
        """Return a Failure. Before `distribute`, where ranks must agree, retry a transient error first."""
        for pause in _RETRY_PAUSES if node.id < self.agreed_below else ():
            if not is_transient(error):
                break
            time.sleep(pause)
            try:
                return again()
            except ELEMENT_ERRORS as later:
                error = later
        return self.failure(node, item, error)

    def failure(self, node: Node, item: Item, error: BaseException) -> Failure:
        if self.caller:
            self.caller.reuse.check_constants(after_error=True)
        return self.keep(node, Failure.of(error, node.label, self.origin(item)))

    def keep(self, node: Node, failure: Failure) -> Failure:
        """Return the failure, or raise if it is transient and would change the order that ranks agree on."""
        if failure.transient and node.id < self.ordering_below:
            raise Disagreement(failure)
        return failure

    def origin(self, item: Item) -> str:
        own = self.nodes[item.source].describe(item.record)
        if self._outer is None:
            return own
        outer, node, parent = self._outer
        return f"{own}, inside {node.short_label} on {outer.origin(parent)}"
