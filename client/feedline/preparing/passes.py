"""Settling, as an iteration starts, all that a plan leaves open: rewrites, caches, variables and seeds."""

from dataclasses import replace
from functools import partial

from feedline.debug import runs_in_place
from feedline.preparing.caches import find_cached, key_of
from feedline.preparing.copying import with_fresh_state
from feedline.preparing.distributing import check_agreement, with_rank
from feedline.preparing.file_order import follow_files, mix_splits, use_index
from feedline.preparing.rewrites import Rewriter
from feedline.preparing.sharing import JoinName, joined, shared_among_ranks
from feedline_protocol.errors import PipelineError
from feedline_protocol.operators.caching import Shelve
from feedline_protocol.operators.reading import ReadSplits
from feedline_protocol.operators.sampling import Sample
from feedline_protocol.operators.trainers import distribution_of
from feedline_protocol.operators.tuning import WithVariables, options_of
from feedline_protocol.plan import Node, Payload, bind, transform
from feedline_protocol.runtime import is_inside_pipeline
from feedline_protocol.source import MapAll


def prepare(
    plan: Node,
    map_all: MapAll,
    variables: Payload | None = None,
    join: JoinName | None = None,
    rewriter: Rewriter | None = None,
) -> Node:
    """Return the bound plan that an iteration runs. Without `join`, it takes no seeds from other readers."""
    options = options_of(plan)
    if distribute := distribution_of(plan):
        check_agreement(distribute, options)
    for change in (
        follow_files,
        with_rank,
        partial(joined, join, options),
        partial(find_cached, options),
        partial(use_index, map_all),
        mix_splits,
        (rewriter or Rewriter(plan)).rewrite,
        partial(shared_among_ranks, partial(key_of, options=options, drawn=False)),
        _inform_coordinator,
    ):
        plan = transform(plan, change)
    if runs_in_place() and not is_inside_pipeline():  # debug mode
        plan = transform(plan, with_fresh_state)
    if variables and variables.value:
        plan = WithVariables(inputs=(plan,), payload=variables, title="the values of fl.Variable")
    return bind(plan, options.get("seed"))


def prepare_nested(plan: Node, fallback_seed: int) -> Node:
    """The same for a dataset that a function has returned. It runs in place, and must start quickly."""
    options = options_of(plan)
    if distribute := distribution_of(plan):
        raise PipelineError(
            f"{distribute.label} is inside a pipeline's function. Move it to the outer pipeline."
        )
    if any(isinstance(node, Shelve | ReadSplits) for node in plan.walk()):
        plan = transform(transform(plan, partial(find_cached, options)), mix_splits)
    return bind(plan, options.get("seed"), fallback_seed)


def _inform_coordinator(node: Node) -> Node:
    if isinstance(node, Sample) and not node.input.indexed:
        return replace(node, table=node.user.tobytes())
    return node
