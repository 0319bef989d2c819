"""Describing a plan's stages, for `Dataset.explain()`."""

from feedline_engine.kinds import Expanding, GroupingByValue
from feedline_engine.operators.caching import Keeping, WriteChunks
from feedline_engine.operators.expanding import Generate
from feedline_engine.operators.joining import Choose
from feedline_engine.operators.ordering import Shuffle
from feedline_engine.operators.reading import ReadSplits
from feedline_engine.operators.windowing import Window, is_located
from feedline_engine.plan import Node
from feedline_engine.unordered import delivers_as_finished

_PARALLEL = "parallel, fused into one task"
_CURSOR = "a cursor: one worker, in order"


def explain(plan: Node) -> list[str]:
    stages = _Stages()
    order = "as they finish" if delivers_as_finished(plan) else "in order"
    stages.close(f"{_PARALLEL}; delivered through shared memory {order}", stages.visit(plan))
    return stages.lines


class _Stages:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._count = 0

    def close(self, kind: str, fused: list[str]) -> list[str]:
        self._count += 1
        self.lines += [f"Stage {self._count}: {kind}", *(f"  {line}" for line in fused)]
        return [f"rows of stage {self._count}"]

    def visit(self, node: Node, located: bool = False) -> list[str]:
        """Return the lines of the stage that is still open at `node`."""
        line = f"{node.short_label:<32} {node.note()}".rstrip()
        if isinstance(node, Generate):
            return self.close(_CURSOR, [line])
        if isinstance(node, ReadSplits):
            shuffled = "shuffled " if isinstance(node.input, Shuffle) else ""
            return self.close(f"parallel over {node.input.cardinality:,} {shuffled}splits", [line])
        if isinstance(node, WriteChunks) and node.whole:
            return [line]
        located = located or is_located(node)
        shown = node.inputs[:1] if node.hides_inputs else node.inputs  # Streams are many, and alike.
        inputs = [self.visit(child, located) for child in shown]
        if isinstance(node, Choose):
            inputs[-1] = self.close(_PARALLEL, inputs[-1])
        fused = [text for lines in inputs for text in lines]
        if node.is_internal:
            return self.close(_PARALLEL, fused) if node.ends_stage else fused
        if isinstance(node, Expanding | Keeping):
            return self.close(_PARALLEL, [*fused, line])
        shares_rows = isinstance(node, Window) and node.shares_results and not located
        if isinstance(node, GroupingByValue):
            fused = self.close(_PARALLEL, [*fused, f"{node.short_label:<32} measures each element"])
        elif shares_rows or (node.ends_stage and not node.input.ends_stage):  # It reads stored rows.
            fused = self.close(_PARALLEL, fused)
        return self.close(_CURSOR, [*fused, line]) if node.sequential else [*fused, line]
