"""Settling, as an iteration starts, all that a plan leaves open: rewrites, caches, variables and seeds."""

import hashlib
from dataclasses import replace
from functools import partial
from typing import Any

from feedline.debug import runs_in_place
from feedline.preparing.copying import with_fresh_state
from feedline.preparing.distributing import check_agreement, unseeded_in, with_rank
from feedline.preparing.file_order import follow_files, mix_splits, use_index
from feedline.preparing.rewrites import Rewriter
from feedline.preparing.sharing import JoinName, joined, shared_among_ranks
from feedline_protocol.errors import PipelineError
from feedline_protocol.operators.caching import Cache, Shelve
from feedline_protocol.operators.reading import ReadSplits
from feedline_protocol.operators.sampling import Sample
from feedline_protocol.operators.trainers import distribution_of
from feedline_protocol.operators.tuning import WithVariables, options_of
from feedline_protocol.plan import Node, Payload, Seeded, bind, transform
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
        partial(_find_kept, options),
        partial(use_index, map_all),
        mix_splits,
        (rewriter or Rewriter(plan)).rewrite,
        partial(shared_among_ranks, partial(_key, options=options, drawn=False)),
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
        plan = transform(transform(plan, partial(_find_kept, options)), mix_splits)
    return bind(plan, options.get("seed"), fallback_seed)


def _find_kept(options: dict[str, Any], node: Node) -> Node:
    if isinstance(node, Cache):
        return replace(node, key=_key(node.input, options, drawn=True))
    if not isinstance(node, Shelve) or node.payload:
        return node
    from feedline.preparing.early_caches import shelf_folder
    from feedline.saved import Shelf

    key = _key(node.input, options, drawn=False)
    shelf = Shelf(shelf_folder(node, key), node.compression)
    if (total := shelf.total()) is None and 0 <= node.cardinality <= shelf.stored():
        total = node.cardinality if shelf.finish(node.cardinality) else None
    # Any process may go on with this fill, so all must draw the same seeds for it.
    fixed = _with_drawn_seed(node.input, int(key[:15], 16), options)
    stored = shelf.stored() if total is None else total
    return replace(node, inputs=(fixed,), payload=Payload(shelf), stored=stored, whole=total is not None)


def _with_drawn_seed(node: Node, drawn: int, options: dict[str, Any]) -> Node:
    if isinstance(node, Shelve):  # its input has its own
        return node
    node = replace(node, inputs=tuple(_with_drawn_seed(child, drawn, options) for child in node.inputs))
    return replace(node, drawn=drawn) if isinstance(node, Seeded) else _find_kept(options, node)


def _key(plan: Node, options: dict[str, Any], drawn: bool) -> str:
    from feedline.fingerprint import fingerprint

    random = options.get("seed_globals") or any(isinstance(node, Seeded) for node in plan.walk())
    seed = options.get("seed") if random else None
    parts = (
        fingerprint(plan, drawn=drawn and seed is None and any(unseeded_in(plan, {}))),
        seed,
        options.get("seed_globals"),
    )
    return hashlib.blake2b(repr((*parts, options.get("worker_env"))).encode(), digest_size=16).hexdigest()


def _inform_coordinator(node: Node) -> Node:
    if isinstance(node, Sample) and not node.input.indexed:
        return replace(node, table=node.user.tobytes())
    return node
