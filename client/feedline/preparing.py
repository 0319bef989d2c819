"""Settling, as an iteration starts, all that a plan leaves open: rewrites, caches, variables and seeds."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from feedline import variable
from feedline.rewrites import Rewriter
from feedline.sources.memory import Range
from feedline_protocol.operators.caching import Cache, Shelve
from feedline_protocol.operators.reading import Read, ReadSplits
from feedline_protocol.operators.sampling import Sample
from feedline_protocol.operators.tuning import WithVariables, options_of
from feedline_protocol.plan import Node, Payload, Seeded, bind
from feedline_protocol.source import SplitSource


def transform(plan: Node, change: Callable[[Node], Node]) -> Node:
    """Apply `change` to every node, after its inputs."""
    inputs = tuple(transform(node, change) for node in plan.inputs)
    return change(plan if inputs == plan.inputs else replace(plan, inputs=inputs))


def prepare(plan: Node, rewriter: Rewriter | None = None) -> Node:
    """Return the bound plan that an iteration runs."""
    options = options_of(plan)
    plan = transform(transform(plan, _follow_files), partial(_find_kept, options))
    plan = transform(transform(plan, (rewriter or Rewriter(plan)).rewrite), _inform_coordinator)
    if values := variable.snapshot():
        plan = WithVariables(inputs=(plan,), payload=Payload(values), title="the values of fl.Variable")
    return bind(plan, options.get("seed"))


def prepare_nested(plan: Node, fallback_seed: int) -> Node:
    """The same for a dataset that a function has returned. It runs in place, and must start quickly."""
    options = options_of(plan)
    if any(isinstance(node, Shelve) for node in plan.walk()):
        plan = transform(plan, partial(_find_kept, options))
    return bind(plan, options.get("seed"), fallback_seed)


def _follow_files(node: Node) -> Node:
    if not isinstance(node, ReadSplits) or (source := node.user.current()) is node.user:
        return node
    return splits_node(source, title=node.title, name=node.name, site=node.site)


def splits_node(source: SplitSource, **fields: Any) -> ReadSplits:
    count = source.split_count()
    numbers = Read(title="splits", payload=Payload(Range(0, 1, count, np.dtype(np.int64))), length=count)
    return ReadSplits(inputs=(numbers,), payload=Payload(source), **fields)


def _find_kept(options: dict[str, Any], node: Node) -> Node:
    if isinstance(node, Cache):
        return replace(node, key=_key(node.input, options, drawn=True))
    if not isinstance(node, Shelve) or node.payload:
        return node
    from feedline.saved import Shelf

    key = _key(node.input, options, drawn=False)
    shelf = Shelf(os.path.join(node.folder, key), node.compression)
    if (total := shelf.total()) is None and 0 <= node.cardinality <= shelf.stored():
        total = node.cardinality if shelf.finish(node.cardinality) else None
    # Any process may go on with this fill, so all must draw the same seeds for it.
    fixed = transform(
        node.input, lambda n: replace(n, drawn=int(key[:15], 16)) if isinstance(n, Seeded) else n
    )
    stored = shelf.stored() if total is None else total
    return replace(node, inputs=(fixed,), payload=Payload(shelf), stored=stored, whole=total is not None)


def _key(plan: Node, options: dict[str, Any], drawn: bool) -> str:
    from feedline.fingerprint import fingerprint

    random = options.get("seed_globals") or any(isinstance(node, Seeded) for node in plan.walk())
    seed = options.get("seed") if random else None
    parts = (
        fingerprint(plan, drawn=drawn and seed is None and _uses_drawn_seeds(plan)),
        seed,
        options.get("seed_globals"),
    )
    return hashlib.blake2b(repr((*parts, options.get("worker_env"))).encode(), digest_size=16).hexdigest()


def _uses_drawn_seeds(plan: Node) -> bool:
    salts = (
        [n.salt for n in bind(plan, None, fallback).walk() if isinstance(n, Seeded) and n.drawn]
        for fallback in (0, 1)
    )
    return next(salts) != next(salts)


def _inform_coordinator(node: Node) -> Node:
    if isinstance(node, Sample) and not node.input.indexed:
        return replace(node, table=node.user.tobytes())
    return node
