"""Streams around caches, shelves and weighted samples."""

from collections.abc import Container

import numpy as np

from feedline_protocol.hashing import Pass, mix_all
from feedline_protocol.operators.sampling import Sample
from feedline_protocol.plan import Node
from feedline_protocol.refs import Positions, Refs, Relabelled
from feedline_protocol.transport.messages import Action, Done
from feedline_server.autotune.sizing import TASK_BYTES
from feedline_server.planner.scope import Scope
from feedline_server.planner.stage import Run
from feedline_server.planner.storing import StoringStage
from feedline_server.planner.stream import STRIDE, Backlog, OneForOne, Stream

_CHUNK_SECONDS = 0.2  # each task makes a file and waits for the disk, so they are longer than others


class RenumberedStream(OneForOne):
    """Rows as the records of `node`, from number `start`."""

    def __init__(self, node: Node, source: Stream, reading: Pass, start: int = 0) -> None:
        super().__init__(source)
        self._node, self._reading, self._start = node, reading, start

    def made_of(self, refs: Refs, first: int) -> Refs:
        records = np.arange(len(refs)) + (self._start + first)
        return Relabelled(refs, mix_all(self._reading.keys, records), self._node.id, records)


class ShelvingStage(StoringStage):
    """Each task writes its rows to the shelf too. When all have, one more marks the shelf as whole."""

    action = Action.SHELVE
    most_task_bytes = TASK_BYTES
    least_task_seconds = _CHUNK_SECONDS

    def __init__(self, scope: Scope, node: Node, source: Stream, start: int) -> None:
        super().__init__(scope, node, source)
        self.position = start
        self.overtakes = False  # rows are keyed by their place on the shelf
        self._sealing: Run | None = None

    def made_nodes(self) -> list[Node]:
        return list(self.node.input.fused())

    @property
    def exhausted(self) -> bool:
        return super().exhausted and self._sealing is not None

    def next_run(self, idle: Container[int]) -> Run | None:
        if self.source.ended and self._sealing is None and all(run.done for run in self.runs):
            self._sealing = self.enqueue(Positions(self.node.id, range(0), Pass(0, 0)))
        return super().next_run(idle)

    def finish(self, run: Run, done: Done) -> None:
        super().finish(run, done)
        if run is self._sealing and done.measures[0]:
            self.scope.shelved[self.node.id] = self.position


class SampleStream(Stream):
    """A sample of an input that has no positions: all of its references are gathered first."""

    def __init__(self, node: Sample, source: Stream, reading: Pass, scope: Scope) -> None:
        super().__init__(source)
        self._node, self._source, self._reading, self._scope = node, source, reading, scope
        self._arrived, self._position = Backlog(), 0
        self._all: Refs | None = None

    def remaining(self) -> int:
        return self._node.samples - self._position

    def pull(self, limit: int) -> Refs | None:
        if not self._source.ended and (refs := self._source.pull(STRIDE)) is not None:
            self._arrived.add(refs)
            self._scope.unfinished = True
        if self._source.ended and self._all is None:
            self._all = self._arrived.take(len(self._arrived))
        if self._all is None or not self.remaining():
            self.ended = self._source.ended
            return None
        positions = np.arange(self._position, self._position + min(limit, self.remaining()))
        self._position += len(positions)
        self.ended = not self.remaining()
        drawn = self._all[self._node.draws(positions, self._reading)]
        return Relabelled(drawn, mix_all(self._reading.keys, positions))
