"""From a bound plan to the stream that gives the same elements as its `iterate`."""

from feedline_protocol.hashing import Pass
from feedline_protocol.kinds import Elementwise, Parallel
from feedline_protocol.operators.batching import Batch
from feedline_protocol.operators.ordering import Repeat, Shuffle, Slice
from feedline_protocol.operators.tuning import PassThrough
from feedline_protocol.plan import Node
from feedline_server.planner.basic_streams import (
    AppliedStream,
    BatchStream,
    PositionStream,
    RepeatStream,
    SliceStream,
)
from feedline_server.planner.cursor import CursorStage
from feedline_server.planner.scope import Scope
from feedline_server.planner.shuffle_stream import ShuffleStream
from feedline_server.planner.stage import StoredStream, StoringStage
from feedline_server.planner.stream import Stream


def lower(node: Node, reading: Pass, scope: Scope) -> Stream:
    if node.indexed:
        return PositionStream(node, reading)
    if isinstance(node, Parallel) and node.sequential:
        return StoredStream(
            CursorStage(scope, node, lambda: _over(node, _stored(node.input, reading, scope)))
        )
    match node:
        case Repeat():
            return RepeatStream(node, lambda number: lower(node.input, reading.within(number), scope), scope)
        case PassThrough():
            return lower(node.input, reading, scope)
        case Slice():
            return SliceStream(node, lower(node.input, reading, scope), scope)
        case Shuffle():
            salt = int(node.order_salt(reading))
            return ShuffleStream(node.buffer_size, salt, lower(node.input, reading, scope), scope)
    return _over(node, lower(node.input, reading, scope))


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
