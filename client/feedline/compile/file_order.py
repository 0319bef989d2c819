"""Replaces a source that is read in splits by its index, where a shuffle, a shard or `len` needs positions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from feedline.sources.memory import Range
from feedline_engine.operators.caching import Cache, Keeping, WriteChunks
from feedline_engine.operators.ordering import (
    FixedShuffle,
    Sample,
    Shuffle,
    Slice,
)
from feedline_engine.operators.reading import Read, ReadIndexed, ReadSplits
from feedline_engine.operators.trainers import Distribute
from feedline_engine.plan import UNKNOWN, Node, Payload, transform
from feedline_engine.source import MapAll, SplitSource
from feedline_protocol.errors import PipelineError

_LONG_SKIP = 100_000  # To skip this many records, an index is quicker than reading past them.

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
    return node if latest is node.payload else splits_node(latest, **labels_of(node))


def labels_of(node: Node) -> dict[str, Any]:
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
    return ReadIndexed(length=1, **labels_of(node)) if _can_index(node) else node


def _with_index(map_all: MapAll, node: Node) -> Node:
    if not _can_index(node):
        return node
    assert node.payload
    if node.payload not in _indexes:
        _indexes[node.payload] = Payload(node.user.indexed(map_all))
    index = _indexes[node.payload]
    return ReadIndexed(payload=index, length=len(index.value), **labels_of(node))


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
