"""Refusing a distributed epoch that has no step once its remainder is dropped."""

from collections.abc import Iterator
from typing import Any

from feedline.feed import Feed
from feedline_engine.operators.batching import Batch
from feedline_engine.operators.ordering import Repeat, Slice
from feedline_engine.operators.trainers import Distribute, distribution_of
from feedline_engine.plan import Node
from feedline_protocol.errors import PipelineError


def check_steps(plan: Node) -> None:
    """For a plan whose ranks are settled. It can judge only the lengths that are known."""
    for node in _from_distribute_on(plan):
        if node.cardinality == 0 and (total := node.input.cardinality) > 0:
            if isinstance(node, Distribute):
                raise node.too_few(total)
            if isinstance(node, Batch):
                raise _no_full_batch(node)


def dropping_batch(plan: Node) -> Batch | None:
    """Return the batching after `distribute` that would be to blame for an epoch with no step, if there is one."""
    nodes = _from_distribute_on(plan)
    if any(isinstance(node, Slice | Repeat) and node.cardinality == 0 for node in nodes):
        return None
    return next((node for node in nodes if isinstance(node, Batch) and node.drop_remainder), None)


def _from_distribute_on(plan: Node) -> list[Node]:
    return list(plan.walk())[distribute.extent - 1 :] if (distribute := distribution_of(plan)) else []


def _no_full_batch(batch: Batch) -> PipelineError:
    return PipelineError(
        f"{batch.label} drops its remainder, and each rank has fewer than {batch.size:,} elements, so the epoch "
        "has no step. Use a smaller batch or fewer ranks, or drop_remainder=False."
    )


class NeverEmpty:
    """A feed that raises if it ends before its first element."""

    def __init__(self, feed: Feed, batch: Batch) -> None:
        self._feed, self._batch, self.progress_events = feed, batch, feed.progress_events
        self._may_end = False

    @property
    def intact(self) -> bool:
        return self._feed.intact

    def next_run(self) -> tuple[int, Iterator[Any]] | None:
        if (run := self._feed.next_run()) is None and not self._may_end:
            raise _no_full_batch(self._batch)
        self._may_end = True
        return run

    def facts(self) -> dict[str, Any]:
        return self._feed.facts()

    def interrupt(self) -> None:
        self._may_end = True
        self._feed.interrupt()

    def close(self) -> None:
        self._feed.close()
