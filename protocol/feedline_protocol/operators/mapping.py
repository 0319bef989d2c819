"""Operators that call a function on each element."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import numpy as np

from feedline_protocol.hashing import mix
from feedline_protocol.kinds import Elementwise
from feedline_protocol.plan import Seeded, operator
from feedline_protocol.sketch import Sketch
from feedline_protocol.specs import conform
from feedline_protocol.structure import call, is_nested, outline, parts_of, rebuild


@operator
class Map(Elementwise):
    """The payload is the function, and its declared output signature or None."""

    component: int | str | None = None

    calls_user = True

    def apply(self, value: Any, key: int, number: int) -> Any:
        fn, signature = self.user
        extra = self.extra_arguments(key)
        result = call(fn, value, *extra) if self.component is None else self._replace(value, fn, extra)
        return result if signature is None else conform(result, signature)

    def extra_arguments(self, key: int) -> tuple[Any, ...]:
        return ()

    def plain_function(self, kinds: set[type]) -> Callable[[Any], Any] | None:
        fn, signature = self.user
        if self.component is None and signature is None and tuple not in kinds:
            return fn  # type: ignore[no-any-return]
        return lambda value: self.apply(value, 0, 0)

    def sketch(self, inputs: list[Sketch]) -> Sketch:
        if (signature := self.user[1]) is not None:
            return Sketch(signature)
        keys = count()
        return inputs[0].through(lambda value: self.apply(value, next(keys), 0), self.label)

    def _replace(self, value: Any, fn: Callable[..., Any], extra: tuple[Any, ...]) -> Any:
        keys = (
            value
            if isinstance(value, Mapping)
            else range(-len(value), len(value))
            if is_nested(value)
            else ()
        )
        if self.component not in keys:
            raise LookupError(f"there is no component {self.component!r} in {outline(value)}")
        parts = dict(value) if isinstance(value, Mapping) else list(value)
        parts[self.component] = fn(parts[self.component], *extra)  # type: ignore[index]
        return rebuild(value, parts_of(parts))


@operator
class RandomMap(Map, Seeded):
    def extra_arguments(self, key: int) -> tuple[Any, ...]:
        return (np.random.Generator(np.random.PCG64(mix(self.salt, key))),)

    def plain_function(self, kinds: set[type]) -> None:
        return None
