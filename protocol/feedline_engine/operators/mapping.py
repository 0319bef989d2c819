"""Operators that call a function on each element, or on lists of elements."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import field
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from feedline_engine.kinds import Elementwise, Expanding
from feedline_engine.plan import NO_EFFECT, Seeded, operator
from feedline_engine.runtime import Item, Runtime
from feedline_engine.spec_inference import InferredSpec
from feedline_protocol.elements.columns import Columns, Values, as_columns, stacks_back
from feedline_protocol.elements.copying import private_copy
from feedline_protocol.elements.specs import TensorSpec, conform
from feedline_protocol.elements.structure import (
    call,
    is_nested,
    leaves,
    map_leaves,
    outline,
    parts_of,
    rebuild,
)
from feedline_protocol.failure import Failure
from feedline_protocol.hashing import Pass, mix


@operator
class Map(Elementwise):
    """The payload is the function, and its declared output signature or None."""

    component: int | str | None = None
    #: Whether the function's `batched` method may run on many elements at once.
    vectorized: bool = field(default=False, metadata=NO_EFFECT)
    #: Whether its results go straight to `batch`, so that the function's `into_batch` may be called in its place.
    feeds_batch: bool = field(default=False, metadata=NO_EFFECT)
    #: Whether the function's `many` method may be called on a slice of elements.
    takes_many: bool = field(default=False, metadata=NO_EFFECT)

    calls_user = True

    def note(self) -> str:
        fn = self.user[0]
        if type(fn).__module__.startswith("feedline.") and hasattr(fn, "note"):
            return str(fn.note())
        return super().note()

    def apply(self, value: Any, key: int, number: int) -> Any:
        fn, signature = self.user
        fn = fn.into_batch if self.feeds_batch else fn
        extra = self.extra_arguments(key)
        if self.component is None:
            result = call(fn, value, *extra)
        else:
            result = replace_component(value, self.component, fn, *extra)
        return result if signature is None else conform(result, signature)

    def extra_arguments(self, key: int) -> tuple[Any, ...]:
        return ()

    def plain_function(self, kinds: set[type]) -> Callable[[Any], Any] | None:
        fn, signature = self.user
        if self.component is None and signature is None and tuple not in kinds and not self.feeds_batch:
            return fn  # type: ignore[no-any-return]
        return lambda value: self.apply(value, 0, 0)

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        if (signature := self.user[1]) is not None:
            return InferredSpec(signature)
        keys = count()
        return inputs[0].through(lambda value: self.apply(value, next(keys), 0), self.label)

    def apply_to_all(self, values: Values) -> Columns | None:
        columns = as_columns(values) if self.vectorized else None
        return columns and run_batched(self.user[0], columns, self.on_arrays)

    def apply_to_many(self, values: list[Any], keys: Callable[[], list[int]]) -> list[Any] | None:
        if not self.takes_many or len(values) < 2:
            return None
        images: list[Any] = []
        try:
            for value in values:
                self.on_arrays(lambda image: images.append(image), value)
            extras = [next(iter(self.extra_arguments(key)), None) for key in keys()]
            if (results := self.user[0].many(images, extras, self.feeds_batch)) is None:
                return None
        except Exception:  # The caller goes one element at a time, to find the one that fails.
            return None
        made = iter(results)
        return [self.on_arrays(lambda _: next(made), value) for value in values]

    def on_arrays(self, fn: Callable[..., Any], arrays: Any) -> Any:
        return call(fn, arrays) if self.component is None else replace_component(arrays, self.component, fn)


def run_batched(op: Any, columns: Columns, apply: Callable[..., Any] = call) -> Columns | None:
    """Run an op on whole columns. On None, the caller goes one element at a time, to find any that fails."""

    def batched(*arguments: Any) -> Any:
        if (result := op.batched(*arguments)) is NotImplemented:
            raise NotImplementedError
        return result

    try:
        arrays = apply(batched, columns.arrays)
    except Exception:
        return None
    return Columns(len(columns), arrays) if all(map(stacks_back, leaves(arrays))) else None


def replace_component(value: Any, component: int | str, fn: Callable[..., Any], *extra: Any) -> Any:
    if isinstance(value, tuple) and component in (names := getattr(value, "_fields", ())):
        component = names.index(component)
    if isinstance(value, Mapping):
        exists = component in value
    else:
        exists = is_nested(value) and component in range(-len(value), len(value))
    if not exists:
        raise LookupError(f"there is no component {component!r} in {outline(value)}")
    parts = dict(value) if isinstance(value, Mapping) else list(value)
    parts[component] = fn(parts[component], *extra)  # type: ignore[index]
    return rebuild(value, parts_of(parts))


@operator
class MapLeaves(Map):
    def apply(self, value: Any, key: int, number: int) -> Any:
        return map_leaves(self.user[0], value)

    def plain_function(self, kinds: set[type]) -> Callable[[Any], Any]:
        return partial(map_leaves, self.user[0])

    def on_arrays(self, fn: Callable[..., Any], arrays: Any) -> Any:
        return map_leaves(fn, arrays)


@operator
class RandomMap(Map, Seeded):
    def extra_arguments(self, key: int) -> tuple[Any, ...]:
        return (np.random.Generator(np.random.PCG64(mix(self.salt, key))),)

    def plain_function(self, kinds: set[type]) -> None:
        return None


@operator
class Enumerate(Elementwise):
    start: int

    numbered = True
    accepts_any_order = False

    def apply(self, value: Any, key: int, number: int) -> Any:
        return np.int64(self.start + number), value

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        examples = [self.apply(value, 0, number) for number, value in enumerate(inputs[0].examples)]
        return InferredSpec((TensorSpec((), np.int64), inputs[0].spec), examples)


@operator
class RandomNumbers(Elementwise, Seeded):
    """Makes a random 32-bit number for each number of its input."""

    rerandomize: bool

    def apply(self, value: Any, key: int, number: int) -> Any:
        return np.int64(mix(self.salt, key if self.rerandomize else int(value)) >> 32)


@operator
class Scan(Elementwise):
    """The payload is the first state, and the function. An element that fails leaves the state as it was."""

    calls_user = True
    numbered = True
    sequential = True
    accepts_any_order = False

    def process(self, runtime: Runtime, item: Item, number: int) -> Any:
        if number == 0:
            runtime.states[self.id] = deepcopy(self.user[0])
            if runtime.caller:
                runtime.caller.start_series(self, item.key)
        return runtime.call(self, item, self._step, runtime.states, item.value)

    def _step(self, states: dict[int, Any], value: Any) -> Any:
        result = self.user[1](states[self.id], value)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"the function must return (new state, element), not {outline(result)}")
        states[self.id] = result[0]
        return private_copy(result[1])  # The element may be the state, which the next step may write to.

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        states = {self.id: deepcopy(self.user[0])}
        return inputs[0].through(lambda value: self._step(states, value), self.label)


@operator
class MapLists(Expanding):
    """A map whose function takes a list. Its input is `Lists`; the payload is as `Map`'s."""

    component: int | str | None = None

    calls_user = True
    accepts_any_order = True
    fans_out = False

    def expand(self, runtime: Runtime, item: Item, pass_: Pass) -> Iterable[Item]:
        good = [member for member in item.value if type(member.value) is not Failure]
        results: Any = self._try(runtime, good) if good else []
        if type(results) is Failure:  # Try each alone, so that only the bad element fails.
            alone = [self._try(runtime, [member]) for member in good] if len(good) > 1 else [results]
            if any(type(one) is Failure for one in alone):
                results = [one if isinstance(one, Failure) else one[0] for one in alone]
            else:
                results = [results] * len(alone)
        made = iter(results)
        return [each if type(each.value) is Failure else each.holding(next(made)) for each in item.value]

    def _try(self, runtime: Runtime, members: list[Item]) -> Any:
        call_key = Item(None, mix(members[0].key, len(members)), members[0].source, members[0].record)
        return runtime.call(self, call_key, self._apply, [member.value for member in members])

    def _apply(self, values: list[Any]) -> list[Any]:
        fn, signature = self.user
        given = fn(values[:] if self.component is None else [value[self.component] for value in values])
        results = _results_in(given, len(values))
        if self.component is not None:
            pairs = zip(values, results, strict=True)
            results = [replace_component(old, self.component, lambda _, new=new: new) for old, new in pairs]
        return results if signature is None else [conform(result, signature) for result in results]

    def count(self) -> int:
        return self.input.input.cardinality

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        if (signature := self.user[1]) is not None:
            return InferredSpec(signature)
        return inputs[0].through(lambda value: self._apply([value])[0], self.label)


def _results_in(given: Any, wanted: int) -> list[Any]:
    if isinstance(given, Mapping | tuple) and given:  # A tokeniser, for example, returns a dict of lists.
        columns = [_results_in(column, wanted) for column in parts_of(given)]
        return [rebuild(given, row) for row in zip(*columns, strict=True)]
    if isinstance(given, str | bytes) or not np.iterable(given):
        raise TypeError(f"the function must return a list, or a dict or tuple of lists, not {outline(given)}")
    if len(results := list(given)) != wanted:
        raise ValueError(
            f"the function must return one result for each of its {wanted} inputs, not {len(results)}"
        )
    return results
