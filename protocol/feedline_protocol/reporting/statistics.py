"""A meter's readings as the statistics that users see."""

from typing import Any

from feedline_protocol.kinds import Expanding, Parallel
from feedline_protocol.operators.batching import Lists
from feedline_protocol.operators.caching import Keeping
from feedline_protocol.operators.expanding import Generate
from feedline_protocol.operators.joining import Choose, TakingTurns
from feedline_protocol.operators.mapping import Map
from feedline_protocol.operators.ordering import Shuffle
from feedline_protocol.operators.trainers import AMONG_RANKS, Share
from feedline_protocol.operators.tuning import PassThrough
from feedline_protocol.plan import AUTOTUNE, INFINITE, Node, Seeded
from feedline_protocol.reporting.meter import Cost, Meter


def operator_facts(plan: Node, meter: Meter, workers: int, threads: dict[int, int]) -> list[dict[str, Any]]:
    """One entry for each operator, after those of its inputs."""
    entries, cacheable, shuffled = [], set[Node](), set[Node]()
    for node in plan.walk():
        varies = isinstance(node, Keeping | Share) or node.cardinality == INFINITE
        varies |= isinstance(node, Seeded) and not isinstance(node, Shuffle | Expanding)
        if not varies and cacheable.issuperset(node.inputs):
            cacheable.add(node)
        if (isinstance(node, Shuffle) and node.reshuffle) or not shuffled.isdisjoint(node.inputs):
            shuffled.add(node)
        if not is_shown(node):
            continue
        cost = meter.costs.get(node.id) or Cost()
        entries.append(
            {
                "name": node.short_label,
                "seconds": cost.seconds,
                "cpu_seconds": cost.cpu_seconds,
                "bytes": cost.bytes,
                "elements": cost.elements,
                "sleeps": cost.sleeps,
                "workers": min(workers, _most_calls(node) or workers),
                "threads": threads.get(node.id, 1),
                "could_use_threads": isinstance(node, Map) and node.parallel_calls is None,
                "cacheable": node in cacheable,
                "shuffled": node in shuffled,
            }
        )
        if isinstance(node, TakingTurns | Choose):
            entries[-1]["sources"] = _sources(node, meter)
    if any(isinstance(node, Keeping) for node in plan.walk()):
        return [entry | {"cacheable": False} for entry in entries]
    return entries


def is_shown(node: Node) -> bool:
    return not isinstance(node, PassThrough | Lists) and not (
        isinstance(node, Share) and node.mode == AMONG_RANKS
    )


def first_shown(node: Node) -> Node:
    return node if is_shown(node) and (node.title or not node.inputs) else first_shown(node.input)


def _most_calls(node: Node) -> int | None:
    if isinstance(node, Generate) or (isinstance(node, Parallel) and node.sequential):
        return 1
    return node.parallel_calls if isinstance(node, Parallel) and node.parallel_calls != AUTOTUNE else None


def _sources(node: Node, meter: Meter) -> dict[str, int]:
    counts: dict[str, int] = {}
    for number, source in enumerate(node.inputs[:-1] if isinstance(node, Choose) else node.inputs):
        name = next((each.name for each in source.walk() if each.name), None)
        counts[name if name and name not in counts else f"{name or 'dataset'} {number}"] = meter.turns[
            node.id, number
        ]
    return counts
