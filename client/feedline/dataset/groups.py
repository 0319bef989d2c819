"""Methods that gather elements into groups."""

import warnings
from collections.abc import Callable
from typing import Any, Self

from feedline import checks
from feedline.dataset.base import DatasetBase
from feedline.debug import runs_in_place
from feedline_protocol.operators.batching import Batch, CustomBatch
from feedline_protocol.plan import Payload


class GroupMethods(DatasetBase):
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


def batch_fields(where: str, size: Any, drop_remainder: Any) -> dict[str, Any]:
    return {
        "size": checks.integer(size, f"{where}'s batch_size", 1),
        "drop_remainder": checks.flag(drop_remainder, f"{where}'s drop_remainder"),
    }
