"""Choosing the seed for the random draws that each of a plan's functions makes."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce

from feedline_engine.functions.caller import Caller
from feedline_engine.functions.context import Context
from feedline_engine.functions.reach import Reach
from feedline_engine.operators.caching import WriteChunks
from feedline_engine.operators.trainers import Distribute, Share, distribution_of
from feedline_engine.operators.tuning import WithOptions, options_of
from feedline_engine.plan import Node, Seeded
from feedline_protocol import generators
from feedline_protocol.hashing import mix

#: This replaces a drawn seed where other processes must get the same results.
_COMMON_SEED = 0
_Seeds = Iterator[tuple[Node, int | None]]


def caller_for(plan: Node, context: Context | None = None) -> Caller | None:
    """Set up to call the users' code in a bound plan, if it has any. A worker gives the trainer's `context`."""
    nodes = [node for node in plan.walk() if node.runs_user_code]
    if not nodes:
        return None
    searched = nodes if context is None or context.holds_generators else []
    reaches = {node.id: Reach.through_modules([Reach([node.user])]) for node in searched}
    if context:
        imports_torch = context.imports_torch
    else:
        imports_torch = any("torch" in reach.imported for reach in reaches.values())
    if imports_torch:
        with suppress(ImportError):  # Otherwise the first call would import it, and draw from it unseeded.
            import torch  # noqa: F401
    held = {node: generators.salted(reach.generators) for node, reach in reaches.items()}
    seeds = {node.id: mix(node.nonce if seed is None else seed, 0) for node, seed in _seeds(plan)}
    return Caller(seeds, held, bool(options_of(plan).get("seed_globals")))


def seeded_by_nonce(plan: Node) -> list[Node]:
    """Return the operators that run users' code without any seed. A state must save their nonces."""
    return [node for node, seed in _seeds(plan) if seed is None and node.runs_user_code]


def _seeds(plan: Node) -> _Seeds:
    options = options_of(plan)
    if options.get("seed_globals"):
        drawn = [node.drawn for node in plan.walk() if isinstance(node, Seeded | WithOptions)]
        given = [node.seed for node in plan.walk() if isinstance(node, Seeded)]
        seed = _first(options.get("seed"), *reversed(given), *drawn)
        return ((node, seed) for node in plan.walk())
    return _in_scope(plan, options.get("seed"), _COMMON_SEED if distribution_of(plan) else None)


def _in_scope(root: Node, option: int | None, last_resort: int | None) -> _Seeds:
    seeded = [node for node in root.walk() if isinstance(node, Seeded) and node.drawn]  # `split` draws none.
    given = [node.seed for node in seeded if node.seed is not None]
    combined = reduce(mix, given) if given else None
    seed = _first(option, combined, *(node.drawn for node in seeded), last_resort)
    return _visit(root, seed, option, last_resort)


def _visit(node: Node, seed: int | None, option: int | None, last_resort: int | None) -> _Seeds:
    """Yield each node's seed. Work that other processes may reuse takes no seed from later operators."""
    if isinstance(node, WriteChunks) and node.is_save:  # A save has no cache key to agree with.
        yield from _in_scope(node.input, option, last_resort)
    elif node.isolates_input:
        # The cache's key has the pipeline's seed only if an operator before it is random.
        is_random = any(isinstance(each, Seeded) for each in node.input.walk())
        own = option if is_random else options_of(node.input).get("seed")
        yield from _in_scope(node.input, own, _COMMON_SEED)
    elif isinstance(node, Share | Distribute):
        yield from _in_scope(node.input, node.seed_for_inputs(option), _COMMON_SEED)
    else:
        for each in node.inputs:
            yield from _visit(each, seed, option, last_resort)
    yield node, seed


def _first(*seeds: int | None) -> int | None:
    return next((seed for seed in seeds if seed is not None), None)
