"""What operators need while they run: calling users' functions, and naming the elements that fail."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from feedline_protocol.columns import Values
from feedline_protocol.failure import ELEMENT_ERRORS, Failure
from feedline_protocol.hashing import Hashes, Indices, mix
from feedline_protocol.plan import Node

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


class Runtime:
    """The setting in which one bound plan runs."""

    def __init__(self, nodes: list[Node], seed: int, seed_globals: bool = False) -> None:
        self.nodes = nodes
        self.seed = seed  # for global generators and nested datasets
        self.seed_globals = seed_globals
        #: Told of each call before it is made. It may answer with a reason to fail the call instead.
        self.watch: Callable[[Node, int], str | None] | None = None
        self.variables: Mapping[str, Any] = {}
        #: What ignore_errors has dropped, and whether to warn of it. Whoever runs the plan empties this.
        self.skipped: list[tuple[str, bool]] = []
        self.states: dict[int, Any] = {}  # of each scan
        self._outer: tuple[Runtime, Node, Item] | None = None

    def nest_in(self, outer: "Runtime", node: Node, item: Item) -> None:
        """This runs the dataset that `node` has made from `item`."""
        self._outer, self.skipped = (outer, node, item), outer.skipped
        self.seed, self.seed_globals = outer.seed, outer.seed_globals or self.seed_globals
        if outer.watch:
            self.watch = lambda inner, key: outer.watch(node, mix(key, inner.id)) if outer.watch else None

    def skip(self, summary: str, warn: bool) -> None:
        self.skipped.append((summary, warn))

    @property
    def careful(self) -> bool:
        """Whether every call must go through `call`, rather than a faster loop."""
        return self.seed_globals or self.watch is not None

    def call(self, node: Node, item: Item, fn: Callable[..., Any], *arguments: Any) -> Any:
        """Return `fn(*arguments)`, or the Failure that it or the item already is."""
        if type(item.value) is Failure:
            return item.value
        if self.watch and (reason := self.watch(node, item.key)):
            return Failure(node.label, self.origin(item), reason)
        if self.seed_globals:
            seed_global_generators(mix(mix(self.seed, node.call_number), item.key))
        try:
            return fn(*arguments)
        except ELEMENT_ERRORS as error:
            return self.failure(node, item, error)

    def failure(self, node: Node, item: Item, error: BaseException) -> Failure:
        return Failure.of(error, node.label, self.origin(item))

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
