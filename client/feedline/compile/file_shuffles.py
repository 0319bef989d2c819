"""Rewrites a whole shuffle of files that have no index, as a mix of their splits that is permuted in blocks."""

from dataclasses import replace
from functools import partial

from feedline.compile.file_order import labels_of
from feedline.compile.function_copies import keeps_state
from feedline.sources.memory import Slices
from feedline_engine.operators.caching import Keeping, WriteChunks
from feedline_engine.operators.expanding import Filter
from feedline_engine.operators.filtering import IgnoreErrors
from feedline_engine.operators.mapping import Map
from feedline_engine.operators.ordering import (
    BlockShuffle,
    Shuffle,
    SizedShuffle,
    Slice,
)
from feedline_engine.operators.picking import NewFilter
from feedline_engine.operators.reading import InterleaveSplits, ReadSplits
from feedline_engine.operators.tuning import PassThrough
from feedline_engine.plan import Node, transform

# Changing any of these would change the order that a seed gives.
_SPLITS_MIXED, _LEAST_SPLITS_MIXED = 8, 2
_BUFFER_BYTES, _LEAST_BLOCK_RECORDS = 256 << 20, 64
_BLOCK_OF_A_BUFFER = 2  # A block must be this much longer than a buffer to mix about as well.
_MOST_COMPRESSION = 8  # Files that are this much smaller than the buffer are taken to fit in it.
_FULL_BUFFERS = 4  # More shuffles than this share as many buffers between them.
_ONE_BY_ONE = Map, Filter, NewFilter, IgnoreErrors, PassThrough


def with_buffered_shuffles(plan: Node, everywhere: bool) -> Node:
    """Mark the whole shuffles that keep an earlier release's order, because users have stored that order.

    These are the shuffles before a cache, or with `everywhere` all of them, as for an old state.
    """
    is_cache = isinstance(plan, Keeping) and not (isinstance(plan, WriteChunks) and plan.is_save)
    inputs = tuple(with_buffered_shuffles(node, everywhere or is_cache) for node in plan.inputs)
    plan = plan if inputs == plan.inputs else replace(plan, inputs=inputs)
    if not everywhere or not isinstance(plan, Shuffle) or isinstance(plan, SizedShuffle):
        return plan
    return replace(plan, is_buffered=True) if plan.buffer_size is None else plan


def mix_splits(plan: Node, streams: int = 1) -> Node:
    """Turn each whole shuffle of files with no index into an interleave of shuffled splits, permuted in blocks."""
    shuffles = sum(1 for node in plan.walk() if _files_before(node))
    if not shuffles:
        return plan
    if shuffles > _FULL_BUFFERS:
        plan = transform(plan, _mixed_if_sliced)
    return transform(plan, partial(_mixed, streams, max(1, shuffles / _FULL_BUFFERS)))


def _mixed_if_sliced(node: Node) -> Node:
    """Another pipeline may read the rest of a sliced shuffle, so its order must not depend on this one."""
    return transform(node, partial(_mixed, 1, 1)) if isinstance(node, Slice) else node


def _files_before(node: Node) -> list[Node]:
    """For a whole shuffle of files with no index, return the operators from its input down to their reader."""
    if not isinstance(node, Shuffle) or node.buffer_size is not None:
        return []
    before = [node.input]
    while isinstance(before[-1], _ONE_BY_ONE) and not keeps_state(before[-1]):
        before.append(before[-1].input)
    return before if type(before[-1]) is ReadSplits and not before[-1].user.can_index() else []


def _mixed(streams: int, sharers: float, node: Node) -> Node:
    """Rewrite one shuffle. Its buffer is divided among `streams`, and a default buffer also among `sharers`."""
    if not (between := _files_before(node)):
        return node
    source = between.pop()
    assert isinstance(node, Shuffle) and isinstance(source, ReadSplits)
    records, is_sized = source.user.shuffle_buffer, isinstance(node, SizedShuffle)
    # A source that was not divided among the streams has a Range of splits, and gets a whole buffer.
    if not isinstance(source.input.user, Slices):
        streams = 1
    block_bytes = int(getattr(node, "buffer_bytes", _BUFFER_BYTES / sharers) / 2 / streams)
    # Users divide a fixed order into training and validation sets, so it must stay as it was released.
    in_blocks = is_sized or streams > 1 or (node.reshuffle and not node.is_buffered)
    if 0 <= source.length <= records:
        stored = sum(source.user.split_sizes())
        if not in_blocks or stored * _MOST_COMPRESSION <= getattr(node, "buffer_bytes", _BUFFER_BYTES):
            return node
    mixed: Node = InterleaveSplits(
        inputs=(replace(node, inputs=source.inputs),),
        payload=source.payload,
        length=source.length,
        cycle_length=max(_LEAST_SPLITS_MIXED, _SPLITS_MIXED // streams),
        block_length=1,
        drawn=0,
        gives_sizes=in_blocks,
        **labels_of(source),
    )
    if in_blocks:
        most = max(records * _BLOCK_OF_A_BUFFER // streams, 1 if streams == 1 else _LEAST_BLOCK_RECORDS)
        seeds = {name: getattr(node, name) for name in ("seed", "drawn", "nonce", "reshuffle")}
        mixed = BlockShuffle(
            inputs=(mixed,), most_records=most, most_bytes=max(1, block_bytes), **seeds, **labels_of(node)
        )
    for each in reversed(between):
        mixed = replace(each, inputs=(mixed,))
    return mixed if in_blocks else replace(node, inputs=(mixed,), buffer_size=records)
