"""Dataset's methods that map, select, reorder and split elements."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from feedline import checks
from feedline.compile.slices import note_slice
from feedline.dataset import splits
from feedline.dataset.base import DatasetBase
from feedline_engine.operators.batching import Lists
from feedline_engine.operators.expanding import Filter, FlatMap, Interleave
from feedline_engine.operators.filtering import IgnoreErrors, RejectionResample, TakeWhile, Unique
from feedline_engine.operators.mapping import Enumerate, Map, MapLeaves, MapLists, RandomMap, Scan
from feedline_engine.operators.ordering import FixedShuffle, Repeat, Sample, Shuffle, SizedShuffle, Slice
from feedline_engine.plan import AUTOTUNE, INFINITE, UNKNOWN, Node, Payload
from feedline_protocol.errors import PipelineError

_CYCLE_LENGTH = 16  # tf.data takes the number of cores, but the order must not depend on the machine.
_LONGEST_CYCLE = 1 << 16


class TransformMethods(DatasetBase):
    def _calling(self, kind: type[Node], method: str, fn: Any, name: str | None, **fields: Any) -> Self:
        """Add an operator whose payload is one function of the user's."""
        payload = Payload(checks.function(fn, f"{method}'s argument"))
        return self._then(kind, f"{method}({checks.function_name(fn)})", name, payload=payload, **fields)

    # Mapping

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
        """Replace each element by what a function returns for it.

        Args:
            map_func: Takes an element, or the parts of a plain tuple. It may also be given as `fn`.
            num_parallel_calls: None runs one call at a time in each worker. `fl.AUTOTUNE` also allows threads.
                A number is the most calls at once, and 1 means one process that sees every input in order.
            deterministic: False lets results arrive in the order in which they finish.
            name: A label for errors and statistics.
            component: An index or key. The function gets and replaces only that part of the element.
            batch_size: Call the function on lists of so many. It returns a list, or a dict or tuple of lists.
            output_signature: The results' spec. Each result is cast to it, or fails.

        Examples:
            >>> print(*Dataset.from_sequence([("a", 0), ("b", 1)]).map(str.upper, component=0))
            ('A', 0) ('B', 1)
        """
        fields = _map_fields("map", map_func, num_parallel_calls, deterministic, component, output_signature)
        title = f"map({checks.function_name(map_func)})"
        if batch_size is None:
            return self._then(Map, title, name, **fields)
        size = checks.integer(batch_size, "map's batch_size", 1)
        return self._then(Lists, title, name, size=size)._then(MapLists, title, name, **fields)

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
        """Like `map`, but also give the function a numpy Generator of its own.

        Its draws are fixed by the seed, the epoch and the element, never by the worker that runs it.

        Args:
            fn: Is called as `fn(element, rng)`.
            num_parallel_calls: As in `map`.
            deterministic: As in `map`.
            component: As in `map`.
            seed: Fixes the draws, together with the epoch.
            output_signature: As in `map`.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(4).random_map(lambda x, rng: x * rng.choice([-1, 1]), seed=0))
            0 1 -2 -3
        """
        fields = _map_fields("random_map", fn, num_parallel_calls, deterministic, component, output_signature)
        title = f"random_map({checks.function_name(fn)})"
        return self._then(RandomMap, title, name, seed=checks.seed(seed, "random_map's seed"), **fields)

    def map_one_component(self, index: int | str, fn: Callable[..., Any], name: str | None = None) -> Self:
        """Replace one part of each element, as `map(fn, component=index)` does.

        Args:
            index: The part's index in a tuple, or its key in a dict.
            fn: Takes that part, and returns its replacement.
            name: A label for errors and statistics.
        """
        return self.map(fn, component=index, name=name)

    def map_all_components(self, fn: Callable[..., Any], name: str | None = None) -> Self:
        """Replace every leaf of each element, and keep the element's structure.

        Args:
            fn: Takes one leaf, and returns its replacement.
            name: A label for errors and statistics.
        """
        payload = Payload((checks.function(fn, "map_all_components' argument"), None))
        return self._then(MapLeaves, f"map_all_components({checks.function_name(fn)})", name, payload=payload)

    @checks.alias("fn", "map_func")
    def flat_map(self, map_func: Callable[..., Any], name: str | None = None) -> Self:
        """Make a dataset of each element, and yield the elements of those datasets in order.

        Args:
            map_func: Takes an element, and returns a Dataset. It may also be given as `fn`.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(1, 4).flat_map(Dataset.range))
            0 0 1 0 1 2
        """
        return self._calling(FlatMap, "flat_map", map_func, name, drawn=0)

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
        """Like `flat_map`, but keep several datasets open and take from them in turn.

        Args:
            map_func: Takes an element, and returns a Dataset, which may be endless. Also given as `fn`.
            cycle_length: How many datasets are open at once. None and `fl.AUTOTUNE` mean 16 on every machine.
            block_length: How many elements a dataset gives in its turn. None means 1.
            num_parallel_calls: As in `map`.
            deterministic: As in `map`.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(1, 4).interleave(lambda x: Dataset.counter(100 * x), 3).take(5))
            100 200 300 101 201
        """
        cycle = _CYCLE_LENGTH if cycle_length in (None, AUTOTUNE) else cycle_length
        fields = {
            "cycle_length": checks.integer(cycle, "interleave's cycle_length", 1, _LONGEST_CYCLE),
            "block_length": checks.optional_integer(block_length, "interleave's block_length", 1) or 1,
            **checks.parallelism(num_parallel_calls, deterministic, "interleave"),
        }
        return self._calling(Interleave, "interleave", map_func, name, drawn=0, **fields)

    def scan(self, initial_state: Any, scan_func: Callable[[Any, Any], Any], name: str | None = None) -> Self:
        """Map the elements in order, in one worker, and carry a state from each to the next.

        Args:
            initial_state: The state at the start of each pass.
            scan_func: Takes `(state, element)`, and returns `(next_state, result)`.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(1, 5).scan(0, lambda total, x: (total + x, total + x)))
            1 3 6 10
        """
        payload = Payload((initial_state, checks.function(scan_func, "scan_func")))
        return self._then(Scan, f"scan({checks.function_name(scan_func)})", name, payload=payload)

    def enumerate(self, start: int = 0, name: str | None = None) -> Self:
        """Yield `(number, element)` for each element.

        Args:
            start: The first element's number.
            name: A label for errors and statistics.
        """
        return self._then(Enumerate, "enumerate", name, start=checks.integer(start, "enumerate's start"))

    # Selecting by value

    def filter(self, predicate: Callable[..., Any], name: str | None = None) -> Self:
        """Keep the elements that pass a test. The test runs in every worker, and the length becomes unknown.

        Args:
            predicate: Takes an element, and returns anything with a truth value.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(6).filter(lambda x: x % 2))
            1 3 5
        """
        return self._calling(Filter, "filter", predicate, name)

    def take_while(self, predicate: Callable[..., Any], name: str | None = None) -> Self:
        """End before the first element that fails a test.

        Args:
            predicate: Takes an element, and returns anything with a truth value.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.counter().take_while(lambda x: x * x < 10))
            0 1 2 3
        """
        return self._calling(TakeWhile, "take_while", predicate, name)

    def unique(self, name: str | None = None) -> Self:
        """Drop elements that equal an earlier one. This remembers a number or a 16-byte hash for each.

        Args:
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.from_sequence("to be or not to be".split()).unique())
            to be or not
        """
        return self._then(Unique, "unique", name)

    def ignore_errors(
        self,
        log_warning: bool = False,
        limit: int | None = None,
        replace: bool = False,
        name: str | None = None,
    ) -> Self:
        """Drop the elements that failed in earlier operators, and list them in `Iterator.stats`.

        Put it before `batch`, or one failure drops a whole batch.

        Args:
            log_warning: Also log each to the `feedline` logger.
            limit: How many to drop at most. Failures past it are raised.
            replace: Put the last good element (at the start, the first) in each one's place, to keep the count.
            name: A label for errors and statistics.

        Examples:
            >>> list(Dataset.from_sequence(["1", "two", "3"]).map(int).ignore_errors())
            [1, 3]
        """
        fields = {
            "warn": checks.flag(log_warning, "log_warning"),
            "limit": checks.optional_integer(limit, "ignore_errors' limit", 0),
            "replaces": checks.flag(replace, "ignore_errors' replace"),
        }
        return self._then(IgnoreErrors, "ignore_errors", name, **fields)

    def rejection_resample(
        self,
        class_func: Callable[..., Any],
        target_dist: Sequence[float],
        initial_dist: Sequence[float] | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> Self:
        """Drop elements at random to balance their classes, and yield `(class, element)`. None is repeated.

        Args:
            class_func: Takes an element, and returns its class, a number from 0.
            target_dist: The share that each class should have.
            initial_dist: The share that each has in the input. By default it is estimated while reading.
            seed: Fixes the draws, together with the epoch.
            name: A label for errors and statistics.
        """
        target = checks.weights(target_dist, "target_dist")
        initial = None if initial_dist is None else checks.weights(initial_dist, "initial_dist", len(target))
        fields = {
            "payload": Payload(checks.function(class_func, "class_func")),
            "target": tuple(target.tolist()),
            "initial": None if initial is None else tuple(initial.tolist()),
            "seed": checks.seed(seed, "rejection_resample's seed"),
        }
        return self._then(RejectionResample, "rejection_resample", name, **fields)

    # Selecting and ordering by position

    def take(self, count: int, name: str | None = None) -> Self:
        """Keep the first `count` elements of each epoch.

        Args:
            count: How many to keep. -1 keeps all.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(9).take(3))
            0 1 2
        """
        stop = checks.integer(count, "take's count", -1)
        return self._slice(f"take({stop})", name, stop=None if stop < 0 else stop)

    def skip(self, count: int, name: str | None = None) -> Self:
        """Drop the first `count` elements of each epoch. To hold out validation data, use `split`.

        Args:
            count: How many to drop. -1 drops all.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(9).skip(6))
            6 7 8
        """
        start = checks.integer(count, "skip's count", -1)
        return self._slice(f"skip({start})", name, start=max(start, 0), stop=0 if start < 0 else None)

    def shard(self, num_shards: int, index: int, name: str | None = None) -> Self:
        """Keep every `num_shards`-th element. To give ranks equal numbers of steps, use `distribute`.

        Args:
            num_shards: How many shards there are.
            index: The shard to keep, from 0. It is also the position of its first element.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(9).shard(3, 1))
            1 4 7
        """
        step = checks.integer(num_shards, "shard's num_shards", 1)
        start = checks.integer(index, "shard's index", 0, step - 1)
        return self._slice(f"shard({step}, {start})", name, start=start, step=step)

    def _slice(self, title: str, name: str | None, **fields: Any) -> Self:
        sliced = self._then(Slice, title, name, **fields)
        note_slice(sliced._plan)
        return sliced

    def repeat(self, count: int | None = None, name: str | None = None) -> Self:
        """Read the dataset several times in one epoch. Each pass shuffles and draws anew.

        Args:
            count: How many passes to make. None and -1 repeat for ever.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(3).repeat(2))
            0 1 2 0 1 2
        """
        times = -1 if count is None else checks.integer(count, "repeat's count", -1)
        if times < 0:
            return self._then(Repeat, "repeat()", name, times=None)
        return self._then(Repeat, f"repeat({times})", name, times=times)

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
        *,
        buffer_bytes: int | str | None = None,
    ) -> Self:
        """Visit each element once, in an order fixed by the seed and the epoch.

        A whole shuffle needs no memory if its input is indexed, as after `map` or `batch` on an array. Compressed
        and remote files are mixed, and permuted block by block. After any other `filter`, or a generator, it holds
        every element, so give a `buffer_size` for large inputs.

        Args:
            buffer_size: Draw from a buffer of so many elements. None permutes the whole dataset.
            seed: Fixes the order, together with the epoch.
            reshuffle_each_iteration: False gives every epoch and pass the same order.
            name: A label for errors and statistics.
            buffer_bytes: The memory for the two blocks of such files that it holds. The default is `"256MiB"`.

        Examples:
            >>> print(*Dataset.range(10).shuffle(seed=7))
            0 7 2 6 4 5 1 3 8 9
        """
        # tf.data's idiom for a whole shuffle is shuffle(ds.cardinality()), which may pass UNKNOWN.
        whole = buffer_size is None or buffer_size == UNKNOWN
        if whole and self._plan.cardinality == INFINITE:
            raise PipelineError(
                "shuffle() cannot permute an endless dataset. Shuffle before repeat(), or give a buffer_size."
            )
        size = None if whole else checks.integer(buffer_size, "shuffle's buffer_size", 1)
        again = checks.optional_flag(reshuffle_each_iteration, "reshuffle_each_iteration") is not False
        fields = {"buffer_size": size, "seed": checks.seed(seed, "shuffle's seed"), "reshuffle": again}
        if buffer_bytes is None:
            return self._then(Shuffle, f"shuffle({size or ''})", name, **fields)
        if not whole:
            raise PipelineError("shuffle takes buffer_size or buffer_bytes, and got both. Keep one.")
        most = checks.size(buffer_bytes, "shuffle's buffer_bytes")
        return self._then(SizedShuffle, "shuffle()", name, buffer_bytes=most, **fields)

    def sample(
        self,
        weights: Sequence[float],
        num_samples: int | None = None,
        replacement: bool = True,
        seed: int | None = None,
        name: str | None = None,
    ) -> Self:
        """Draw elements by weight, anew in each epoch. The dataset's length must be known.

        Args:
            weights: A weight for each element. They need not add up to 1.
            num_samples: How many to draw. The default is the length, or all that can be drawn if that is fewer.
            replacement: False draws each element at most once.
            seed: Fixes the draws, together with the epoch.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(3).sample([0, 1, 3], num_samples=8, seed=0))
            2 1 2 2 2 2 1 2
        """
        if (total := self.cardinality()) < 0:
            raise PipelineError("sample needs a dataset of known length, with a weight for each element.")
        shares = checks.weights(weights, "sample's weights", total)
        again = checks.flag(replacement, "sample's replacement")
        most = checks.LARGEST if again else int(np.count_nonzero(shares))
        wanted = min(total, most) if num_samples is None else num_samples
        samples = checks.integer(wanted, "sample's num_samples", 0, most)
        fields = {"samples": samples, "replacement": again, "seed": checks.seed(seed, "sample's seed")}
        return self._then(Sample, f"sample({samples})", name, payload=Payload(shares), **fields)

    def split(
        self,
        sizes: Sequence[int | float],
        seed: int | None = 0,
        key: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> tuple[Self, ...]:
        """Divide the elements at random into disjoint datasets that are the same in every epoch and process.

        Args:
            sizes: Each part's size: fractions that add up to 1, or counts that add up to the length.
            seed: Chooses the division. None means 0, since another run must get the same parts.
            key: Takes an element, and returns text, bytes, a number or a tuple of them. A hash of that chooses
                the part, so equal keys stay together and no length is needed. Sizes are then met on average.
            name: A label for errors and statistics.

        Examples:
            >>> train, val = Dataset.range(10).split([0.7, 0.3])
            >>> print(*train, "|", *val)
            1 3 9 2 4 0 7 | 8 5 6
        """
        shares, salt = splits.checked_sizes(sizes), checks.seed(seed, "split's seed") or 0
        if key is not None:
            key_seed = splits.key_seed(self._plan, salt)
            test = partial(splits.has_key_in, checks.function(key, "split's key"), key_seed)
            return tuple(
                self._then(Filter, f"split[{number}]", name, payload=Payload(partial(test, *bounds)))
                for number, bounds in enumerate(splits.hash_bounds(shares))
            )
        order = self._then(FixedShuffle, "split", name, order_seed=salt)._plan
        total = self.cardinality()
        parts = []
        for number, (start, stop) in enumerate(splits.position_bounds(shares, total)):
            choose = partial(splits.part, order, total, number, start, stop)
            parts.append(self._with_plan(splits.with_part(self._plan, salt, choose)))
        return tuple(parts)


def _map_fields(
    where: str, fn: Any, calls: Any, deterministic: Any, component: Any, signature: Any
) -> dict[str, Any]:
    if not isinstance(component, str):
        component = checks.optional_integer(component, f"{where}'s component")
    checked = checks.function(fn, f"{where}'s argument"), checks.signature(signature, "output_signature")
    parallelism = checks.parallelism(calls, deterministic, where)
    return {"payload": Payload(checked), "component": component, **parallelism}
