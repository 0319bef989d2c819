"""Methods that choose and reorder elements."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from feedline import checks
from feedline.compile.slices import note_slice
from feedline.dataset import splits
from feedline.dataset.base import DatasetBase
from feedline_engine.operators.expanding import Filter
from feedline_engine.operators.ordering import FixedShuffle, Repeat, Sample, Shuffle, Slice
from feedline_engine.plan import INFINITE, UNKNOWN, Node, Payload
from feedline_protocol.errors import PipelineError


class OrderMethods(DatasetBase):
    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
    ) -> Self:
        """Visit each element once, in an order fixed by the seed and the epoch.

        Without `buffer_size` the whole dataset is permuted, which needs no memory if it is indexed.
        """
        # tf.data's idiom for a whole shuffle is shuffle(ds.cardinality()).
        whole = buffer_size is None or buffer_size == UNKNOWN
        if whole and self._plan.cardinality == INFINITE:
            raise PipelineError(
                "shuffle() cannot permute an endless dataset. Shuffle before repeat(), or give a buffer_size."
            )
        size = None if whole else checks.integer(buffer_size, "shuffle's buffer_size", 1)
        again = reshuffle_each_iteration is None or checks.flag(
            reshuffle_each_iteration, "reshuffle_each_iteration"
        )
        fields = {"buffer_size": size, "seed": checks.seed(seed, "shuffle's seed"), "reshuffle": again}
        return self._then(Shuffle, f"shuffle({size or ''})", name, **fields)

    def shard(self, num_shards: int, index: int, name: str | None = None) -> Self:
        """Keep elements `index`, `index + num_shards`, ..."""
        step = checks.integer(num_shards, "shard's num_shards", 1)
        start = checks.integer(index, "shard's index", 0, step - 1)
        return self._slice(f"shard({step}, {start})", name, start=start, step=step)

    def skip(self, count: int, name: str | None = None) -> Self:
        """Drop the first `count` elements, or with -1 all."""
        start = checks.integer(count, "skip's count", -1)
        return self._slice(f"skip({start})", name, start=max(start, 0), stop=0 if start < 0 else None)

    def take(self, count: int, name: str | None = None) -> Self:
        """Keep the first `count` elements, or with -1 all."""
        stop = checks.integer(count, "take's count", -1)
        return self._slice(f"take({stop})", name, stop=None if stop < 0 else stop)

    def _slice(self, title: str, name: str | None, **fields: Any) -> Self:
        sliced = self._then(Slice, title, name, **fields)
        note_slice(sliced._plan)
        return sliced

    def split(
        self,
        sizes: Sequence[int | float],
        seed: int | None = 0,
        key: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> tuple[Self, ...]:
        """Divide the elements at random into parts that stay the same in every epoch and process.

        A shuffle before it still reshuffles each part.

        Args:
            sizes: Fractions that add up to 1, or counts that add up to the length.
            seed: Chooses the division. None is 0, since another run must get the same parts.
            key: A function from an element to text, a number or a tuple of them. A hash of that then chooses
                the part, so equal keys stay together and no length is needed. The sizes are met only on average.
            name: What errors and statistics call this operator.

        Returns:
            A dataset for each size.
        """
        shares, salt = splits.checked_sizes(sizes), checks.seed(seed, "split's seed") or 0
        if key is not None:
            test = partial(
                splits.has_key_in,
                checks.function(key, "split's key"),
                splits.key_seed(self._plan, salt),
            )
            return tuple(
                self._then(Filter, f"split[{number}]", name, payload=Payload(partial(test, *bounds)))
                for number, bounds in enumerate(splits.hash_bounds(shares))
            )
        order = self._then(FixedShuffle, "split", name, order_seed=salt)._plan
        total = self.cardinality()

        def choose(number: int, start: int, stop: int, plan: Node) -> Node:
            mixed = replace(order, inputs=(plan,), length=total)  # type: ignore[call-arg]
            return Slice(inputs=(mixed,), title=f"part {number}", site=order.site, start=start, stop=stop)

        return tuple(
            self._with_plan(splits.with_part(self._plan, salt, partial(choose, number, *bounds)))
            for number, bounds in enumerate(splits.position_bounds(shares, total))
        )

    def repeat(self, count: int | None = None, name: str | None = None) -> Self:
        """Read the dataset `count` times, or for ever. Each pass shuffles and draws anew."""
        times = -1 if count is None else checks.integer(count, "repeat's count", -1)
        return self._then(
            Repeat, f"repeat({'' if times < 0 else times})", name, times=None if times < 0 else times
        )

    def sample(
        self,
        weights: Sequence[float],
        num_samples: int | None = None,
        replacement: bool = True,
        seed: int | None = None,
        name: str | None = None,
    ) -> Self:
        """Draw elements by weight, anew each epoch. By default it draws as many as there are."""
        if (total := self.cardinality()) < 0:
            raise PipelineError("sample needs a dataset of known length, with a weight for each element.")
        shares = checks.weights(weights, "sample's weights", total)
        again = checks.flag(replacement, "sample's replacement")
        most = checks.LARGEST if again else int(np.count_nonzero(shares))
        samples = checks.integer(
            min(total, most) if num_samples is None else num_samples, "sample's num_samples", 0, most
        )
        fields = {"samples": samples, "replacement": again, "seed": checks.seed(seed, "sample's seed")}
        return self._then(Sample, f"sample({samples})", name, payload=Payload(shares), **fields)
