"""How files that are read in splits get shuffled, sharded and counted.

Where a source can be indexed, the index stands in for it, with the same elements. Where it cannot,
a whole shuffle becomes a mix of its splits, which is permuted in blocks.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from feedline.compile.function_copies import keeps_state
from feedline.sources.memory import Range, Slices
from feedline_engine.operators.caching import Cache, Keeping, WriteChunks
from feedline_engine.operators.expanding import Filter
from feedline_engine.operators.filtering import IgnoreErrors
from feedline_engine.operators.mapping import Map
from feedline_engine.operators.ordering import (
    BlockShuffle,
    FixedShuffle,
    Sample,
    Shuffle,
    SizedShuffle,
    Slice,
)
from feedline_engine.operators.picking import NewFilter
from feedline_engine.operators.reading import InterleaveSplits, Read, ReadIndexed, ReadSplits
from feedline_engine.operators.trainers import Distribute
from feedline_engine.operators.tuning import PassThrough
from feedline_engine.plan import UNKNOWN, Node, Payload, transform
from feedline_engine.source import MapAll, SplitSource
from feedline_protocol.errors import PipelineError

_LONG_SKIP = 100_000  # To skip this many records, an index is quicker than reading past them.
# Changing any of these would change the order that a seed gives.
_SPLITS_MIXED, _LEAST_SPLITS_MIXED = 8, 2
_BUFFER_BYTES, _LEAST_BLOCK_RECORDS = 256 << 20, 64
_BLOCK_OF_A_BUFFER = 2  # A block must be this much longer than a buffer to mix about as well.
_MOST_COMPRESSION = 8  # Files that are this much smaller than the buffer are taken to fit in it.
_FULL_BUFFERS = 4  # More shuffles than this share as many buffers between them.
_ONE_BY_ONE = Map, Filter, NewFilter, IgnoreErrors, PassThrough

# Both are keyed by a source's payload, so that an unchanged source is indexed and sent once.
_latest_sources: WeakKeyDictionary[Payload, Payload] = WeakKeyDictionary()
_indexes: WeakKeyDictionary[Payload, Payload] = WeakKeyDictionary()


def splits_node(payload: Payload, inputs: tuple[Node, ...] = (), **fields: Any) -> ReadSplits:
    """Make the operator that reads a SplitSource. In place of `inputs`, it gets the numbers of the splits."""
    source: SplitSource = payload.value
    count, length = source.split_count(), source.length()
    numbers = Read(title="splits", payload=Payload(Range(0, 1, count, np.dtype(np.int64))), length=count)
    return ReadSplits(
        inputs=(numbers,), payload=payload, length=UNKNOWN if length is None else length, **fields
    )


def follow_files(node: Node) -> Node:
    """Replace a source whose files have changed by one that reads them as they are now."""
    if type(node) is not ReadSplits or node.payload is None:
        return node
    latest = _latest_sources.get(node.payload, node.payload)
    if (source := latest.value.current()) is not latest.value:
        latest = _latest_sources[node.payload] = Payload(source)
    return node if latest is node.payload else splits_node(latest, **_labels(node))


def _labels(node: Node) -> dict[str, Any]:
    return {"title": node.title, "name": node.name, "site": node.site}


def with_indexes(plan: Node, map_all: MapAll, helps: Callable[[Node], bool]) -> Node:
    """Replace a plan's sources by their indexes, if that `helps`. An index is built only then."""
    if helps(plan) or not helps(transform(plan, _with_unbuilt_index)):
        return plan
    return transform(plan, partial(_with_index, map_all))


def _can_index(node: Node) -> bool:
    return type(node) is ReadSplits and node.payload is not None and node.user.can_index()


def _with_unbuilt_index(node: Node) -> Node:
    """Pretend that a source has its index, to see what that would change."""
    return ReadIndexed(length=1, **_labels(node)) if _can_index(node) else node


def _with_index(map_all: MapAll, node: Node) -> Node:
    if not _can_index(node):
        return node
    assert node.payload
    if node.payload not in _indexes:
        _indexes[node.payload] = Payload(node.user.indexed(map_all))
    index = _indexes[node.payload]
    return ReadIndexed(payload=index, length=len(index.value), **_labels(node))


def use_index(map_all: MapAll, node: Node) -> Node:
    """Index the input of an operator that reads at positions, or that needs a length."""
    whole = isinstance(node, Shuffle) and node.buffer_size is None
    sparse = isinstance(node, Slice) and (node.step > 1 or node.start >= _LONG_SKIP)
    if whole or sparse or isinstance(node, Sample | Distribute):
        node = replace(node, inputs=(by_position(node.input, map_all),))
    elif (isinstance(node, Cache) and node.user.indexes_input) or getattr(node, "scattered", b""):
        node = by_position(node, map_all)
    if isinstance(node, FixedShuffle) and node.length is not None:
        counted = with_indexes(node.input, map_all, lambda plan: plan.cardinality != UNKNOWN)
        if counted.cardinality != node.length:
            raise PipelineError(
                f"{node.label} divided {node.length:,} elements, but its files now have {counted.cardinality:,}, "
                "so its parts would mix. For files that change, give split a key=."
            )
    return node


def by_position(plan: Node, map_all: MapAll) -> Node:
    """Let a plan be read at any position, if indexes and caches that fill in any order can do that."""
    plan = with_indexes(_scattering(plan), map_all, _can_skip)
    for node in plan.walk():
        if isinstance(node, Cache) and node.by_position:
            node.user.indexes_input = True
    return plan


def _scattering(plan: Node) -> Node:
    """Mark the caches on disk whose elements reach the plan's end without being read in order."""
    if isinstance(plan, WriteChunks):
        return plan if plan.is_save else replace(plan, scatters=True)
    if plan.indexed or not (plan.can_locate or isinstance(plan, Shuffle)):
        return plan
    return replace(plan, inputs=tuple(map(_scattering, plan.inputs)))


def _can_skip(plan: Node) -> bool:
    if plan.indexed or isinstance(plan, Keeping):
        return plan.indexed or plan.by_position
    return plan.can_locate and all(map(_can_skip, plan.inputs))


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
        **_labels(source),
    )
    if in_blocks:
        most = max(records * _BLOCK_OF_A_BUFFER // streams, 1 if streams == 1 else _LEAST_BLOCK_RECORDS)
        seeds = {name: getattr(node, name) for name in ("seed", "drawn", "nonce", "reshuffle")}
        mixed = BlockShuffle(
            inputs=(mixed,), most_records=most, most_bytes=max(1, block_bytes), **seeds, **_labels(node)
        )
    for each in reversed(between):
        mixed = replace(each, inputs=(mixed,))
    return mixed if in_blocks else replace(node, inputs=(mixed,), buffer_size=records)
