"""Going on from a state with a filter that is new, or has changed.

The filter then applies to every element that the trainer has yet to receive. A later buffer may hold some that it
now rejects. Those keep their places, as `DROPPED`, and a `Sweep` after the last buffer removes them.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from feedline.checkpoint.states import mismatch
from feedline_engine.kinds import Expanding, GroupingByValue
from feedline_engine.operators.batching import Batch, Lists
from feedline_engine.operators.expanding import Filter, FilterHistory, Sweep
from feedline_engine.operators.joining import Zip
from feedline_engine.operators.ordering import Reordering, Shuffle, Slice
from feedline_engine.operators.picking import NewFilter
from feedline_engine.operators.trainers import distribution_of
from feedline_engine.operators.windowing import Window
from feedline_engine.plan import Node, transform
from feedline_engine.resume import Journal
from feedline_engine.resume.tracing import is_replayed

_NOW = FilterHistory.ADDED_NOW | FilterHistory.CHANGED_NOW


def with_stand_ins(plan: Node, history: FilterHistory = FilterHistory.ADDED) -> Node:
    """Replace added filters by stand-ins, so that the plan is compiled as it was when its epoch began."""

    def stand_in(node: Node) -> Node:
        if not isinstance(node, Filter) or history not in node.history:
            return node
        kept = {name: getattr(node, name) for name in ("inputs", "payload", "title", "site", "id", "nonce")}
        return NewFilter(filter=node, **kept)

    return transform(plan, stand_in)


def with_new_filters(
    plan: Node, epoch: int, position: int, states: dict[str, Any]
) -> tuple[Node, dict[str, Any]]:
    """Return a bound plan with its filters and sweeps in place, and the operator states that go with it."""
    if not any(isinstance(node, NewFilter) or getattr(node, "has_changed", False) for node in plan.walk()):
        return plan, states
    plan = transform(transform(plan, _shuffled_first), _without_stand_in)
    distribute = distribution_of(plan)
    head = distribute.input if distribute else plan
    _check_change(head, [])
    swept, ids = _with_sweeps(head), count()
    plan = transform(plan, lambda node: swept if node is head else node) if distribute else swept
    plan = transform(plan, lambda node: replace(node, id=next(ids)))
    edited = frozenset(node.id for node in plan.walk() if any(each.history & _NOW for each in _filters(node)))
    if not edited:
        return plan, states
    before = with_stand_ins(plan, FilterHistory.ADDED_NOW)
    return plan, Journal(before, epoch, position, states, edited).saved()


def _without_stand_in(node: Node) -> Node:
    if not isinstance(node, NewFilter):
        return node
    return replace(
        node.filter, inputs=node.inputs, id=node.id, call_number=node.call_number, nonce=node.nonce
    )


def _filters(plan: Node) -> Iterator[Filter]:
    return (node for node in plan.walk() if isinstance(node, Filter))


def _shuffled_first(node: Node) -> Node:
    """A shuffle of positions must go on permuting the same ones, so it moves before the filters that were added."""
    if not isinstance(node, Shuffle) or not node.indexed or not _has_stand_in(node.input):
        return node
    below = node.input
    if not isinstance(below, NewFilter) and not below.keeps_positions:
        raise _refusal(next(each for each in below.walk() if isinstance(each, NewFilter)), node)
    return replace(below, inputs=(_shuffled_first(replace(node, inputs=below.inputs)),))


def _has_stand_in(plan: Node) -> bool:
    return any(isinstance(node, NewFilter) for node in plan.walk())


def _is_buffer(node: Node) -> bool:
    holds_elements = isinstance(node, Shuffle | Reordering | GroupingByValue | Expanding)
    return holds_elements and not isinstance(node, Filter)


def _check_change(node: Node, later: list[Node]) -> None:
    """Refuse a change before an operator that would then repeat or lose elements."""
    if isinstance(node, Filter) and node.history & _NOW:
        for number, other in enumerate(later):
            counts_places = isinstance(other, Window) or (isinstance(other, Slice) and other.step > 1)
            joins = isinstance(other, Batch | Zip) and not isinstance(other, Lists)
            if is_replayed(other) or counts_places or (joins and any(map(_is_buffer, later[:number]))):
                raise _refusal(node, other)
    for each in node.inputs:
        _check_change(each, [*later, node])


def _refusal(changed: Node, later: Node) -> Exception:
    return mismatch(
        f"{changed.label} is new or has changed, or a Variable has, and {later.label} depends on what it kept before",
        f"Leave those as they were, and add a filter after {later.short_label}.",
    )


def _with_sweeps(node: Node) -> Node:
    """Put a Sweep after the last buffer that follows each changed filter."""
    changed = [each for each in _filters(node) if each.has_changed]
    if not changed:
        return node
    if not _is_buffer(node):
        return replace(node, inputs=tuple(map(_with_sweeps, node.inputs)))
    is_old = any(FilterHistory.CHANGED_BEFORE in each.history for each in changed)
    history = FilterHistory(0) if is_old else FilterHistory.ADDED_NOW
    return Sweep(inputs=(node,), title=node.title, has_changed=True, history=history)
