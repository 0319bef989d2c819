"""What is known of one reading of one operator. Checkpoints store the names of these facts, so they never change."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline_engine.order.index_set import IndexSet
from feedline_engine.plan import Node
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.messages import Address
from feedline_protocol.plain import from_plain, to_plain


class StateMismatch(Exception):
    """The marks cannot have come from this plan."""


@dataclass(slots=True)
class OperatorState:
    facts: dict[str, Any] = field(default_factory=dict)
    below: dict[int, OperatorState] = field(default_factory=dict)
    #: Not saved: news that is ahead of the trainer, and the operator's length as soon as that is known.
    progress_events: list[Any] = field(default_factory=list)
    total: int | None = None
    asked: int = 0  # not saved either: the position that a stream was resumed at

    def into(self, step: int) -> OperatorState:
        return self.below.get(step) or self.below.setdefault(step, OperatorState())

    def save(self) -> dict[str, Any]:
        saved = {
            name: value.tolist() if isinstance(value, np.ndarray) else to_plain(value)
            for name, value in self.facts.items()
        }
        return saved | {str(step): part for step, mark in sorted(self.below.items()) if (part := mark.save())}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> OperatorState:
        facts = {name: from_plain(value) for name, value in saved.items() if not name.isdigit()}
        for name, value in facts.items():
            if name != "notes" and not _is_whole(value, gaps=name == "cycle"):
                raise StateMismatch(f"its {name!r} is {value!r:.80}")
        below = {int(name): cls.load(part) for name, part in saved.items() if name.isdigit()}
        return cls(facts, below, total=facts.get("total"))

    def origins(self, wanted: IndexSet, found: list[Indices]) -> tuple[Indices, Indices]:
        """Keep where each held element came from: rows of (its position, an input, its number there)."""
        known = np.asarray(self.facts.pop("held", ()), np.int64).reshape(3, -1)
        table = np.concatenate([known, *found], axis=1)
        table = table[:, np.isin(table[0], wanted.held, assume_unique=True)]
        if table.shape[1] != len(wanted.held):
            raise StateMismatch("it does not say where some of the elements in a buffer came from")
        if table.size:
            self.facts["held"] = table
        return table[1], table[2]


@dataclass(frozen=True, slots=True)
class Place:
    """Where a walk has got to."""

    mark: OperatorState
    address: Address
    reading: Pass
    opening: bool  # whether nothing has run since the marks were loaded
    trace: Callable[[Node, IndexSet, Place], Node]

    def into(self, step: int = 0, salted: bool = False) -> Place:
        reading = self.reading.within(step) if salted else self.reading
        return Place(self.mark.into(step), (*self.address, step), reading, self.opening, self.trace)

    def resume(self, node: Node, wanted: IndexSet) -> Node:
        return self.trace(node, wanted, self)

    def total(self, node: Node) -> int | None:
        """Only an indexed operator's cardinality is sure: a damaged file may end early."""
        if node.indexed:
            return node.cardinality if node.cardinality >= 0 else None
        return self.mark.total


def _is_whole(value: Any, gaps: bool) -> bool:
    """Whether it is made of whole numbers. Checked at once, as some facts are first used in the daemon."""
    if isinstance(value, list | tuple):
        return all(type(part) is int or _is_whole(part, gaps) for part in value)
    return isinstance(value, int | np.integer) or (gaps and value is None)


def held_between(wanted: IndexSet, first: int, last: int) -> Indices:
    return wanted.held[wanted.held.searchsorted(first) : wanted.held.searchsorted(last)]
