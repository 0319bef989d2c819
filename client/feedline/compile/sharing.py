"""Settling what a plan's `share` operators, and the ranks of its `distribute`, have in common with other readers."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from feedline import fingerprint
from feedline.fingerprint.common import not_stored
from feedline_engine.operators.trainers import AMONG_RANKS, Distribute, Share, has_stages
from feedline_engine.operators.tuning import WithOptions
from feedline_engine.plan import Node, Seeded, transform
from feedline_engine.runtime import inside_pipeline
from feedline_protocol.errors import PipelineError

#: Takes a Share, its input's signature and its seeds. Returns the seeds of the name's first reader.
JoinName: TypeAlias = Callable[[Node, str, tuple[Any, ...]], tuple[Any, ...]]


@dataclass
class ShareHandle:
    """A Share's payload. The daemon keeps the share's name for as long as a reader holds this payload."""

    frozen = True


def with_first_readers_seeds(join: JoinName | None, options: dict[str, Any], node: Node) -> Node:
    """Give a share's input the first reader's seeds."""
    if not isinstance(node, Share) or join is None:
        return node
    # Variables' values are left out, since the first reader's apply to all.
    with inside_pipeline({}), not_stored():
        signature = f"{node.mode} {fingerprint.fingerprint(transform(node.input, _without_seeds))}"
    own = tuple((each.seed, each.drawn) for each in node.input.walk() if isinstance(each, Seeded))
    options_seed, *operator_seeds = join(node, signature, (options.get("seed"), *own))
    remaining = iter(operator_seeds)

    def reseeded(each: Node) -> Node:
        if not isinstance(each, Seeded):
            return each
        seed, drawn = next(remaining)
        return replace(each, seed=seed, drawn=drawn)

    return replace(node, inputs=(transform(node.input, reseeded),), first_seed=(options_seed,), key=signature)


def _without_seeds(node: Node) -> Node:
    if isinstance(node, WithOptions):
        return replace(node, values={name: value for name, value in node.values.items() if name != "seed"})
    return replace(node, seed=None) if isinstance(node, Seeded) else node


def shared_among_ranks(key_of: Callable[[Node], str], node: Node) -> Node:
    """Let the ranks on one daemon share the stages before `distribute`, which each would otherwise run whole."""
    if not isinstance(node, Distribute) or not has_stages(node.input):
        return node
    if node.parts * node.replicas == 1 or node.divides_streams:
        return node
    try:
        with not_stored():
            key = key_of(node.input)
    except PipelineError:  # With no fingerprint, nothing says that two ranks have the same functions.
        return node
    share = Share(inputs=node.inputs, title=node.title, group="", mode=AMONG_RANKS, key=key)
    return replace(node, inputs=(share,))


def with_reader_id(reader_id: int, node: Node) -> Node:
    """Finish a bound Share's key. Its readers exchange references, so their operators' ids and salts must be equal."""
    if not isinstance(node, Share):
        return node
    shape = [
        (each.stored_name, each.id, getattr(each, "salt", None), getattr(each, "weights", None))
        for each in node.input.walk()
    ]
    key = hashlib.sha256(repr((node.key, shape)).encode()).hexdigest()
    return replace(node, reader_id=reader_id, key=key)
