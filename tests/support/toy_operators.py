"""Operators that Feedline does not have, each written as docs/internals/extending.md says."""

from feedline_engine.kinds import SelectingByValue
from feedline_engine.operators.ordering import Reordering
from feedline_engine.order.groupers import InOrder
from feedline_engine.plan import Seeded, operator
from feedline_protocol.hashing import mix_all, mix_any


@operator
class ToyReverse(Reordering):
    size: int | None

    def span_length(self):
        return self.size

    def input_offsets(self, offsets, lengths, spans, pass_):
        return lengths - 1 - offsets


@operator
class ToyDraw(Seeded, Reordering):
    """Draws `count_each` elements from each span of four, with replacement."""

    count_each: int

    repeats_elements = True

    def span_length(self):
        return 4

    def output_count(self, length):
        return self.count_each

    def input_offsets(self, offsets, lengths, spans, pass_):
        salts = mix_all(mix_any(self.salt, pass_.order), spans)
        return (mix_all(salts, offsets) >> 1).astype(int) % lengths


@operator
class ToySort(SelectingByValue):
    """Sorts each five numbers."""

    def measure(self, value):
        return int(value)

    def grouper(self, pass_, skip):
        return _Sorter()


class _Sorter(InOrder):
    saved = ("measures",)

    def __init__(self):
        super().__init__()
        self.measures = []

    def add(self, row, measure):
        self.rows.append(row)
        self.measures.append(measure)
        return self.finish() if len(self.rows) == 5 else []

    def finish(self):
        pairs = sorted(zip(self.measures, self.rows, strict=True), key=lambda pair: pair[0])
        self.rows, self.measures = [], []
        return [([row], 0) for _, row in pairs]
