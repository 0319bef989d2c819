"""A plan's stages in words."""

from feedline_protocol.kinds import Parallel
from feedline_protocol.operators.ordering import Shuffle
from feedline_protocol.operators.tuning import may_overtake
from feedline_protocol.plan import AUTOTUNE, Node


def explain(plan: Node) -> str:
    stages: list[str] = []

    def close(kind: str, fused: list[str]) -> list[str]:
        stages.append("\n".join([f"Stage {len(stages) + 1}: {kind}", *(f"  {line}" for line in fused)]))
        return [f"rows of stage {len(stages)}"]

    def visit(node: Node) -> list[str]:
        fused = [line for child in node.inputs for line in visit(child)]
        line = f"{node.short_label:<32} {_note(node)}".rstrip()
        if isinstance(node, Parallel) and node.sequential:
            return close("one worker, in order", [*close("parallel, fused into one task", fused), line])
        return [*fused, line]

    order = "as they finish" if may_overtake(plan) else "in order"
    close(f"parallel, fused into one task; delivered through shared memory {order}", visit(plan))
    return "\n".join(stages)


def _note(node: Node) -> str:
    if isinstance(node, Shuffle):
        if node.indexed:
            return "permutes positions, with no buffer"
        return f"buffers {node.buffer_size or 'all'} references"
    if isinstance(node, Parallel) and node.calls_user and node.parallel_calls:
        return (
            "threads where it waits"
            if node.parallel_calls == AUTOTUNE
            else f"at most {node.parallel_calls} at once"
        )
    return ""
