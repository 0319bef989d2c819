"""The seeds that a state carries, so that a new process draws as the old one did."""

from collections.abc import Callable
from dataclasses import replace

from feedline_engine.call_seeds import seeded_by_nonce
from feedline_engine.operators.picking import NewFilter
from feedline_engine.operators.trainers import distribution_of
from feedline_engine.operators.tuning import WithOptions
from feedline_engine.plan import Node, Seeded, transform
from feedline_engine.resume.tracing import is_transparent


def parsed(text: str) -> int:
    if not 0 <= (seed := int(text, 16)) < 1 << 64:
        raise ValueError(f"{text!r:.40} is no seed")
    return seed


def with_drawn(plan: Node, replacements: dict[int, int]) -> Node:
    """Replace seeds and nonces that were drawn in this process by those of a state."""

    def swap(node: Node) -> Node:
        if node.nonce in replacements:
            node = replace(node, nonce=replacements[node.nonce])
        if isinstance(node, Seeded | WithOptions) and node.drawn in replacements:
            return replace(node, drawn=replacements[node.drawn])
        return node

    return transform(plan, swap) if replacements else plan


def drawn_outside_outline(plan: Node) -> list[int]:
    """List the drawn seeds of options, of the operators after `distribute`, and of functions."""
    distribute, nodes = distribution_of(plan), list(plan.walk())
    after = nodes[distribute.extent :] if distribute else []
    options = [node.drawn for node in nodes if isinstance(node, WithOptions)]
    later = [node.drawn for node in after if isinstance(node, Seeded)]
    return [options[0] if options else 0, *later, *(node.nonce for node in seeded_by_nonce(plan))]


def salts_of(plan: Node) -> dict[str, str]:
    """Return a bound plan's salts by their paths of input numbers, which a mixture's new input leaves alone."""
    salts: dict[str, str] = {}

    def note(node: Seeded, path: str) -> Node:
        salts[path] = f"{node.salt:x}"
        return node

    _visit(distribution_of(plan) or plan, "", note)
    return salts


def with_salts(plan: Node, salts: dict[str, str]) -> Node:
    def restore(node: Seeded, path: str) -> Node:
        return replace(node, salt=parsed(salts[path])) if path in salts else node

    if not (distribute := distribution_of(plan)):
        return _visit(plan, "", restore)
    return transform(plan, lambda node: _visit(node, "", restore) if node is distribute else node)


def _visit(node: Node, path: str, change: Callable[[Seeded, str], Node]) -> Node:
    adds_no_step = is_transparent(node) or isinstance(node, NewFilter)
    inputs = tuple(
        _visit(each, path if adds_no_step else f"{path}/{n}", change) for n, each in enumerate(node.inputs)
    )
    node = node if inputs == node.inputs else replace(node, inputs=inputs)
    return change(node, path) if isinstance(node, Seeded) else node
