"""What operators need while they run: calling users' functions, and naming the elements that fail."""

import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import repeat
from threading import get_ident
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline_protocol.columns import Values, take
from feedline_protocol.courses import News
from feedline_protocol.failure import ELEMENT_ERRORS, Disagreement, Failure, may_pass
from feedline_protocol.hashing import Hashes, Indices, mix
from feedline_protocol.plan import Node
from feedline_protocol.reporting.meter import Meter, NestedMeter
from feedline_protocol.wanted import Wanted

Verdict: TypeAlias = tuple[str, bool]  # the reason, and whether the fault may pass

_RETRY_PAUSES = (0.02, 0.1, 0.5)

# The settings of fl.Variable, by name, while a pipeline's function may be running.
_variables: ContextVar[Mapping[str, Any] | None] = ContextVar("variables", default=None)
_worker_variables: Mapping[str, Any] | None = None  # the same for all of a worker's threads


def enter_worker(variables: Mapping[str, Any]) -> None:
    global _worker_variables
    _worker_variables = variables


def running_variables() -> Mapping[str, Any] | None:
    """What the running iteration started with, or None outside any pipeline."""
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


@dataclass(slots=True)
class Item:
    """An element, with the key that seeds its random draws and the record that it came from."""

    value: Any
    key: int
    source: int  # a node's id
    record: int

    def holding(self, value: Any) -> "Item":
        return Item(value, self.key, self.source, self.record)


@dataclass(slots=True)
class Items:
    """Many items at once, with no Python object for each."""

    values: Values
    keys: Hashes
    source: int
    records: Indices

    def __iter__(self) -> Iterator[Item]:
        return map(Item, self.values, self.keys.tolist(), repeat(self.source), self.records.tolist())

    def __getitem__(self, rows: Indices | slice) -> "Items":
        values = take(self.values, np.arange(len(self.keys))[rows])
        return Items(values, self.keys[rows], self.source, self.records[rows])


def pick_outputs(outputs: Iterable[Item | Items], wanted: Wanted) -> Iterator[Item | Items]:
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
    """Those that call a user's code in a task of `last`, the latest first."""
    fused = [last, *(node for before in last.inputs for node in before.fused())]
    return [node for node in fused if node.calls_user]


class Calls(NamedTuple):
    """What a thread is calling an operator on, so that a hang can be named. A loop notes this once for all its rows."""

    runtime: "Runtime"
    node: Node
    row: Callable[[], int]
    item: Callable[[int], Item] | Item


class Runtime:
    """The setting in which one bound plan runs."""

    def __init__(self, nodes: list[Node], seed: int, seed_globals: bool = False) -> None:
        self.nodes = nodes
        self.seed = seed  # for global generators and nested datasets
        self.seed_globals = seed_globals
        #: Told of each call before it is made. It may answer with a verdict that fails the call instead.
        self.watch: Callable[[Node, int], Verdict | None] | None = None
        self.variables: Mapping[str, Any] = {}
        #: What ignore_errors has dropped, and whether to warn of it. Whoever runs the plan empties this.
        self.skipped: list[tuple[str, bool]] = []
        self.states: dict[int, Any] = {}  # of each scan
        #: What a checkpoint must know of the run so far. Whoever runs the plan empties this too.
        self.news: News = []
        #: Operators with lower ids come before `distribute`, and must give the same elements on every machine.
        self.agreed_below = 0
        self.ordering_below = 0  # likewise, those of them whose values decide the order
        self.under_way: dict[int, tuple[Any, ...] | None] = {}  # the fields of Calls, by thread
        self.meter = Meter()
        self.meters_calls = False  # where no evaluator times them by the slice
        self._outer: tuple[Runtime, Node, Item] | None = None

    def nest_in(self, outer: "Runtime", node: Node, item: Item) -> None:
        """This runs the dataset that `node` has made from `item`."""
        self._outer, self.skipped = (outer, node, item), outer.skipped
        self.seed, self.seed_globals = outer.seed, outer.seed_globals or self.seed_globals
        self.under_way = outer.under_way
        if outer.meters_calls:
            self.meter, self.meters_calls = NestedMeter(outer.meter, node.id), True
        self.agreed_below = self.ordering_below = len(self.nodes) if outer.must_agree(node) else 0
        if outer.watch:
            self.watch = lambda inner, key: outer.watch(node, mix(key, inner.id)) if outer.watch else None

    def must_agree(self, node: Node) -> bool:
        return node.id < self.agreed_below

    def skip(self, summary: str, warn: bool) -> None:
        self.skipped.append((summary, warn))

    @property
    def careful(self) -> bool:
        """Whether every call must go through `call`, rather than a faster loop."""
        return self.seed_globals or self.watch is not None

    def call(
        self, node: Node, item: Item, fn: Callable[..., Any], *arguments: Any, once: bool = False
    ) -> Any:
        """Return `fn(*arguments)`, or the Failure that it or the item already is. `once` rules out retries."""
        if type(item.value) is Failure:
            return item.value
        if self.watch and (verdict := self.watch(node, item.key)):
            return self.keep(node, Failure(node.label, self.origin(item), verdict[0], passing=verdict[1]))
        under_way, thread = self.under_way, get_ident()
        outer, under_way[thread] = under_way.get(thread), (self, node, int, item)
        try:
            if self.meters_calls and self.meter.node != node.id:
                with self.meter.timing(node.id) as cost:
                    cost.elements += node.keeps_positions  # only then is a call an element
                    return self._seeded(node, item, fn, arguments)
            return self._seeded(node, item, fn, arguments) if self.seed_globals else fn(*arguments)
        except ELEMENT_ERRORS as error:
            if once:
                return self.failure(node, item, error)
            return self.recover(node, item, error, lambda: self._seeded(node, item, fn, arguments))
        finally:
            under_way[thread] = outer

    def _seeded(self, node: Node, item: Item, fn: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if self.seed_globals:
            seed_global_generators(mix(mix(self.seed, node.call_number), item.key))
        return fn(*arguments)

    def recover(self, node: Node, item: Item, error: BaseException, again: Callable[[], Any]) -> Any:
        """Return the failure, or before `distribute` the result of another try if the fault may pass."""
        for pause in _RETRY_PAUSES if self.must_agree(node) else ():
            if not may_pass(error):
                break
            time.sleep(pause)
            try:
                return again()
            except ELEMENT_ERRORS as later:
                error = later
        return self.failure(node, item, error)

    def failure(self, node: Node, item: Item, error: BaseException) -> Failure:
        return self.keep(node, Failure.of(error, node.label, self.origin(item)))

    def keep(self, node: Node, failure: Failure) -> Failure:
        """Return a failure, if it may keep its place in the stream."""
        if failure.passing and node.id < self.ordering_below:
            raise Disagreement(failure)
        return failure

    def origin(self, item: Item) -> str:
        own = self.nodes[item.source].describe(item.record)
        if self._outer is None:
            return own
        outer, node, parent = self._outer
        return f"{own}, inside {node.short_label} on {outer.origin(parent)}"


@contextmanager
def global_generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    torch = generator and generator.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if generator:
            generator.set_state(torch)


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.manual_seed(seed)
