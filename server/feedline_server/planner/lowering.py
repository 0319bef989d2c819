"""From a bound plan to the stream that gives the same elements as its `iterate`."""

from functools import partial

from feedline_engine.kinds import Elementwise, Expanding, GroupingByValue, Parallel
from feedline_engine.operators.batching import Batch
from feedline_engine.operators.caching import FIRST_EPOCH, Cache, WriteChunks
from feedline_engine.operators.expanding import Interleave
from feedline_engine.operators.joining import Choose, Concatenate, TakingTurns, Zip
from feedline_engine.operators.ordering import Repeat, Sample, Shuffle, Slice
from feedline_engine.operators.picking import Counted, Pick
from feedline_engine.operators.trainers import AMONG_RANKS, Distribute, Share
from feedline_engine.operators.tuning import Materialize, PassThrough
from feedline_engine.operators.windowing import Window, is_located
from feedline_engine.order.index_set import EVERYTHING, IndexSet
from feedline_engine.plan import Node
from feedline_protocol.hashing import Pass
from feedline_server.planner.basic_streams import (
    AppliedStream,
    BatchStream,
    CountedStream,
    PickStream,
    PositionStream,
    RepeatStream,
)
from feedline_server.planner.caches import CacheStream, ChunkWritingStage, RenumberedStream, SampleStream
from feedline_server.planner.expansion import ExpandingStage, InterleavedStream, LaneStage
from feedline_server.planner.grouping_streams import GroupedByValueStream, WindowStream
from feedline_server.planner.joining_streams import ChainStream, ChooseStream, TurnStream, ZipStream
from feedline_server.planner.ordering_streams import RankStream, ShuffleStream
from feedline_server.planner.scope import Scope
from feedline_server.planner.storing import (
    CursorStage,
    MeasuringStage,
    SpreadStage,
    StoredStream,
    StoringStage,
)
from feedline_server.planner.stream import Nothing, Stream


def lower(node: Node, reading: Pass, scope: Scope) -> Stream:
    def source() -> Stream:
        return lower(node.input, reading, scope)

    def branch(number: int) -> Stream:
        return lower(node.inputs[number], reading.within(number), scope)

    match node:
        case _ if is_located(node):
            return _picked(node, EVERYTHING, reading, scope)
        case Counted():
            return CountedStream(node, source(), scope)
        case Pick():
            return _picked(node.input, node.wanted, reading, scope)
        case Distribute():
            return RankStream(node, lambda plan: lower(plan, reading, scope))
        case Share():
            return scope.share(node, reading, partial(_shared, node, reading, scope))
        case Interleave():
            return InterleavedStream(node, LaneStage(scope, node, source(), reading), scope)
        case Expanding():
            return StoredStream(ExpandingStage(scope, node, source(), reading))
        case Parallel() if node.sequential:
            return StoredStream(
                CursorStage(scope, node, lambda: _over(node, _stored(node.input, reading, scope)))
            )
        case GroupingByValue():
            return GroupedByValueStream(
                node, StoredStream(MeasuringStage(scope, node, source())), reading, scope
            )
        case Materialize():
            return _stored(node.input, reading, scope)
        case PassThrough():
            return source()
        case Repeat():
            return RepeatStream(node, lambda plan, number: lower(plan, reading.within(number), scope), scope)
        case Slice():
            return _picked(node.input, IndexSet.onward(node.start, node.step, node.stop), reading, scope)
        case Shuffle():
            return ShuffleStream(node, reading, source(), scope)
        case Sample():
            return SampleStream(node, source(), reading, scope)
        case Window():
            members = _stored(node.input, reading, scope) if node.shares_results else source()
            return WindowStream(node, members, scope)
        case Zip():
            return ZipStream(node, [lower(child, reading, scope) for child in node.inputs])
        case Concatenate():
            return ChainStream(len(node.inputs), branch, scope)
        case TakingTurns():
            return TurnStream(node, list(map(branch, range(len(node.inputs)))), reading, scope)
        case Choose():
            *branches, choices = map(branch, range(len(node.inputs)))
            return ChooseStream(node, branches, StoredStream(MeasuringStage(scope, node, choices)), scope)
        case Cache():
            return _cached(node, reading, scope)
        case WriteChunks():
            return _written(node, reading, scope)
        case Batch() if scope.spread and scope.spread[0] == node.id:
            return BatchStream(node, StoredStream(SpreadStage(scope, node, source(), scope.spread[1])))
    return _over(node, source())


def _over(node: Node, source: Stream) -> Stream:
    match node:
        case Elementwise():
            return AppliedStream(node, source)
        case Batch():
            return BatchStream(node, source)
    raise NotImplementedError(f"{node.label} has no stream")


def _stored(node: Node, reading: Pass, scope: Scope) -> Stream:
    """A stream whose values are already made, so that a cursor after it does no one else's work."""
    stream = lower(node, reading, scope)
    return stream if node.ends_stage else StoredStream(StoringStage(scope, node, stream))


def _shared(node: Share, reading: Pass, opener: Scope, scope: Scope) -> Stream:
    scope.tuner.sizers = opener.tuner.sizers
    return (lower if node.mode == AMONG_RANKS else _stored)(node.input, reading, scope)


def _picked(node: Node, wanted: IndexSet, reading: Pass, scope: Scope) -> Stream:
    if wanted.count == 0:
        return Nothing()
    if is_located(node) and scope.spread and node.id >= scope.spread[0]:
        if not isinstance(node, Batch):
            return _picked(node.input, wanted, reading, scope)
        members = _picked(node.input, IndexSet.onward(wanted.start * node.size), reading, scope)
        return BatchStream(node, StoredStream(SpreadStage(scope, node, members, scope.spread[1])))
    if is_located(node):
        return PositionStream(node, reading, wanted)
    return PickStream(wanted, lower(node, reading, scope), scope)


def _first_epoch_from(start: int, node: Node, scope: Scope) -> Stream:
    return _picked(node, IndexSet.onward(start), FIRST_EPOCH, scope)


def _cached(node: Cache, reading: Pass, scope: Scope) -> Stream:
    def open_filler(start: int) -> StoringStage:
        return StoringStage(scope, node.input, _first_epoch_from(start, node.input, scope))

    return RenumberedStream(
        node, CacheStream(scope.caches.get(node.key, node.user, scope.store), open_filler, scope), reading
    )


def _written(node: WriteChunks, reading: Pass, scope: Scope) -> Stream:
    """What is on the shelf already, and then the rest as it is written there."""
    total = scope.written.get(node.id)

    def part(number: int) -> Stream:
        if number == 0:
            return PositionStream(
                node, reading, IndexSet.onward(0, stop=node.stored if total is None else total)
            )
        stage = ChunkWritingStage(scope, node, _first_epoch_from(node.stored, node.input, scope), node.stored)
        return RenumberedStream(node, StoredStream(stage), reading, node.stored)

    return ChainStream(2 if total is None else 1, part, scope)
