"""Plans as plain values: a skeleton that the coordinator can read, with a number for each payload."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache

import feedline_engine.operators  # noqa: F401  (fills OPERATORS)
from feedline_engine.plan import OPERATORS, Node, Payload, check_size
from feedline_protocol.codec import check_fields
from feedline_protocol.errors import ProtocolError
from feedline_protocol.messages import Skeleton


def encode_plan(plan: Node, payload_id_of: Callable[[Node], int]) -> Skeleton:
    return tuple(
        (
            type(node).__name__,
            len(node.inputs),
            payload_id_of(node) if node.payload else None,
            {name: getattr(node, name) for name in _plain_fields(type(node).__name__)},
        )
        for node in plan.walk()
    )


@cache
def _plain_fields(operator: str) -> list[str]:
    return [
        f.name
        for f in fields(OPERATORS[operator])
        if f.name not in ("inputs", "payload") and not f.metadata.get("local")
    ]


def decode_plan(skeleton: Skeleton, payload_of: Callable[[int], Payload] = Payload) -> Node:
    """Rebuild a plan. By default each payload holds just its parcel's number."""
    stack: list[Node] = []
    for name, input_count, number, values in skeleton:
        if name not in OPERATORS:
            raise ProtocolError(f"unknown operator {name!r:.80}. Run one Feedline version on both sides.")
        inputs = tuple(reversed([stack.pop() for _ in range(input_count)]))
        payload = None if number is None else payload_of(number)
        stack.append(OPERATORS[name](inputs=inputs, payload=payload, **values))
        check_size(stack[-1])
    (plan,) = stack
    return plan


def check_plan(skeleton: Skeleton) -> Node:
    """Decode a plan that a client sent, refusing fields that its operators do not have or cannot hold."""
    for name, _, _, values in skeleton:
        if name in OPERATORS:
            if unknown := values.keys() - _plain_fields(name):
                raise ProtocolError(
                    f"{name} has no field {min(unknown)!r:.80}. Run one Feedline version on both sides."
                )
            check_fields(OPERATORS[name], values.items())
    return decode_plan(skeleton)


def payload_ids(skeleton: Skeleton, context: int | None = None) -> set[int]:
    numbers = (context, *(payload for _, _, payload, _ in skeleton))
    return {number for number in numbers if number is not None}
