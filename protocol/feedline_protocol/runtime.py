"""What operators need while they run: calling users' functions, and naming the elements that fail."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_protocol.failure import ELEMENT_ERRORS, Failure
from feedline_protocol.hashing import mix
from feedline_protocol.plan import Node

_inside = ContextVar("inside_pipeline", default=False)
_is_worker = False


def enter_worker() -> None:
    global _is_worker
    _is_worker = True


def is_inside_pipeline() -> bool:
    """Whether the caller may be a pipeline's function. A dataset that it iterates then runs in place."""
    return _is_worker or _inside.get()


@contextmanager
def inside_pipeline() -> Iterator[None]:
    token = _inside.set(True)
    try:
        yield
    finally:
        _inside.reset(token)


@dataclass(slots=True)
class Item:
    """An element, with the key that seeds its random draws and the record that it came from."""

    value: Any
    key: int
    source: int  # a node's id
    record: int

    def holding(self, value: Any) -> "Item":
        return Item(value, self.key, self.source, self.record)


class Runtime:
    """The setting in which one bound plan runs."""

    def __init__(self, nodes: list[Node], seed: int, seed_globals: bool = False) -> None:
        self.nodes = nodes
        self.seed = seed  # for global generators and nested datasets
        self.seed_globals = seed_globals
        #: Told of each call before it is made. It may answer with a reason to fail the call instead.
        self.watch: Callable[[Node, int], str | None] | None = None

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
            seed_global_generators(mix(mix(self.seed, node.id), item.key))
        try:
            return fn(*arguments)
        except ELEMENT_ERRORS as error:
            return self.failure(node, item, error)

    def failure(self, node: Node, item: Item, error: BaseException) -> Failure:
        return Failure.of(error, node.label, self.origin(item))

    def origin(self, item: Item) -> str:
        return self.nodes[item.source].describe(item.record)


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.manual_seed(seed)
