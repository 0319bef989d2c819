"""Running a pipeline as several streams, each on an even share of every source, for `distribute(streams=)`.

The shares are part of the order that a seed gives, so the way that they are cut must never change.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.compile.file_order import by_position
from feedline.compile.file_shuffles import mix_splits
from feedline.sources.memory import Slices
from feedline_engine.kinds import Elementwise, Expanding, GroupingByValue
from feedline_engine.operators.batching import Batch
from feedline_engine.operators.expanding import FlatMap, Generate
from feedline_engine.operators.joining import Concatenate, InStreams, Mix, Streams
from feedline_engine.operators.length_mixing import WithLength
from feedline_engine.operators.ordering import FixedShuffle, Repeat, Shuffle, Slice
from feedline_engine.operators.picking import NewFilter
from feedline_engine.operators.reading import WHOLE, Read, ReadSplits
from feedline_engine.operators.tuning import PassThrough
from feedline_engine.plan import UNKNOWN, Node, Payload, check_size
from feedline_engine.source import MapAll

#: A split's number, and the bounds of a share of its records, out of `WHOLE`.
_SplitShare: TypeAlias = tuple[int, int, int]

_LEAST_SHARE = 8  # With fewer elements for each stream, one more or less would matter.
_SLACK = 1.02  # A stream takes whole splits up to this many times an even share.
_SMALL_BYTES = 1 << 16  # The sizes of so little data say more of its headers than of its records.
_OF_EACH_ELEMENT = (
    Expanding,
    GroupingByValue,
    Batch,
    Concatenate,
    Mix,
    NewFilter,
    PassThrough,
    Repeat,
    Shuffle,
    WithLength,
)


def divide_streams(map_all: MapAll, node: Node) -> Node:
    """Replace an InStreams by a copy of its input for each stream."""
    if not isinstance(node, InStreams):
        return node
    copies = _shares(node.input, node.streams, map_all, fans_out=False)
    streams = Streams(
        inputs=tuple(mix_splits(copy, node.streams) for copy in copies), title=node.title, site=node.site
    )
    check_size(streams)
    return streams


def _shares(node: Node, count: int, map_all: MapAll, fans_out: bool) -> list[Node]:
    """Return a copy of the plan for each stream. With `fans_out`, each of its elements becomes a dataset."""
    if _works_on_shares(node):
        fans_out |= isinstance(node, FlatMap)
        inputs = zip(*(_shares(each, count, map_all, fans_out) for each in node.inputs), strict=True)
        return [replace(node, inputs=own) for own in inputs]
    node = by_position(node, map_all)
    if type(node) is ReadSplits and not 0 <= node.length < _LEAST_SHARE * count:
        divided = divide(node.user.split_sizes(), count)
        lists = (Read(title="splits", payload=Payload(Slices(own)), length=len(own)) for own in divided)
        return [replace(node, inputs=(own,), length=UNKNOWN) for own in lists]
    node, length = mix_splits(node), node.cardinality
    if 0 < length < _LEAST_SHARE * count and (length % count or fans_out):
        twice = Repeat(inputs=(node,), title="share", times=2)
        starts = (number * length // count for number in range(count))
        return [Slice(inputs=(twice,), title="share", start=start, stop=start + length) for start in starts]
    return [Slice(inputs=(node,), title="share", start=number, step=count) for number in range(count)]


def _works_on_shares(node: Node) -> bool:
    """Whether an operator does its job on any part of its input. One that counts positions needs all of it."""
    if node.sequential or isinstance(node, ReadSplits | Generate | FixedShuffle):
        return False
    if isinstance(node, GroupingByValue) and node.remembers_input:
        return False
    return isinstance(node, _OF_EACH_ELEMENT) or (isinstance(node, Elementwise) and node.keeps_positions)


def divide(sizes: Sequence[float], count: int) -> list[NDArray[np.int64]]:
    """Return each stream's splits, as rows of a split and the bounds of its share of that split's records.

    Splits stay whole where they can, since each stream that has a share of one must read all of it.
    """
    if sum(sizes) <= _SMALL_BYTES and len(set(sizes)) > 1:
        shares = _equal_shares(len(sizes), count)
    else:
        shares = _balanced_shares(sizes, count)
    return [np.array(sorted(own), np.int64).reshape(-1, 3) for own in shares]


def _equal_shares(splits: int, count: int) -> list[list[_SplitShare]]:
    """Give each stream an equal share of every split."""
    bounds = pairwise(stream * WHOLE // count for stream in range(count + 1))
    return [[(split, start, stop) for split in range(splits)] for start, stop in bounds]


def _balanced_shares(sizes: Sequence[float], count: int) -> list[list[_SplitShare]]:
    """Give each split, largest first, to the least loaded stream. Cut those that would overload it."""
    shares: list[list[_SplitShare]] = [[] for _ in range(count)]
    loads = [(0.0, stream) for stream in range(count)]
    most_load, left = _SLACK * sum(sizes) / count, []
    for split in sorted(range(len(sizes)), key=lambda split: -sizes[split]):
        load, stream = loads[0]
        if load + sizes[split] <= most_load or not sizes[split]:
            heapq.heapreplace(loads, (load + sizes[split], stream))
            shares[stream].append((split, 0, WHOLE))
        else:
            left.append((split, sizes[split]))
    for stream, share in _cut_to_level(sorted(loads), left):
        shares[stream].append(share)
    return shares


def _cut_to_level(
    loads: list[tuple[float, int]], left: list[tuple[int, float]]
) -> Iterator[tuple[int, _SplitShare]]:
    """Cut the splits that are left, so that they raise the least loaded streams to one level."""
    amount = sum(size for _, size in left)
    level = float(((np.cumsum([load for load, _ in loads]) + amount) / np.arange(1, len(loads) + 1)).min())
    ends = np.cumsum([max(0.0, level - load) for load, _ in loads])
    offset = 0.0
    for split, size in left:
        cuts = np.round(((ends[:-1] - offset) / size).clip(0, 1) * WHOLE).astype(np.int64).tolist()
        for (_, stream), (start, stop) in zip(loads, pairwise([0, *cuts, WHOLE]), strict=True):
            if start < stop:
                yield stream, (split, start, stop)
        offset += size
