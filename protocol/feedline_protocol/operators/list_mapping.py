"""Calling a function on lists of elements, as tokenisers want."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from feedline_protocol.failure import Failure
from feedline_protocol.hashing import Pass, mix
from feedline_protocol.kinds import Expanding
from feedline_protocol.operators.mapping import replace_component
from feedline_protocol.plan import operator
from feedline_protocol.runtime import Item, Runtime
from feedline_protocol.sketch import Sketch
from feedline_protocol.specs import conform
from feedline_protocol.structure import outline, parts_of, rebuild


@operator
class MapLists(Expanding):
    """A map whose function takes a list. Its input is `Lists`; the payload is as `Map`'s."""

    component: int | str | None = None

    calls_user = True
    order_blind = True
    fans_out = False

    def expand(self, runtime: Runtime, item: Item, reading: Pass) -> Iterable[Item]:
        sound = [member for member in item.value if type(member.value) is not Failure]
        results: Any = self._try(runtime, sound) if sound else []
        if type(results) is Failure:  # one at a time, so that only the culprit fails
            alone = [self._try(runtime, [member]) for member in sound] if len(sound) > 1 else [results]
            culprit_found = any(type(one) is Failure for one in alone)
            results = [
                one if isinstance(one, Failure) else one[0] if culprit_found else results for one in alone
            ]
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
        results = _results_in(given, len(values))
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


def _results_in(given: Any, wanted: int) -> list[Any]:
    if isinstance(given, Mapping | tuple) and given:  # such as a tokeniser's dict of lists
        columns = [_results_in(column, wanted) for column in parts_of(given)]
        return [rebuild(given, row) for row in zip(*columns, strict=True)]
    if isinstance(given, str | bytes) or not np.iterable(given):
        raise TypeError(f"the function must return a list, or a dict or tuple of lists, not {outline(given)}")
    if len(results := list(given)) != wanted:
        raise ValueError(
            f"the function must return one result for each of its {wanted} inputs, not {len(results)}"
        )
    return results
