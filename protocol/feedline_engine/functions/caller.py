"""Calls users' functions so that a result depends only on its element, and not on earlier calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, Protocol

from feedline_engine.functions.reuse import Results, ReuseGuard
from feedline_engine.functions.seeding import Draws, Seeder
from feedline_protocol.hashing import mix


class Operator(Protocol):
    """What the caller needs to know of a plan's node."""

    @property
    def id(self) -> int: ...

    @property
    def call_number(self) -> int: ...

    @property
    def guards_results(self) -> bool: ...


class Caller:
    """Seeds the generators before a call, and protects its result afterwards, wherever a function needs that."""

    def __init__(
        self, seeds: Mapping[int, int], held: Mapping[int, Sequence[tuple[Any, int]]], seeds_every_call: bool
    ) -> None:
        """`seeds` and `held` give each operator's seed, and the generators that its function holds, by its id."""
        self._seeds, self._seeds_every_call = seeds, seeds_every_call
        # Saved states rely on the draws of `seed_globals`, so that option keeps numpy's slower seeding.
        self.seeder, self.reuse = Seeder(held, by_array=seeds_every_call), ReuseGuard()
        self._outermost: int | None = None
        self._series: dict[int, Draws] = {}  # These are for operators that see every input in order.
        self._may_run_again = [False]  # A list, so that the callers of inner datasets see it change.

    def inside(self, node: Operator) -> "Caller":
        """Return the caller for a dataset that `node`'s function has returned."""
        inner = copy(self)
        inner._outermost, inner._series = self._owner(node), {}
        return inner

    @contextmanager
    def session(self, in_worker: bool, may_run_again: bool = False) -> Iterator[None]:
        """Enclose a run of calls. With `may_run_again`, they may take fast paths and raise RunAgain."""
        self._may_run_again[0] = may_run_again
        with self.seeder.session(in_worker, may_skip=may_run_again and not self._seeds_every_call):
            try:
                yield
            finally:
                self.reuse.thaw()

    def check(self) -> None:
        """Raise RunAgain unless the results so far can be trusted."""
        self.seeder.check()
        self.reuse.check_constants()

    def start_series(self, node: Operator, key: int) -> None:
        """Begin a pass of a stateful function, which is seeded once, from its first element's key."""
        self._series[node.id] = Draws(key)

    def call(
        self,
        node: Operator,
        key: int,
        fn: Callable[..., Any],
        arguments: tuple[Any, ...],
        series: Draws | None,
    ) -> Any:
        """Call `fn` for the element that has this key, with seeding and protection as needed."""
        function = self._outermost, node.id
        if self._prepare_unseeded(node, series):
            box = [fn(*arguments)]
        else:
            owner, seed = self._owner(node), self._seed(node, key)
            box = [self.seeder.call(function, owner, seed, lambda: fn(*arguments))]
        return self.reuse.protect(function, box, arguments) if node.guards_results else box[0]

    def may_loop(self, node: Operator) -> bool:
        """Whether the operator's function may be called in a plain loop, with no seed for each call."""
        return self._prepare_unseeded(node, None)

    def may_keep(self, node: Operator, read_only: bool) -> bool:
        """Whether the operator's results may be kept uncopied, and checked later by `check_kept`.

        Args:
            node: An operator for which `may_loop` is true.
            read_only: Whether they will only be read, within this session.
        """
        function = self._outermost, node.id
        results = self.reuse.results.get(function) if self._may_run_again[0] else None
        if results is Results.CONSTANT and read_only:
            self.reuse.freeze(function)
            return True
        return results is Results.NEW

    def check_kept(self, node: Operator, results: list[Any], inputs: list[Any]) -> None:
        self.reuse.check((self._outermost, node.id), results, inputs)

    def protected(self, node: Operator, fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        function, protect = (self._outermost, node.id), self.reuse.protect
        return lambda value: protect(function, [fn(value)], value)

    def _prepare_unseeded(self, node: Operator, series: Draws | None) -> bool:
        """Prepare the generators for calls that need no seed of their own, or return False."""
        if self._seeds_every_call:
            return False
        if series := series or self._series.get(node.id):
            self.seeder.resume(self._owner(node), self._seed(node, series.key), series)
            return True
        return self.seeder.skips((self._outermost, node.id))

    def _owner(self, node: Operator) -> int:
        return node.id if self._outermost is None else self._outermost

    def _seed(self, node: Operator, key: int) -> int:
        return mix(mix(self._seeds[self._owner(node)], node.call_number), key)
