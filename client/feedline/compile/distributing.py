"""What may come before and after `distribute`, so that ranks agree without talking to each other."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from feedline import ranks
from feedline_engine.operators.batching import Batch
from feedline_engine.operators.caching import Keeping
from feedline_engine.operators.filtering import IgnoreErrors
from feedline_engine.operators.mapping import Map, MapLists, RandomMap
from feedline_engine.operators.ordering import Repeat, Shuffle, Slice
from feedline_engine.operators.trainers import Distribute, distribution_of, split_in
from feedline_engine.operators.tuning import PassThrough
from feedline_engine.plan import Node, Seeded, bind
from feedline_engine.unordered import first_relaxed
from feedline_protocol.errors import PipelineError

_SEED_OF_REPLICAS = 1  # This replaces a drawn seed, which would differ between replicas.


def check_after_distribute(node: Node) -> None:
    """Refuse a new operator that could give the ranks of its input different numbers of elements."""
    distribute = next(filter(None, map(distribution_of, node.inputs)), None)
    allowed = (
        isinstance(node, Map | MapLists | Batch | Repeat | PassThrough)
        or (isinstance(node, IgnoreErrors) and node.replaces)
        or (isinstance(node, Slice) and (node.start, node.step) == (0, 1))
    )
    if distribute and not allowed:
        other_way = ", or give it replace=True" if isinstance(node, IgnoreErrors) else ""
        fix = "Keep one distribute" if isinstance(node, Distribute) else "Move it before distribute"
        raise PipelineError(
            f"{node.label} cannot come after {distribute.label}: ranks must take equal steps and resume from one "
            f"position, so only maps, fixed-size batches, take, repeat and prefetch may. {fix}{other_way}."
        )


def with_rank(node: Node, only_size: bool = False) -> Node:
    """Settle what depends on the rank. With `only_size`, the plan is good for its length, and not for reading."""
    if isinstance(node, IgnoreErrors) and distribution_of(node):
        return replace(node, per_rank=True)
    if isinstance(node, Seeded) and (before := distribution_of(node)) and before.replicas > 1:
        return replace(node, drawn=_SEED_OF_REPLICAS)
    if not isinstance(node, Distribute):
        return node
    rank, size = node.rank, node.world_size
    if rank is None or size is None:
        rank, size = ranks.detect(only_size)
    if size % node.replicas:
        raise PipelineError(
            f"{node.label} has replicas={node.replicas}, which does not divide the {size} ranks."
        )
    return replace(node, part=rank // node.replicas, parts=size // node.replicas)


def depends_on_epoch(distribute: Distribute) -> bool:
    """Whether ranks that are in different epochs would get wrong elements."""
    # Draws cannot move elements whose positions are fixed, but replicas must also get the same values.
    values_matter = distribute.replicas > 1 or not distribute.input.indexed

    def varies(node: Node) -> bool:
        if isinstance(node, Keeping):
            return False
        anew = getattr(node, "reshuffle", True) and getattr(node, "rerandomize", True)
        counts = isinstance(node, Seeded) and anew and (values_matter or not isinstance(node, RandomMap))
        return counts or any(map(varies, node.inputs))

    return distribute.parts * distribute.replicas > 1 and varies(distribute.input)


def check_agreement(distribute: Distribute, options: dict[str, Any]) -> None:
    """Refuse an input that could differ between ranks. Options may come later, so this waits for iteration."""
    source, where = distribute.input, f"comes before {distribute.label}, so ranks would disagree on the order"
    if relaxed := first_relaxed(source, options):
        raise PipelineError(f"{relaxed.label} has deterministic=False and {where}. Remove that setting.")
    if split := split_in(source):
        raise PipelineError(f"{split.label} splits by timing and {where}. Use one of the two.")
    if options.get("seed") is None and (unseeded := next(unseeded_in(source, options), None)):
        setting = "seed=, or shuffle=False" if unseeded.title.startswith("list_files") else "seed="
        raise PipelineError(
            f"{unseeded.label} has no seed and {where}. Give it {setting}, or set Options(seed=)."
        )


def unseeded_in(plan: Node, options: dict[str, Any]) -> Iterator[Node]:
    """Yield the operators whose draws depend on a seed that was drawn, were there no `Options.seed`."""
    nodes = list(bind(plan, None, 0).walk())
    for one, other in zip(nodes, bind(plan, None, 1).walk(), strict=True):
        if isinstance(one, Seeded) and isinstance(other, Seeded) and one.drawn and one.salt != other.salt:
            yield one
    if options.get("seed_globals") and not any(isinstance(n, Shuffle) and n.seed is not None for n in nodes):
        yield from (node for node in nodes if node.calls_user)
