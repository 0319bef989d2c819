"""Where `deterministic=False` may change the order: only where nothing later depends on it."""

from typing import Any

from feedline_engine.kinds import Parallel
from feedline_engine.operators.expanding import FlatMap, Interleave
from feedline_engine.operators.ordering import Slice
from feedline_engine.operators.trainers import Distribute, Share
from feedline_engine.operators.tuning import options_of
from feedline_engine.plan import Node


def unordered_nodes(plan: Node) -> list[Node]:
    """The operators whose finished work may overtake slower work that comes earlier, root first."""
    if any(isinstance(node, Distribute | Share) for node in plan.walk()):
        return []  # a reader that falls behind the others must be able to resume
    spine = [plan]
    while _passes_on_any_order(spine[-1]):
        spine.append(spine[-1].input)
    by_default = options_of(plan).get("deterministic", True)
    relaxed = [node for node in spine if _is_relaxed(node, by_default)]
    # An interleave chooses among its datasets by itself, and keeps the order within each.
    others = [spine.index(node) for node in relaxed if not isinstance(node, Interleave)]
    return [node for n, node in enumerate(spine) if node in relaxed or n < max(others, default=0)]


def delivers_as_finished(plan: Node) -> bool:
    return any(not isinstance(node, Interleave) for node in unordered_nodes(plan))


def first_relaxed(plan: Node, options: dict[str, Any]) -> Node | None:
    """The first operator that the user has allowed to overtake, whether or not it can."""
    return next((node for node in plan.walk() if _is_relaxed(node, options.get("deterministic", True))), None)


def _passes_on_any_order(node: Node) -> bool:
    # Another order would mean other elements.
    selects = isinstance(node, Slice) and (node.start or node.step > 1)
    return node.order_blind and not selects and not (isinstance(node, Parallel) and node.sequential)


def _is_relaxed(node: Node, by_default: bool) -> bool:
    if not isinstance(node, Parallel):
        return False
    if node.deterministic is not None:
        return not node.deterministic
    return not by_default and node.calls_user and node.order_blind and type(node) is not FlatMap
