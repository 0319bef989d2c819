"""Going on with another number of ranks, or other operators after `distribute`."""

from collections.abc import Iterator
from math import prod
from typing import Any

from feedline_engine.operators.batching import Batch, Lists
from feedline_engine.operators.ordering import Repeat, Slice
from feedline_engine.operators.trainers import Distribute
from feedline_engine.plan import Node
from feedline_engine.resume.operator_states import OperatorState, Place
from feedline_engine.resume.tracing import is_transparent
from feedline_protocol.errors import PipelineError

_ALL_TAKEN = 1 << 52  # elements; JSON holds this exactly everywhere


def _spine(plan: Node) -> Iterator[Node]:
    """The operators after `distribute`, last first, and then `distribute` itself."""
    while not isinstance(plan, Distribute):
        if not is_transparent(plan):
            yield plan
        plan = plan.input
    yield plan


def _unit(node: Node) -> int:
    """How many of `distribute`'s inputs make one of this operator's elements on every rank."""
    *after, distribute = _spine(node)
    assert isinstance(distribute, Distribute)
    sizes = (each.size for each in after if isinstance(each, Batch) and not isinstance(each, Lists))
    return distribute.parts * prod(sizes)


def progress(plan: Node, position: int, place: Place) -> dict[str, Any]:
    """Say how far all ranks together have come, in terms that no grouping affects.

    Whether the end is known yet depends on timing. So `least` says how many more inputs another step would
    have needed: with fewer, the epoch or pass was over, and another grouping must not give its remainder.
    """
    passes, taken, least = [], [], 1
    for node in _spine(plan):
        step = 0
        if (total := place.total(node)) is not None and not isinstance(node, Lists):
            position = min(position, total)
        if isinstance(node, Distribute):
            least = _needed(least, node.parts, node.remainder == "drop")
            least = max(least, 0 if position else place.mark.facts.get("least", 0))
            position = place.mark.facts.get("origin", 0) + position * node.parts
            break
        if isinstance(node, Repeat):
            step, position = _pass_at(node, position, place)
            passes.append(step)
            least = 1
        elif isinstance(node, Slice):
            used = place.mark.facts.get("used", 0) + position
            taken.append(
                _ALL_TAKEN if node.stop is not None and used + least > node.stop else used * _unit(node)
            )
        elif isinstance(node, Batch) and not isinstance(node, Lists):
            position, least = position * node.size, _needed(least, node.size, node.drop_remainder)
        place = place.into(step)
    address = list(place.address)
    return {"position": position, "passes": passes, "taken": taken, "least": least, "address": address}


def _needed(groups: int, size: int, only_full: bool) -> int:
    return groups * size if only_full else (groups - 1) * size + 1


def _pass_at(node: Repeat, position: int, place: Place) -> tuple[int, int]:
    if node.indexed:
        return divmod(position, node.input.cardinality) if node.input.cardinality > 0 else (0, position)
    number, position = place.mark.facts.get("pass", 0), position - place.mark.facts.get("start", 0)
    while (total := place.into(number).total(node.input)) is not None and position >= total and position:
        number, position = number + 1, position - total
    return number, position


def regroup(plan: Node, operator_states: dict[str, Any], reached: dict[str, Any]) -> dict[str, Any]:
    """Return marks with which `plan`, at its position 0, goes on from the `progress` of another."""
    kept = OperatorState.load(operator_states)
    for step in reached["address"]:
        kept = kept.into(step)
    spine = list(_spine(plan))
    passes, taken = list(reached["passes"]), list(reached["taken"])
    if len(passes) != sum(isinstance(node, Repeat) for node in spine):
        raise PipelineError(
            f"the state is of a pipeline with {len(passes)} repeat() after distribute. Each repeat changes the "
            "order of what comes before it, so keep their number."
        )
    root = mark = OperatorState()
    for node in spine[:-1]:
        step = passes.pop(0) if isinstance(node, Repeat) else 0
        if step:
            mark.facts["pass"] = step
        if isinstance(node, Slice) and taken:
            mark.facts["used"] = round(taken.pop(0) / _unit(node))
        mark = mark.into(step)
    mark.facts = {"origin": reached["position"], "reached": kept.facts.get("reached", 0)}
    mark.facts["least"], mark.below = reached["least"], kept.below
    return root.save()
