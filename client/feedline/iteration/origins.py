"""Finding the records behind one step: the workers pass over the steps before it, and this process makes that one."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from feedline.compile.file_order import with_indexes
from feedline.compile.function_copies import with_fresh_state
from feedline.debug import LocalJob
from feedline.iteration.epoch import Epoch
from feedline_engine.evaluator import read_in_order
from feedline_engine.lineage import describes_fully
from feedline_engine.operators.caching import FIRST_EPOCH, Keeping
from feedline_engine.operators.reading import ReadSplits
from feedline_engine.plan import Node, transform, with_fields
from feedline_engine.resume import Journal
from feedline_engine.runtime import Item, Runtime
from feedline_engine.source import MapAll
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices, Pass, mix, mix_all
from feedline_protocol.refs import Refs, Relabelled


@dataclass(frozen=True)
class Origin:
    """One source record behind a step, as `Dataset.origins` lists them. `str` of it gives its description.

    Attributes:
        source: The source's `name=`, or else its reader's.
        index: The record's position in that source. Compressed and remote files have no positions, so there it is a
            number that is unique to the record, and rises with its position.
        description: Where the record is, such as its file and line.
    """

    source: str
    index: int
    description: str

    def __str__(self) -> str:
        return f"{self.source}: {self.description}"


@with_fields
class _Uncached(Node):
    """Gives a cache's elements with its keys, but makes them again, so that they keep their origins."""

    def count(self) -> int:
        return self.input.cardinality

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        return Relabelled(self.input.locate(positions, FIRST_EPOCH), mix_all(pass_.keys, positions))

    def iterate(self, runtime: Runtime, pass_: Pass) -> Iterator[Item]:
        if self.indexed:
            return read_in_order(self, runtime, pass_)
        items = enumerate(self.input.iterate(runtime, FIRST_EPOCH))
        return (Item(item.value, mix(pass_.keys, number), item.source, item.record) for number, item in items)


def _uncached(node: Node) -> Node:
    return _Uncached(inputs=node.inputs, id=node.id) if isinstance(node, Keeping) else node


def origins_after(epoch: Epoch, steps: int, step: int, map_all: MapAll) -> list[Origin]:
    """Return the origins of the element `steps` after the epoch's start. Messages call that one `step`."""
    position = epoch.start + sum(epoch.skip(epoch.start, steps))
    states = epoch.operator_states(position)
    plan = transform(epoch.plan, _uncached)
    rest = transform(Journal(plan, epoch.number, position, states).rest, with_fresh_state)
    has_reached = position >= epoch.start + steps
    records = LocalJob(plan, epoch.number, rest).next_records() if has_reached else None
    if records is None:
        length = position - epoch.start + step - steps
        raise PipelineError(
            f"epoch {epoch.number} has {length:,} steps, so it has no step {step:,}. They count from 0."
        )
    nodes, token = list(plan.walk()), describes_fully.set(True)
    try:
        # In the order of the files, each needs to be read only once to find its lines.
        found = {
            (node_id, record, description): _origin(nodes[node_id], record, description, map_all)
            for node_id, record, description in sorted(records, key=lambda each: each[:2])
        }
    finally:
        describes_fully.reset(token)
    return list(dict.fromkeys(map(found.__getitem__, records)))


def _origin(source: Node, record: int, description: str | None, map_all: MapAll) -> Origin:
    index = record
    if isinstance(source, ReadSplits) and record >= 0:
        # A record of a split has a number that only rises with its position, so the position is searched for.
        reader = with_indexes(source, map_all, lambda plan: plan.indexed)
        if reader.indexed:
            positions = range(reader.cardinality)
            index = bisect_left(positions, record, key=lambda at: reader.user.numbers(np.array([at]))[0])
    return Origin(source.short_label, index, description or source.describe(record))
