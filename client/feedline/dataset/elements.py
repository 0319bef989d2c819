"""Methods that act on each element."""

from collections.abc import Callable
from typing import Any, Self

from feedline import checks
from feedline.dataset.base import DatasetBase
from feedline_protocol.operators.mapping import Map, RandomMap
from feedline_protocol.plan import Payload


class ElementMethods(DatasetBase):
    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        component: int | str | None = None,
        output_signature: Any = None,
        name: str | None = None,
    ) -> Self:
        """Call a function on each element, or on one `component` of it. A tuple is unpacked.

        By default it runs in every worker, one call at a time in each. AUTOTUNE also allows threads,
        a number is the most calls at once, and 1 means one process that sees every input in order.
        """
        fields = _map_fields("map", map_func, num_parallel_calls, deterministic, component, output_signature)
        return self._then(Map, f"map({checks.function_name(map_func)})", name, **fields)

    def random_map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        component: int | str | None = None,
        seed: int | None = None,
        output_signature: Any = None,
        name: str | None = None,
    ) -> Self:
        """Like `map`, but call `map_func(element, rng)` with a numpy Generator.

        Its draws are fixed by the seed, the epoch and the element, never by the worker that runs it.
        """
        where = "random_map"
        fields = _map_fields(where, map_func, num_parallel_calls, deterministic, component, output_signature)
        title = f"random_map({checks.function_name(map_func)})"
        return self._then(RandomMap, title, name, seed=checks.seed(seed, "random_map's seed"), **fields)


def _map_fields(
    where: str, fn: Any, calls: Any, deterministic: Any, component: Any, signature: Any
) -> dict[str, Any]:
    if component is not None and not isinstance(component, str):
        component = checks.integer(component, f"{where}'s component")
    checked = checks.function(fn, f"{where}'s argument"), checks.signature(signature, "output_signature")
    return checks.parallelism(calls, deterministic, where) | {
        "payload": Payload(checked),
        "component": component,
    }
