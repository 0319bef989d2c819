"""Splitting batches into their rows."""

from itertools import islice
from typing import Any

import numpy as np

from feedline_engine.kinds import Expanding, Outputs
from feedline_engine.plan import INFINITE, UNKNOWN, operator
from feedline_engine.runtime import Item, Items, Runtime
from feedline_engine.spec_inference import REAL_EXAMPLES, InferredSpec, try_each
from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import as_array
from feedline_protocol.elements.columns import Columns, stacks_back
from feedline_protocol.elements.ragged import Ragged
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.elements.structure import is_nested, leaves, map_leaves, parts_of, with_arrays
from feedline_protocol.failure import Failure
from feedline_protocol.hashing import Pass, mix_all


@operator
class Unbatch(Expanding):
    rows_each: int | None = None  # The length of every batch, where that is certain.

    accepts_any_order = True

    def expand(self, runtime: Runtime, item: Item, pass_: Pass) -> Outputs:
        rows = runtime.call(self, item, _rows_of, item.value)
        if type(rows) is Failure:
            return (item.holding(rows),)
        keys = mix_all(item.key, np.arange(len(rows)))
        return (Items(rows, keys, item.source, np.full(len(rows), item.record)),)

    def count(self) -> int:
        total = self.input.cardinality
        if self.rows_each is None or total == UNKNOWN:
            return UNKNOWN
        return INFINITE if total == INFINITE and self.rows_each else total * self.rows_each

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        def row_spec(spec: Any) -> Any:
            if not isinstance(spec, TensorSpec):
                return spec
            return TensorSpec(spec.shape and spec.shape[1:], spec.dtype)

        spec = inputs[0].sequence_spec()
        batches, _ = try_each(_rows_of, inputs[0].examples)
        examples = [row for rows in batches for row in islice(rows, 2)][:REAL_EXAMPLES]
        return InferredSpec(map_leaves(row_spec, spec), examples, first_dimension(spec))


def first_dimension(spec: Any) -> int | None:
    sizes = (leaf.shape[0] for leaf in leaves(spec) if isinstance(leaf, TensorSpec) and leaf.shape)
    return next((size for size in sizes if size is not None), None)


def _rows_of(batch: Any) -> Columns | list[Any]:
    arrays = map_leaves(
        lambda leaf: leaf if type(leaf) is Ragged or tensors.is_any_tensor(leaf) else as_array(leaf),
        with_arrays(batch),
    )
    shapes = [(len(leaf),) if type(leaf) is Ragged else tuple(leaf.shape) for leaf in leaves(arrays)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"every leaf must be an array with the same first dimension, but the shapes are {shapes!r:.200}. "
            "For a list of whole elements, use flat_map(Dataset.from_sequence)."
        )
    columns = Columns(shapes[0][0], arrays)
    return columns if _stacks_back(arrays) else list(columns)


def _stacks_back(arrays: Any) -> bool:
    """Whether batching the rows would give `arrays` again. A list would not, since its rows become arrays."""
    if not is_nested(arrays):
        return stacks_back(arrays)
    return not isinstance(arrays, list) and all(map(_stacks_back, parts_of(arrays)))
