"""Resuming with another number of ranks, or with other operators after `distribute`."""

from collections.abc import Iterator
from math import prod
from typing import Any

from feedline_engine.operators.batching import Batch, Lists
from feedline_engine.operators.ordering import Repeat, Slice
from feedline_engine.operators.trainers import Distribute
from feedline_engine.plan import Node
from feedline_engine.resume.operator_states import OperatorState, Visit
from feedline_engine.resume.tracing import is_transparent
from feedline_protocol.errors import PipelineError

_ALL_TAKEN = 1 << 52  # This many elements stands for all. Every JSON parser holds it exactly.


def _followers(plan: Node) -> Iterator[Node]:
    """Yield the operators after `distribute`, last first, and then `distribute` itself."""
    while not isinstance(plan, Distribute):
        if not is_transparent(plan):
            yield plan
        plan = plan.input
    yield plan


def _unit(node: Node) -> int:
    """Return how many of `distribute`'s inputs it takes for every rank to get one element of this node."""
    *after, distribute = _followers(node)
    assert isinstance(distribute, Distribute)
    sizes = (each.size for each in after if isinstance(each, Batch) and not isinstance(each, Lists))
    return distribute.parts * prod(sizes)


def progress(plan: Node, position: int, visit: Visit) -> dict[str, Any]:
    """Return how far all ranks together have come, in terms that hold for any number of ranks and batch size.

    Whether the end is known yet depends on timing. So `least` says how many more inputs another step would
    have needed: with fewer, the epoch or pass was over, and another grouping must not give its remainder.
    """
    passes, taken, least = [], [], 1
    for node in _followers(plan):
        step = 0
        if (total := visit.total(node)) is not None and not isinstance(node, Lists):
            position = min(position, total)
        if isinstance(node, Distribute):
            least = _needed(least, node.parts, node.remainder == "drop")
            least = max(least, 0 if position else visit.state.saved.get("least", 0))
            position = visit.state.saved.get("origin", 0) + position * node.parts
            break
        if isinstance(node, Repeat):
            step, position = _pass_at(node, position, visit)
            passes.append(step)
            least = 1
        elif isinstance(node, Slice):
            used = visit.state.saved.get("used", 0) + position
            is_over = node.stop is not None and used + least > node.stop
            taken.append(_ALL_TAKEN if is_over else used * _unit(node))
        elif isinstance(node, Batch) and not isinstance(node, Lists):
            position, least = position * node.size, _needed(least, node.size, node.drop_remainder)
        visit = visit.into(step)
    address = list(visit.address)
    return {"position": position, "passes": passes, "taken": taken, "least": least, "address": address}


def _needed(groups: int, size: int, only_full: bool) -> int:
    return groups * size if only_full else (groups - 1) * size + 1


def _pass_at(node: Repeat, position: int, visit: Visit) -> tuple[int, int]:
    if node.indexed:
        return divmod(position, node.input.cardinality) if node.input.cardinality > 0 else (0, position)
    number, position = visit.state.saved.get("pass", 0), position - visit.state.saved.get("start", 0)
    while (total := visit.into(number).total(node.input)) is not None and position >= total and position:
        number, position = number + 1, position - total
    return number, position


def regroup(plan: Node, operator_states: dict[str, Any], reached: dict[str, Any]) -> dict[str, Any]:
    """Return operator states with which `plan`, at its position 0, continues from another plan's `progress`."""
    kept = OperatorState.load(operator_states)
    for step in reached["address"]:
        kept = kept.into(step)
    followers = list(_followers(plan))
    passes, taken = list(reached["passes"]), list(reached["taken"])
    if len(passes) != sum(isinstance(node, Repeat) for node in followers):
        raise PipelineError(
            f"the state is of a pipeline with {len(passes)} repeat() after distribute. Each repeat changes the "
            "order of what comes before it, so keep their number."
        )
    root = state = OperatorState()
    for node in followers[:-1]:
        step = passes.pop(0) if isinstance(node, Repeat) else 0
        if step:
            state.saved["pass"] = step
        if isinstance(node, Slice) and taken:
            state.saved["used"] = round(taken.pop(0) / _unit(node))
        state = state.into(step)
    state.saved = {"origin": reached["position"], "reached": kept.saved.get("reached", 0)}
    state.saved["least"], state.children = reached["least"], kept.children
    return root.save()
