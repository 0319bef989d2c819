"""Operators that start a pipeline."""

from collections.abc import Iterator

import numpy as np

from feedline_protocol.evaluator import read_one
from feedline_protocol.hashing import Indices, Pass, mix
from feedline_protocol.plan import Node, operator
from feedline_protocol.refs import Records, Refs
from feedline_protocol.runtime import Item, Runtime
from feedline_protocol.sketch import REAL_EXAMPLES, Sketch, try_each


@operator
class Read(Node):
    """The records of a Source, which is the payload."""

    length: int

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        for index in range(self.length):
            item = Item(None, mix(reading.keys, index), self.id, index)
            item.value = runtime.call(self, item, read_one, self, index)
            yield item

    def count(self) -> int:
        return self.length

    def can_locate(self) -> bool:
        return True

    def locate(self, positions: Indices, reading: Pass) -> Refs:
        return Records(self.id, positions, reading)

    def describe(self, record: int) -> str:
        return str(self.user.describe(record))

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        spread = np.linspace(0, 1, REAL_EXAMPLES // 2) * min(self.length - 1, 1 << 52)
        indices = {*range(REAL_EXAMPLES // 2 + 1), *spread.astype(np.int64).tolist()}
        examples, _ = try_each(
            lambda n: read_one(self, n), sorted(n for n in indices if 0 <= n < self.length)
        )
        declared = self.user.spec()
        return Sketch.of(examples) if declared is None else Sketch(declared, examples)
