"""Operators that turn each input into any number of elements."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import field
from itertools import count, islice
from typing import Any

import numpy as np

from feedline_protocol import tensors
from feedline_protocol.collate import as_array
from feedline_protocol.columns import Columns, Values, stacks_back
from feedline_protocol.errors import PipelineError
from feedline_protocol.failure import ELEMENT_ERRORS, Failure
from feedline_protocol.hashing import Indices, Pass, mix, mix_all
from feedline_protocol.kinds import Expanding
from feedline_protocol.operators.mapping import replace_component, run_batched
from feedline_protocol.operators.tuning import runtime_for
from feedline_protocol.plan import DERIVED, INFINITE, UNKNOWN, HasPlan, Node, Seeded, operator, sketch_of
from feedline_protocol.ragged import Ragged
from feedline_protocol.runtime import Item, Items, Runtime
from feedline_protocol.sketch import REAL_EXAMPLES, Sketch, private_copy, try_each
from feedline_protocol.specs import ANYTHING, TensorSpec, common_spec, conform
from feedline_protocol.structure import call, leaves, map_leaves


@operator
class Filter(Expanding):
    vectorized: bool = field(default=False, metadata=DERIVED)

    calls_user = True
    order_blind = True
    fans_out = False

    def expand(self, runtime: Runtime, item: Item, reading: Pass) -> Iterable[Item]:
        keep = runtime.call(self, item, self._keeps, item.value)
        if type(keep) is Failure:
            return (item.holding(keep),)
        return (item,) if keep else ()

    def kept_rows(self, values: Values) -> Indices | None:
        mask = run_batched(self.user, values) if self.vectorized and isinstance(values, Columns) else None
        if (
            mask
            and isinstance(mask.arrays, np.ndarray)
            and (mask.arrays.dtype, mask.arrays.ndim) == (bool, 1)
        ):
            return np.flatnonzero(mask.arrays)
        rows = list(values)
        if Failure in (kinds := set(map(type, rows))):
            return None
        keeps = self._keeps if tuple in kinds else self.user
        try:
            return np.array([row for row, value in enumerate(rows) if keeps(value)], np.int64)
        except ELEMENT_ERRORS:
            return None

    def _keeps(self, value: Any) -> bool:
        return bool(call(self.user, value))

    def count(self) -> int:
        return UNKNOWN


@operator
class FlatMap(Expanding, Seeded):
    """The payload makes a dataset of each input. It runs in place, with the input's key as its epoch."""

    calls_user = True
    order_blind = True

    def expand(self, runtime: Runtime, item: Item, reading: Pass) -> Iterator[Item]:
        plan = runtime.call(self, item, self._inner_plan, item.value)
        if type(plan) is Failure:
            yield item.holding(plan)
            return
        inner = runtime_for(plan)
        inner.nest_in(runtime, self, item)
        for found in plan.iterate(inner, Pass(item.key, item.key)):
            yield Item(found.value, found.key, item.source, item.record)

    def _inner_plan(self, value: Any) -> Node:
        dataset = call(self.user, value)
        if not isinstance(dataset, HasPlan):
            raise TypeError(
                f"the function must return a Dataset, not {type(dataset).__name__}. "
                "Wrap a list in Dataset.from_sequence, or an array in Dataset.from_tensor_slices."
            )
        return dataset._bound(fallback_seed=self.salt)

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        sketches, errors = try_each(lambda value: sketch_of(self._inner_plan(value)), inputs[0].samples())
        if errors and not sketches:
            raise PipelineError(f"cannot infer the spec after {self.label}: {errors[0]!r}") from errors[0]
        specs = [sketch.spec for sketch in sketches if sketch.spec != ANYTHING]
        examples = [example for sketch in sketches for example in sketch.examples[:2]]
        return Sketch(common_spec(specs) if specs else ANYTHING, examples[:REAL_EXAMPLES])


@operator
class Interleave(FlatMap):
    cycle_length: int
    block_length: int

    @property
    def sequential(self) -> bool:
        return False

    def iterate(self, runtime: Runtime, reading: Pass) -> Iterator[Item]:
        inputs = self.input.iterate(runtime, reading)
        cycle: list[Iterator[Item] | None] = [None] * self.cycle_length
        more_inputs = True
        while more_inputs or any(cycle):
            for slot in range(self.cycle_length):
                if cycle[slot] is None and more_inputs:
                    item = next(inputs, None)
                    more_inputs = item is not None
                    cycle[slot] = item and self.expand(runtime, item, reading)
                given = 0
                for found in islice(cycle[slot] or (), self.block_length):
                    given += 1
                    yield found
                if given < self.block_length:
                    cycle[slot] = None


@operator
class Unbatch(Expanding):
    rows_each: int | None = None  # where that is certain

    order_blind = True

    def expand(self, runtime: Runtime, item: Item, reading: Pass) -> Iterable[Item | Items]:
        rows = runtime.call(self, item, _rows_of, item.value)
        if type(rows) is Failure:
            return (item.holding(rows),)
        return (
            Items(
                rows, mix_all(item.key, np.arange(len(rows))), item.source, np.full(len(rows), item.record)
            ),
        )

    def count(self) -> int:
        total = self.input.cardinality
        if self.rows_each is None or total == UNKNOWN:
            return UNKNOWN
        return INFINITE if total == INFINITE and self.rows_each else total * self.rows_each

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        def row_spec(spec: Any) -> Any:
            return (
                TensorSpec(spec.shape and spec.shape[1:], spec.dtype)
                if isinstance(spec, TensorSpec)
                else spec
            )

        batches, _ = try_each(_rows_of, inputs[0].examples)
        examples = [row for rows in batches for row in islice(rows, 2)][:REAL_EXAMPLES]
        return Sketch(map_leaves(row_spec, inputs[0].spec), examples, first_dimension(inputs[0].spec))


def first_dimension(spec: Any) -> int | None:
    sizes = (leaf.shape[0] for leaf in leaves(spec) if isinstance(leaf, TensorSpec) and leaf.shape)
    return next((size for size in sizes if size is not None), None)


def _rows_of(batch: Any) -> Columns | list[Any]:
    arrays = map_leaves(
        lambda leaf: leaf if type(leaf) is Ragged or tensors.is_tensor(leaf) else as_array(leaf), batch
    )
    shapes = [(len(leaf),) if type(leaf) is Ragged else tuple(leaf.shape) for leaf in leaves(arrays)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"every leaf must be an array with the same first dimension, but the shapes are {shapes!r:.200}"
        )
    columns = Columns(shapes[0][0], arrays)
    return columns if all(map(stacks_back, leaves(arrays))) else list(columns)


@operator
class MapLists(Expanding):
    """A map whose function takes a list. Its input is `Lists`; the payload is as `Map`'s."""

    component: int | str | None = None

    calls_user = True
    order_blind = True
    fans_out = False

    def expand(self, runtime: Runtime, item: Item, reading: Pass) -> Iterable[Item]:
        sound = [member for member in item.value if type(member.value) is not Failure]
        results = self._try(runtime, sound) if sound else []
        if type(results) is Failure:  # one at a time, so that only the culprit fails
            alone = [self._try(runtime, [member]) for member in sound] if len(sound) > 1 else [results]
            culprit_found = any(type(one) is Failure for one in alone)
            results = [one if type(one) is Failure else one[0] if culprit_found else results for one in alone]
        made = iter(results)
        return [
            member if type(member.value) is Failure else member.holding(next(made)) for member in item.value
        ]

    def _try(self, runtime: Runtime, members: list[Item]) -> Any:
        call_key = Item(None, mix(members[0].key, len(members)), members[0].source, members[0].record)
        return runtime.call(self, call_key, self._apply, [member.value for member in members])

    def _apply(self, values: list[Any]) -> list[Any]:
        fn, signature = self.user
        given = fn(values[:] if self.component is None else [value[self.component] for value in values])
        results = list(given)
        if isinstance(given, Mapping):  # a tokeniser's dict of lists
            results = [dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)]
        if len(results) != len(values):
            raise ValueError(
                f"the function must return one result for each of its {len(values)} inputs, not {len(results)}"
            )
        if self.component is not None:
            pairs = zip(values, results, strict=True)
            results = [
                replace_component(value, self.component, lambda _, new=new: new) for value, new in pairs
            ]
        return results if signature is None else [conform(result, signature) for result in results]

    def count(self) -> int:
        return self.input.input.cardinality

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        if (signature := self.user[1]) is not None:
            return Sketch(signature)
        return inputs[0].through(lambda value: self._apply([value])[0], self.label)


@operator
class Generate(Expanding):
    """The payload is a generator function, its arguments and its signature. The input has one element."""

    calls_user = True
    may_block = True

    def expand(self, runtime: Runtime, item: Item, reading: Pass) -> Iterator[Item]:
        values = self._values()
        for index in count():
            found = Item(None, mix(item.key, index), self.id, index)
            found.value = runtime.call(self, found, next, values, _END)
            if found.value is _END:
                return
            ended = type(found.value) is Failure
            if self.user[2] is not None:
                found.value = runtime.call(self, found, conform, found.value, self.user[2])
            yield found
            if ended:
                return

    def _values(self) -> Iterator[Any]:
        fn, arguments, _ = self.user
        # A generator may refill one array again and again.
        yield from map(private_copy, fn(*arguments))

    def chain(self) -> str:
        return self.short_label

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        if (signature := self.user[2]) is not None:
            return Sketch(signature)
        values = self._values()
        return Sketch.of(try_each(lambda _: next(values), range(REAL_EXAMPLES))[0])


_END = object()
