"""Settling, as an iteration starts, all that a plan leaves open: rewrites, caches, variables and seeds."""

from dataclasses import replace
from functools import partial

from feedline.compile.caches import find_cached, key_of
from feedline.compile.distributing import check_agreement, with_rank
from feedline.compile.file_order import follow_files, use_index
from feedline.compile.file_shuffles import mix_splits, with_buffered_shuffles
from feedline.compile.function_copies import with_fresh_state
from feedline.compile.rewrites import Rewriter
from feedline.compile.sharing import JoinName, shared_among_ranks, with_first_readers_seeds
from feedline.compile.streams import divide_streams
from feedline.debug import in_debug_mode
from feedline_engine.operators.caching import WriteChunks
from feedline_engine.operators.ordering import Sample
from feedline_engine.operators.reading import ReadSplits
from feedline_engine.operators.trainers import distribution_of
from feedline_engine.operators.tuning import WithVariables, options_of
from feedline_engine.plan import Node, Payload, bind, transform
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
    plan = transform(plan, follow_files)
    plan = transform(plan, with_rank)
    plan = transform(plan, partial(with_first_readers_seeds, join, options))
    plan = transform(plan, partial(find_cached, options))
    plan = transform(plan, partial(use_index, map_all))
    plan = with_buffered_shuffles(plan, buffers_shuffles)
    plan = transform(plan, partial(divide_streams, map_all))
    plan = mix_splits(plan)
    plan = transform(plan, (rewriter or Rewriter(plan)).rewrite)
    plan = transform(plan, partial(shared_among_ranks, partial(key_of, options=options, drawn=False)))
    plan = transform(plan, _with_sample_table)
    if in_debug_mode():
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
        plan = transform(plan, partial(find_cached, options))
        plan = mix_splits(with_buffered_shuffles(plan, everywhere=True))
    return bind(plan, options.get("seed"), fallback_seed)


def _with_sample_table(node: Node) -> Node:
    """Copy the weights out of the payload, which the coordinator cannot read, if it has to do the sampling."""
    if isinstance(node, Sample) and not node.input.indexed:
        return replace(node, table=node.user.tobytes())
    return node
