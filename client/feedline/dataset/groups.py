"""Methods that gather elements into groups."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from feedline import checks
from feedline.dataset.base import has_certain_spec
from feedline.dataset.elements import ElementMethods
from feedline.dataset.starts import StartMethods
from feedline.debug import runs_in_place
from feedline_engine.operators.batching import Batch, CustomBatch, Rebatch
from feedline_engine.operators.bucketing import BatchInTurn, GroupByKey
from feedline_engine.operators.unbatching import Unbatch, first_dimension
from feedline_engine.operators.windowing import Window
from feedline_engine.plan import Payload
from feedline_engine.runtime import is_inside_pipeline
from feedline_protocol.errors import PipelineError


class GroupMethods(StartMethods, ElementMethods):
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Self:
        """Stack consecutive elements leaf by leaf, or pass each list of them to `collate_fn`."""
        if deterministic is not None and num_parallel_calls is None:
            if not runs_in_place():
                warnings.warn(
                    "batch's `deterministic` has no effect without `num_parallel_calls`.", stacklevel=2
                )
            deterministic = None
        fields = batch_fields("batch", batch_size, drop_remainder)
        fields |= checks.parallelism(num_parallel_calls, deterministic, "batch")
        if collate_fn is None:
            return self._then(Batch, f"batch({batch_size})", name, **fields)
        payload = Payload(checks.function(collate_fn, "batch's collate_fn"))
        title = f"batch({batch_size}, {checks.function_name(collate_fn)})"
        return self._then(CustomBatch, title, name, payload=payload, **fields)

    def unbatch(self, name: str | None = None) -> Self:
        """Split each element along its first axis."""
        certain = not is_inside_pipeline() and has_certain_spec(self._plan)
        return self._then(
            Unbatch, "unbatch", name, rows_each=first_dimension(self.element_spec) if certain else None
        )

    def rebatch(
        self, batch_size: int | Sequence[int], drop_remainder: bool = False, name: str | None = None
    ) -> Self:
        """Batch the rows of batches anew. A list of sizes is used in turn."""
        rows, title = self.unbatch(name), f"rebatch({batch_size})"
        if not np.iterable(batch_size):
            return rows._then(Rebatch, title, name, **batch_fields("rebatch", batch_size, drop_remainder))
        if not (sizes := checks.integers(batch_size, "rebatch's batch_size", 1)):
            raise PipelineError("rebatch's list of sizes is empty.")
        if len(set(sizes)) == 1:
            return rows._then(Rebatch, title, name, **batch_fields("rebatch", sizes[0], drop_remainder))
        return rows._then(
            BatchInTurn,
            title,
            name,
            sizes=sizes,
            drop_remainder=checks.flag(drop_remainder, "drop_remainder"),
        )

    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Self:
        """Datasets of up to `size` elements, `stride` apart, starting every `shift`. Each owns its elements.

        A tuple or dict gives a tuple or dict of datasets.
        """
        return self._then(
            Window,
            f"window({size})",
            name,
            payload=Payload(type(self)._window),
            size=checks.integer(size, "window's size", 1),
            shift=checks.integer(size if shift is None else shift, "window's shift", 1),
            stride=checks.integer(stride, "window's stride", 1),
            drop_remainder=checks.flag(drop_remainder, "window's drop_remainder"),
        )

    def group_by_window(
        self,
        key_func: Callable[..., Any],
        reduce_func: Callable[[Any, Any], Any],
        window_size: int | None = None,
        window_size_func: Callable[[Any], Any] | None = None,
        name: str | None = None,
    ) -> Self:
        """Gather elements by key, and yield those of the dataset `reduce_func(key, window)` as each window fills."""
        if (window_size is None) == (window_size_func is None):
            raise PipelineError("group_by_window takes either window_size or window_size_func.")
        size = None if window_size is None else checks.integer(window_size, "window_size", 1)
        size_func = (
            None if window_size_func is None else checks.function(window_size_func, "window_size_func")
        )
        payload = Payload((checks.function(key_func, "key_func"), size_func, type(self)._window))
        return self._then(GroupByKey, "group_by_window", name, payload=payload, size=size).flat_map(
            reduce_func, name
        )


def batch_fields(where: str, size: Any, drop_remainder: Any) -> dict[str, Any]:
    return {
        "size": checks.integer(size, f"{where}'s batch_size", 1),
        "drop_remainder": checks.flag(drop_remainder, f"{where}'s drop_remainder"),
    }
