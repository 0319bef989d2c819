"""How files that are read in splits get shuffled, sharded and counted.

Where a source can be indexed, the index stands in for it, with the same elements. Where it cannot,
a whole shuffle becomes a mix of its splits and a bounded buffer.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from feedline.compile.function_copies import keeps_state
from feedline.sources.memory import Range
from feedline_engine.operators.caching import Cache, Keeping, WriteChunks
from feedline_engine.operators.expanding import Filter
from feedline_engine.operators.filtering import IgnoreErrors
from feedline_engine.operators.mapping import Map
from feedline_engine.operators.ordering import FixedShuffle, Sample, Shuffle, Slice
from feedline_engine.operators.reading import InterleaveSplits, Read, ReadIndexed, ReadSplits
from feedline_engine.operators.trainers import Distribute
from feedline_engine.operators.tuning import PassThrough
from feedline_engine.plan import UNKNOWN, Node, Payload, transform
from feedline_engine.source import MapAll, SplitSource
from feedline_protocol.errors import PipelineError

_LONG_SKIP = 100_000  # To skip this many records, an index is quicker than reading past them.
_SPLITS_MIXED = 8  # Changing this would change the order that a seed gives.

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

    def swap(node: Node, pretend: bool) -> Node:
        if type(node) is not ReadSplits or node.payload is None or not node.user.can_index():
            return node
        if not pretend and node.payload not in _indexes:
            _indexes[node.payload] = Payload(node.user.indexed(map_all))
        payload = None if pretend else _indexes[node.payload]
        length = len(payload.value) if payload else 1
        return ReadIndexed(payload=payload, length=length, **_labels(node))

    if helps(plan) or not helps(transform(plan, lambda node: swap(node, pretend=True))):
        return plan
    return transform(plan, lambda node: swap(node, pretend=False))


def use_index(map_all: MapAll, node: Node) -> Node:
    """Index the input of an operator that reads at positions, or that needs a length."""
    whole = isinstance(node, Shuffle) and node.buffer_size is None
    sparse = isinstance(node, Slice) and (node.step > 1 or node.start >= _LONG_SKIP)
    if whole or sparse or isinstance(node, Sample | Distribute):
        node = replace(node, inputs=(_by_position(node.input, map_all),))
    elif (isinstance(node, Cache) and node.user.indexes_input) or getattr(node, "scattered", b""):
        node = _by_position(node, map_all)
    if isinstance(node, FixedShuffle) and node.length is not None:
        counted = with_indexes(node.input, map_all, lambda plan: plan.cardinality != UNKNOWN)
        if counted.cardinality != node.length:
            raise PipelineError(
                f"{node.label} divided {node.length:,} elements, but its files now have {counted.cardinality:,}, "
                "so its parts would mix. For files that change, give split a key=."
            )
    return node


def _by_position(plan: Node, map_all: MapAll) -> Node:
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


def mix_splits(node: Node) -> Node:
    """Turn a whole shuffle of files with no index into an interleave of shuffled splits, and a buffer."""
    if not isinstance(node, Shuffle) or node.buffer_size is not None:
        return node
    between = [node.input]
    while isinstance(between[-1], Map | Filter | IgnoreErrors | PassThrough) and not keeps_state(between[-1]):
        between.append(between[-1].input)
    source = between.pop()
    if type(source) is not ReadSplits or source.user.can_index():
        return node
    if 0 <= source.length <= source.user.shuffle_buffer:  # All of it fits in the buffer.
        return node
    mixed: Node = InterleaveSplits(
        inputs=(replace(node, inputs=source.inputs),),
        payload=source.payload,
        length=source.length,
        cycle_length=_SPLITS_MIXED,
        block_length=1,
        drawn=0,
        **_labels(source),
    )
    for each in reversed(between):
        mixed = replace(each, inputs=(mixed,))
    return replace(node, inputs=(mixed,), buffer_size=source.user.shuffle_buffer)
