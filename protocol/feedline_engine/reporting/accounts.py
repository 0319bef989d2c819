"""What a trainer has received of each of a mixture's sources, and what packing has lost."""

from collections import Counter
from collections.abc import Mapping
from statistics import mean
from typing import Any

from feedline_engine.operators.joining import Mix
from feedline_engine.operators.length_mixing import MixByLength
from feedline_engine.operators.ordering import Repeat
from feedline_engine.operators.packing import Pack
from feedline_engine.plan import Node
from feedline_engine.reporting.statistics import input_labels
from feedline_engine.resume.operator_states import Walk

_LOSSES = ("cut_documents", "cut_tokens", "dropped_documents", "dropped_tokens")


def accounts(plan: Node, walk: Walk | None, packed_tokens: Mapping[int, int]) -> dict[str, Any]:
    """Return `sources` and `packing`. The copies of an operator in several streams count together."""
    documents, tokens, losses = Counter[str](), Counter[str](), Counter(dict.fromkeys(_LOSSES, 0))
    passes: dict[str, list[float]] = {}
    for node in plan.walk():
        if walk and isinstance(node, Pack):
            losses.update(walk.counts.get(node.id, {}))
        if walk and isinstance(node, Mix) and node.id in walk.reached:
            for number, (label, source) in enumerate(zip(input_labels(node), node.inputs, strict=True)):
                documents[label] += walk.reached[source.id]
                passes.setdefault(label, []).append(_passes(source, walk))
                if isinstance(node, MixByLength):
                    tokens[label] += walk.counts[node.id][number]
                elif packed_tokens:
                    tokens[label] += sum(packed_tokens.get(each.id, 0) for each in source.walk())
    sources = {
        label: {"documents": documents[label], "tokens": tokens.get(label), "passes": mean(own)}
        for label, own in passes.items()
    }
    return {"sources": sources, "packing": dict(losses)}


def _passes(node: Node, walk: Walk) -> float:
    """Return how often an input's records have been gone through. Files with no index count as they are opened."""
    whole = 0
    while not node.indexed and node.inputs:
        whole += walk.counts.get(node.id, 0) if isinstance(node, Repeat) else 0
        node = node.input
    position = walk.reached.get(node.id, 0)
    while node.cardinality < 0 and node.inputs:
        node = node.input
    return whole + (position / node.cardinality if node.cardinality > 0 else 0.0)
