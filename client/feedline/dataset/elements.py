"""Methods that act on each element."""

from collections.abc import Callable
from typing import Any, Self

from feedline import checks
from feedline.dataset.base import DatasetBase
from feedline_engine.operators.batching import Lists
from feedline_engine.operators.expanding import FlatMap, Interleave
from feedline_engine.operators.mapping import Enumerate, Map, MapLeaves, MapLists, RandomMap, Scan
from feedline_engine.plan import AUTOTUNE, Payload

_CYCLE_LENGTH = 16  # not the number of cores, as in tf.data: the order must not depend on the machine
_LONGEST_CYCLE = 1 << 16


class ElementMethods(DatasetBase):
    @checks.alias("fn", "map_func")
    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        component: int | str | None = None,
        batch_size: int | None = None,
        output_signature: Any = None,
    ) -> Self:
        """Call a function on each element, or on one `component` of it. A tuple is unpacked.

        By default it runs in every worker, one call at a time in each. AUTOTUNE also allows threads,
        a number is the most calls at once, and 1 means one process that sees every input in order.
        With `batch_size` it gets lists of that many, and returns a list, or a dict or tuple of lists.
        """
        fields = _map_fields("map", map_func, num_parallel_calls, deterministic, component, output_signature)
        title = f"map({checks.function_name(map_func)})"
        if batch_size is None:
            return self._then(Map, title, name, **fields)
        size = checks.integer(batch_size, "map's batch_size", 1)
        return self._then(Lists, title, name, size=size)._then(MapLists, title, name, **fields)

    def map_one_component(self, index: int | str, fn: Callable[..., Any], name: str | None = None) -> Self:
        """Replace one component of each element by `fn` of it."""
        return self.map(fn, component=index, name=name)

    def map_all_components(self, fn: Callable[..., Any], name: str | None = None) -> Self:
        """Replace every leaf of each element by `fn` of it."""
        payload = Payload((checks.function(fn, "map_all_components' argument"), None))
        return self._then(MapLeaves, f"map_all_components({checks.function_name(fn)})", name, payload=payload)

    def random_map(
        self,
        fn: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        component: int | str | None = None,
        seed: int | None = None,
        output_signature: Any = None,
        name: str | None = None,
    ) -> Self:
        """Like `map`, but call `fn(element, rng)` with a numpy Generator.

        Its draws are fixed by the seed, the epoch and the element, never by the worker that runs it.
        """
        where = "random_map"
        fields = _map_fields(where, fn, num_parallel_calls, deterministic, component, output_signature)
        title = f"random_map({checks.function_name(fn)})"
        return self._then(RandomMap, title, name, seed=checks.seed(seed, "random_map's seed"), **fields)

    @checks.alias("fn", "map_func")
    def flat_map(self, map_func: Callable[..., Any], name: str | None = None) -> Self:
        """The elements of the dataset that `map_func` makes of each element."""
        payload = Payload(checks.function(map_func, "flat_map's argument"))
        return self._then(
            FlatMap, f"flat_map({checks.function_name(map_func)})", name, payload=payload, drawn=0
        )

    @checks.alias("fn", "map_func")
    def interleave(
        self,
        map_func: Callable[..., Any],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> Self:
        """Like `flat_map`, but take `block_length` elements in turn from each of `cycle_length` datasets."""
        cycle = _CYCLE_LENGTH if cycle_length in (None, AUTOTUNE) else cycle_length
        return self._then(
            Interleave,
            f"interleave({checks.function_name(map_func)})",
            name,
            payload=Payload(checks.function(map_func, "interleave's argument")),
            cycle_length=checks.integer(cycle, "interleave's cycle_length", 1, _LONGEST_CYCLE),
            block_length=checks.integer(
                1 if block_length is None else block_length, "interleave's block_length", 1
            ),
            drawn=0,
            **checks.parallelism(num_parallel_calls, deterministic, "interleave"),
        )

    def scan(self, initial_state: Any, scan_func: Callable[[Any, Any], Any], name: str | None = None) -> Self:
        """Carry a state along: `scan_func(state, element)` returns the next state and an element."""
        payload = Payload((initial_state, checks.function(scan_func, "scan_func")))
        return self._then(Scan, f"scan({checks.function_name(scan_func)})", name, payload=payload)

    def enumerate(self, start: int = 0, name: str | None = None) -> Self:
        """Yield (number, element)."""
        return self._then(Enumerate, "enumerate", name, start=checks.integer(start, "enumerate's start"))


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
