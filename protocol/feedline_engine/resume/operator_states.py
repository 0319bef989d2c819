"""The state of each operator in one pass. Checkpoints store the keys of `saved`, so they never change."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline_engine.order.index_set import IndexSet
from feedline_engine.plan import Node
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.messages import Address
from feedline_protocol.plain import from_plain, to_plain


class StateMismatch(Exception):
    """Raised when the operator states cannot have come from this plan."""


@dataclass(slots=True)
class OperatorState:
    saved: dict[str, Any] = field(default_factory=dict)
    #: The states of its inputs, or for a repeat those of its passes.
    children: dict[int, OperatorState] = field(default_factory=dict)
    #: The rest is not saved. These events are ahead of the trainer, and `total` is the length once it is known.
    progress_events: list[Any] = field(default_factory=list)
    total: int | None = None
    resumed_at: int = 0  # The position from which a stream of `from_streams` was resumed.

    def into(self, step: int) -> OperatorState:
        return self.children.get(step) or self.children.setdefault(step, OperatorState())

    def save(self) -> dict[str, Any]:
        plain = {
            name: value.tolist() if isinstance(value, np.ndarray) else to_plain(value)
            for name, value in self.saved.items()
        }
        return plain | {str(n): part for n, child in sorted(self.children.items()) if (part := child.save())}

    @classmethod
    def load(cls, plain: dict[str, Any]) -> OperatorState:
        saved = {name: from_plain(value) for name, value in plain.items() if not name.isdigit()}
        for name, value in saved.items():
            if name not in ("notes", "losses") and not _is_whole(value, gaps=name == "cycle"):
                raise StateMismatch(f"its {name!r} is {value!r:.80}")
        children = {int(name): cls.load(part) for name, part in plain.items() if name.isdigit()}
        return cls(saved, children, total=saved.get("total"))

    def origins(self, wanted: IndexSet, found: list[Indices]) -> tuple[Indices, Indices]:
        """Save and return the input that each held element came from, and its number in that input.

        Each table in `found` has three rows: positions, inputs and numbers.
        """
        known = np.asarray(self.saved.pop("held", ()), np.int64).reshape(3, -1)
        table = np.concatenate([known, *found], axis=1)
        table = table[:, np.isin(table[0], wanted.held, assume_unique=True)]
        if table.shape[1] != len(wanted.held):
            raise StateMismatch("it does not say where some of the elements in a buffer came from")
        if table.size:
            self.saved["held"] = table
        return table[1], table[2]


@dataclass(slots=True)
class Walk:
    """What all the steps of one walk share."""

    trace: Callable[[Node, IndexSet, Visit], Node]
    restoring: bool  # Whether the states were just loaded, so that nothing has run yet.
    #: In the walk that takes in new and changed filters, the ids of those and of all later operators.
    edited: frozenset[int] = frozenset()
    held: int = 0  # The elements that all operators together are asked to hold.
    #: For the statistics, by node id: how many elements each has given, and what else its rule counts.
    reached: dict[int, int] = field(default_factory=dict)
    counts: dict[int, Any] = field(default_factory=dict)
    #: What is still wanted of each `share(mode="split")`, by its node id and address.
    splits: dict[tuple[int, Address], IndexSet] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Visit:
    """One operator's step in a walk of the plan: its state, and how to go on to its inputs."""

    state: OperatorState
    address: Address
    pass_: Pass
    walk: Walk

    def into(self, step: int = 0, salted: bool = False) -> Visit:
        """Step to an input, or to a repeat's pass. With `salted`, the step is hashed into its Pass."""
        pass_ = self.pass_.within(step) if salted else self.pass_
        address = (*self.address, step)
        return Visit(self.state.into(step), address, pass_, self.walk)

    def resume(self, node: Node, wanted: IndexSet) -> Node:
        return self.walk.trace(node, wanted, self)

    def with_input(self, node: Node, wanted: IndexSet, **changes: Any) -> Node:
        """Return the node with changed fields, over an input that gives only the `wanted` elements."""
        # Going through `resume` would add a stack frame for each operator, too many for the deepest plans.
        return replace(node, inputs=(self.walk.trace(node.input, wanted, self.into()),), **changes)

    def total(self, node: Node) -> int | None:
        """Return the node's length, if known. Only an indexed node's cardinality is sure: a file may end early."""
        if node.indexed:
            return node.cardinality if node.cardinality >= 0 else None
        return self.state.total


def _is_whole(value: Any, gaps: bool) -> bool:
    """Whether a value holds only whole numbers. A bad one must be refused before it reaches the daemon."""
    if isinstance(value, list | tuple):
        return all(type(part) is int or _is_whole(part, gaps) for part in value)
    return isinstance(value, int | np.integer) or (gaps and value is None)


def held_between(wanted: IndexSet, first: int, last: int) -> Indices:
    return wanted.held[wanted.held.searchsorted(first) : wanted.held.searchsorted(last)]
