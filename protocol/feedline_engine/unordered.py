"""Finding where `deterministic=False` may change the order, which is only where nothing later depends on it."""

from typing import Any

from feedline_engine.kinds import Parallel
from feedline_engine.operators.expanding import FlatMap, Interleave
from feedline_engine.operators.trainers import Distribute, Share
from feedline_engine.operators.tuning import options_of
from feedline_engine.plan import Node


def unordered_nodes(plan: Node) -> list[Node]:
    """Return the operators whose results may be passed on in the order in which they finish, root first."""
    if any(isinstance(node, Distribute | Share) for node in plan.walk()):
        return []  # A reader that falls behind the others must be able to resume.
    chain = [plan]
    while chain[-1].accepts_any_order and not chain[-1].sequential:
        chain.append(chain[-1].input)
    by_default = options_of(plan).get("deterministic", True)
    relaxed = [node for node in chain if _is_relaxed(node, by_default)]
    # An interleave chooses among its datasets by itself, and keeps the order within each.
    others = [chain.index(node) for node in relaxed if not isinstance(node, Interleave)]
    return [node for n, node in enumerate(chain) if node in relaxed or n < max(others, default=0)]


def delivers_as_finished(plan: Node) -> bool:
    return any(not isinstance(node, Interleave) for node in unordered_nodes(plan))


def first_relaxed(plan: Node, options: dict[str, Any]) -> Node | None:
    """Return the first operator to which `deterministic=False` applies, even if it has no effect there."""
    return next((node for node in plan.walk() if _is_relaxed(node, options.get("deterministic", True))), None)


def _is_relaxed(node: Node, by_default: bool) -> bool:
    if not isinstance(node, Parallel):
        return False
    if node.deterministic is not None:
        return not node.deterministic
    return not by_default and node.calls_user and node.accepts_any_order and type(node) is not FlatMap
