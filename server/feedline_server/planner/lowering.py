"""Lowering turns a bound plan into a stream that gives the same elements as the plan's `iterate`."""

from collections.abc import Iterable, Iterator
from functools import partial

from feedline_engine.kinds import Elementwise, Expanding, GroupingByValue, Measuring
from feedline_engine.operators.batching import Batch
from feedline_engine.operators.caching import FIRST_EPOCH, Cache, Keeping, WriteChunks
from feedline_engine.operators.expanding import Interleave
from feedline_engine.operators.joining import Choose, Concatenate, TakingTurns, Zip
from feedline_engine.operators.length_mixing import MixByLength, WithLength
from feedline_engine.operators.ordering import BlockShuffle, Reordering, Repeat, Shuffle, Slice
from feedline_engine.operators.picking import Counted, Pick
from feedline_engine.operators.trainers import Distribute, Share
from feedline_engine.operators.tuning import Discard, Materialize, PassThrough
from feedline_engine.operators.windowing import Window, is_located
from feedline_engine.order.index_set import EVERYTHING, IndexSet
from feedline_engine.plan import Node
from feedline_protocol.hashing import Pass
from feedline_server.planner.basic_streams import (
    AppliedStream,
    CountedStream,
    DiscardStream,
    PickStream,
    PositionStream,
    RenumberedStream,
)
from feedline_server.planner.caches import ByPositionCache
from feedline_server.planner.expansion import ExpandingStage, InterleavedStream, InterleaveStage
from feedline_server.planner.filling import (
    CachedPositionStream,
    CacheStream,
    ChunkWritingStage,
    FillingStream,
)
from feedline_server.planner.grouping_streams import (
    BatchStream,
    GroupedByValueStream,
    RankStream,
    WindowStream,
)
from feedline_server.planner.joining_streams import (
    BranchStream,
    ChainStream,
    ChooseStream,
    LengthTurnStream,
    TurnStream,
    ZipStream,
)
from feedline_server.planner.ordering_streams import BlockShuffleStream, ReorderingStream, ShuffleStream
from feedline_server.planner.scope import Scope
from feedline_server.planner.storing import (
    CursorStage,
    MeasuringStage,
    SpreadStage,
    StoredStream,
    StoringStage,
)
from feedline_server.planner.stream import EmptyStream, Stream


def lower(node: Node, pass_: Pass, scope: Scope) -> Stream:
    def source() -> Stream:
        return lower(node.input, pass_, scope)

    def values() -> Stream:
        return filled(source(), scope)

    def branches() -> Iterator[Stream]:
        return (lower(child, pass_.within(number), scope) for number, child in enumerate(node.inputs))

    match node:
        case _ if is_located(node):
            return _picked(node, EVERYTHING, pass_, scope)
        case Counted():
            return CountedStream(node, source(), scope)
        case Pick():
            return _picked(node.input, node.wanted, pass_, scope)
        case Distribute():
            return RankStream(node, lambda plan: lower(plan, pass_, scope))
        case Share():
            return scope.share(node, pass_, partial(_shared, node, pass_, scope))
        case Interleave():
            return InterleavedStream(node, InterleaveStage(scope, node, values(), pass_), scope)
        case Expanding():
            return StoredStream(ExpandingStage(scope, node, values(), pass_))
        case _ if node.sequential:
            stage = CursorStage(scope, node, lambda: _stream_over(node, _stored(node.input, pass_, scope)))
            return StoredStream(stage)
        case GroupingByValue():
            return GroupedByValueStream(node, _measured(node, source(), scope), pass_, scope)
        case Materialize():
            return _stored(node.input, pass_, scope)
        case Discard():
            return DiscardStream(node, _picked(node.input, IndexSet.onward(0, stop=node.steps), pass_, scope))
        case WithLength():
            return _measured(node, source(), scope)
        case PassThrough():
            return source()
        case Repeat():
            passes = ((lower(plan, pass_.within(n), scope), last) for n, plan, last in node.passes())
            return ChainStream(passes, scope)
        case Slice():
            return _picked(node.input, IndexSet.onward(node.start, node.step, node.stop), pass_, scope)
        case Shuffle():
            return ShuffleStream(node, pass_, source(), scope)
        case BlockShuffle():
            return BlockShuffleStream(node, pass_, source(), scope)
        case Reordering():
            return ReorderingStream(node, source(), pass_, scope)
        case Window():
            members = _stored(node.input, pass_, scope) if node.shares_results else source()
            return WindowStream(node, members, scope)
        case Zip():
            return ZipStream(node, [lower(child, pass_, scope) for child in node.inputs])
        case Concatenate():
            return _concatenated(branches(), scope)
        case MixByLength():
            return LengthTurnStream(node, list(branches()), scope)
        case TakingTurns():
            return TurnStream(node, list(branches()), pass_, scope)
        case Choose():
            *chosen_from, choices = branches()
            return ChooseStream(node, chosen_from, _measured(node, choices, scope), scope)
        case Keeping() if node.by_position:
            return CachedPositionStream(node, _placed_rows(node, scope), pass_)
        case Cache():
            return _cached(node, pass_, scope)
        case WriteChunks():
            return _concatenated(_chunk_store_parts(node, pass_, scope), scope)
        case Batch() if scope.spread and scope.spread[0] == node.id:
            return BatchStream(node, StoredStream(SpreadStage(scope, node, values(), scope.spread[1])))
    return _stream_over(node, source())


def filled(stream: Stream, scope: Scope) -> Stream:
    """Return a stream that a stage can cut into tasks, since the caches that it reads have its rows."""
    return FillingStream(stream, scope) if scope.has_caches else stream


def _stream_over(node: Node, source: Stream) -> Stream:
    match node:
        case Elementwise():
            return AppliedStream(node, source)
        case Batch():
            return BatchStream(node, source)
    raise NotImplementedError(f"{node.label} has no stream. See docs/internals/extending.md.")


def _measured(node: Measuring, source: Stream, scope: Scope) -> Stream:
    return StoredStream(MeasuringStage(scope, node, filled(source, scope)))


def _concatenated(branches: Iterable[Stream], scope: Scope) -> Stream:
    tagged = ((BranchStream(stream, number), False) for number, stream in enumerate(branches))
    return ChainStream(tagged, scope)


def _stored(node: Node, pass_: Pass, scope: Scope) -> Stream:
    """Return a stream of stored rows, so that a cursor that reads it runs no earlier operator."""
    stream = filled(lower(node, pass_, scope), scope)
    return stream if node.ends_stage else StoredStream(StoringStage(scope, node, stream))


def _shared(node: Share, pass_: Pass, opener: Scope, scope: Scope) -> Stream:
    scope.tuner.sizers = opener.tuner.sizers
    return (lower if node.is_internal else _stored)(node.input, pass_, scope)


def _picked(node: Node, wanted: IndexSet, pass_: Pass, scope: Scope) -> Stream:
    if wanted.count == 0:
        return EmptyStream()
    if is_located(node) and scope.spread and node.id >= scope.spread[0]:
        if not isinstance(node, Batch):
            return _picked(node.input, wanted, pass_, scope)
        members = _picked(node.input, IndexSet.onward(wanted.start * node.size), pass_, scope)
        return BatchStream(node, StoredStream(SpreadStage(scope, node, members, scope.spread[1])))
    if is_located(node):
        return PositionStream(node, pass_, wanted)
    return PickStream(wanted, lower(node, pass_, scope), scope)


def _first_epoch_from(start: int, node: Node, scope: Scope) -> Stream:
    return filled(_picked(node, IndexSet.onward(start), FIRST_EPOCH, scope), scope)


def _cached(node: Cache, pass_: Pass, scope: Scope) -> Stream:
    cache = scope.caches.in_order(node.key, node.user, scope.store)
    rows = CacheStream(node, cache, lambda start: _first_epoch_from(start, node.input, scope), scope)
    return RenumberedStream(node, rows, pass_)


def _placed_rows(node: Keeping, scope: Scope) -> ByPositionCache:
    if isinstance(node, Cache):
        return scope.caches.by_position(node.key, node.user, scope.store, node.cardinality)
    assert isinstance(node, WriteChunks)
    if node.user not in scope.chunk_stores:
        scope.chunk_stores[node.user] = ByPositionCache(node.cardinality, node.on_disk())
    return scope.chunk_stores[node.user]


def _chunk_store_parts(node: WriteChunks, pass_: Pass, scope: Scope) -> Iterator[Stream]:
    """Yield a stream of what the chunk store already has, and then one of the rest as it is written."""
    total = scope.written.get(node.id)
    yield PositionStream(node, pass_, IndexSet.onward(0, stop=node.stored if total is None else total))
    if total is None:
        rest = _first_epoch_from(node.stored, node.input, scope)
        stage = ChunkWritingStage(scope, node, rest)
        yield RenumberedStream(node, StoredStream(stage), pass_, node.stored)
