"""Encoding a plan as a skeleton: plain values that the coordinator can read, with an id for each payload."""

from collections.abc import Callable

import feedline_engine.operators  # noqa: F401  (fills OPERATORS)
from feedline_engine.plan import OPERATORS, Node, Payload, check_size
from feedline_protocol.codec import check_fields
from feedline_protocol.errors import ProtocolError
from feedline_protocol.messages import Skeleton


def encode_plan(plan: Node, payload_id_of: Callable[[Node], int]) -> Skeleton:
    skeleton = []
    for node in plan.walk():
        values = {name: getattr(node, name) for name in node.sent_fields}
        payload_id = payload_id_of(node) if node.payload else None
        skeleton.append((type(node).__name__, len(node.inputs), payload_id, values))
    return tuple(skeleton)


def decode_plan(skeleton: Skeleton, payload_of: Callable[[int], Payload] = Payload) -> Node:
    """Rebuild a plan. By default each payload holds just its id."""
    stack: list[Node] = []
    for name, input_count, payload_id, values in skeleton:
        if name not in OPERATORS:
            raise ProtocolError(f"unknown operator {name!r:.80}. Run one Feedline version on both sides.")
        inputs = tuple(reversed([stack.pop() for _ in range(input_count)]))
        payload = None if payload_id is None else payload_of(payload_id)
        stack.append(OPERATORS[name](inputs=inputs, payload=payload, **values))
        check_size(stack[-1], factor=2)
    (plan,) = stack
    return plan


def check_plan(skeleton: Skeleton) -> Node:
    """Decode a plan that a client sent, refusing fields that its operators do not have or cannot hold."""
    for name, _, _, values in skeleton:
        if name in OPERATORS:
            if unknown := values.keys() - OPERATORS[name].sent_fields:
                raise ProtocolError(
                    f"{name} has no field {min(unknown)!r:.80}. Run one Feedline version on both sides."
                )
            check_fields(OPERATORS[name], values.items())
    return decode_plan(skeleton)


def payload_ids(skeleton: Skeleton, *others: int | None) -> set[int]:
    found = (*others, *(payload for _, _, payload, _ in skeleton))
    return {payload_id for payload_id in found if payload_id is not None}
