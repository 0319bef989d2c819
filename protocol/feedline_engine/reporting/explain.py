"""A plan's stages in words."""

from feedline_engine.kinds import Expanding, GroupingByValue, Parallel
from feedline_engine.operators.batching import Lists
from feedline_engine.operators.caching import Cache, WriteChunks
from feedline_engine.operators.expanding import Generate
from feedline_engine.operators.joining import Choose, Streams
from feedline_engine.operators.ordering import Shuffle
from feedline_engine.operators.reading import InterleaveSplits, ReadIndexed, ReadSplits
from feedline_engine.operators.trainers import AMONG_RANKS, Distribute, Share, has_stages
from feedline_engine.operators.tuning import Materialize, WithVariables
from feedline_engine.operators.windowing import Window, is_located
from feedline_engine.plan import AUTOTUNE, Node
from feedline_engine.unordered import delivers_as_finished

_PARALLEL = "parallel, fused into one task"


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
        line = f"{node.short_label:<32} {_note(node)}".rstrip()
        if isinstance(node, Generate):
            return self.close("a cursor: one worker, in order", [line])
        if isinstance(node, ReadSplits):
            return self.close(
                f"parallel over {node.input.cardinality:,} {'shuffled ' * isinstance(node.input, Shuffle)}splits",
                [line],
            )
        if isinstance(node, WriteChunks) and node.whole:
            return [line]
        located = located or is_located(node)
        shown = node.inputs[:1] if isinstance(node, Streams) else node.inputs  # streams are many, and alike
        inputs = [self.visit(child, located) for child in shown]
        if isinstance(node, Choose):
            inputs[-1] = self.close(_PARALLEL, inputs[-1])
        fused = [text for lines in inputs for text in lines]
        match node:
            case Lists() | WithVariables():
                return fused
            case Share() if node.mode == AMONG_RANKS:
                return fused
            case Share():
                rows = fused if node.input.ends_stage else self.close(_PARALLEL, fused)
                return [*rows, line]
            case Materialize():
                return self.close(_PARALLEL, fused)
            case Expanding() | Cache() | WriteChunks():
                return self.close(_PARALLEL, [*fused, line])
            case Window(shares_results=True) if not located:
                return [*self.close(_PARALLEL, fused), line]
            case GroupingByValue():
                return [
                    *self.close(_PARALLEL, [*fused, f"{node.short_label:<32} measures each element"]),
                    line,
                ]
            case Parallel() if node.sequential:
                rows = fused if node.input.ends_stage else self.close(_PARALLEL, fused)
                return self.close("a cursor: one worker, in order", [*rows, line])
        return [*fused, line]


def _division(node: Distribute) -> str:
    share = f"part {node.part} of {node.parts}"
    if node.divides_streams:
        return f"{share}: this rank computes only its own streams"
    if has_stages(node.input):
        return (
            f"{share}: earlier stages are done once on each machine; the rest only for this rank's elements"
        )
    return f"{share}: this rank computes only its own elements"


def _note(node: Node) -> str:
    match node:
        case ReadIndexed():
            return "random access, by an index of record offsets"
        case InterleaveSplits():
            return f"mixes {node.cycle_length} splits at a time: files, row groups or byte ranges"
        case Shuffle():
            return (
                "permutes positions, with no buffer"
                if node.indexed
                else f"buffers {node.buffer_size or 'all'} references"
            )
        case Distribute():
            return _division(node)
        case Share():
            return f"the stages above run once for all readers; {node.mode}"
        case Cache():
            return "one copy in the daemon's memory"
        case WriteChunks():
            return f"{'reads' if node.whole else f'has {node.stored:,} elements, and fills'} {node.folder}"
        case Parallel(parallel_calls=int(calls)) if node.calls_user:
            return "threads where it waits" if calls == AUTOTUNE else f"at most {calls} at once"
    return ""
