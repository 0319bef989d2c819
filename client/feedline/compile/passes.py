"""Settling, as an iteration starts, all that a plan leaves open: rewrites, caches, variables and seeds."""

from dataclasses import replace
from functools import partial

from feedline.compile.caches import find_cached, key_of
from feedline.compile.distributing import check_agreement, with_rank
from feedline.compile.file_order import buffered, follow_files, mix_splits, use_index
from feedline.compile.function_copies import with_fresh_state
from feedline.compile.rewrites import Rewriter
from feedline.compile.sharing import JoinName, joined, shared_among_ranks
from feedline.compile.streams import divide_streams
from feedline.debug import runs_in_place
from feedline_engine.operators.caching import WriteChunks
from feedline_engine.operators.ordering import Sample
from feedline_engine.operators.reading import ReadSplits
from feedline_engine.operators.trainers import distribution_of
from feedline_engine.operators.tuning import WithVariables, options_of
from feedline_engine.plan import Node, Payload, bind, transform
from feedline_engine.runtime import is_inside_pipeline
from feedline_engine.source import MapAll
from feedline_protocol.errors import PipelineError


def prepare(
    plan: Node,
    map_all: MapAll,
    variables: Payload | None = None,
    join: JoinName | None = None,
    rewriter: Rewriter | None = None,
    buffers_shuffles: bool = False,
) -> Node:
    """Return the bound plan that an iteration runs. Without `join`, it takes no seeds from other readers.

    With `buffers_shuffles`, it goes on with an epoch that began with iterator state 1 or 2.
    """
    options = options_of(plan)
    if distribute := distribution_of(plan):
        check_agreement(distribute, options)
    for change in (
        follow_files,
        with_rank,
        partial(joined, join, options),
        partial(find_cached, options),
        partial(use_index, map_all),
    ):
        plan = transform(plan, change)
    plan = mix_splits(transform(buffered(plan, buffers_shuffles), partial(divide_streams, map_all)))
    for change in (
        (rewriter or Rewriter(plan)).rewrite,
        partial(shared_among_ranks, partial(key_of, options=options, drawn=False)),
        _with_sample_table,
    ):
        plan = transform(plan, change)
    if runs_in_place() and not is_inside_pipeline():  # This is debug mode.
        plan = transform(plan, with_fresh_state)
    if variables and variables.value:
        plan = WithVariables(inputs=(plan,), payload=variables, title="the values of fl.Variable")
    return bind(plan, options.get("seed"))


def prepare_nested(plan: Node, fallback_seed: int) -> Node:
    """Prepare a dataset that a function has returned. It runs in place, and must start quickly."""
    options = options_of(plan)
    if distribute := distribution_of(plan):
        raise PipelineError(
            f"{distribute.label} is inside a pipeline's function. Move it to the outer pipeline."
        )
    if any(isinstance(node, WriteChunks | ReadSplits) for node in plan.walk()):
        plan = mix_splits(buffered(transform(plan, partial(find_cached, options)), True))
    return bind(plan, options.get("seed"), fallback_seed)


def _with_sample_table(node: Node) -> Node:
    """Copy the weights out of the payload, which the coordinator cannot read, if it has to do the sampling."""
    if isinstance(node, Sample) and not node.input.indexed:
        return replace(node, table=node.user.tobytes())
    return node
