"""Methods that keep or drop elements by their values."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from feedline import checks
from feedline.dataset.base import DatasetBase
from feedline_engine.operators.expanding import Filter
from feedline_engine.operators.filtering import IgnoreErrors, RejectionResample, TakeWhile, Unique
from feedline_engine.plan import Payload


class SelectionMethods(DatasetBase):
    def filter(self, predicate: Callable[..., Any], name: str | None = None) -> Self:
        """Keep the elements for which `predicate` is true. It runs in every worker."""
        payload = Payload(checks.function(predicate, "filter's argument"))
        return self._then(Filter, f"filter({checks.function_name(predicate)})", name, payload=payload)

    def take_while(self, predicate: Callable[..., Any], name: str | None = None) -> Self:
        """End before the first element for which `predicate` is false."""
        payload = Payload(checks.function(predicate, "take_while's argument"))
        return self._then(TakeWhile, f"take_while({checks.function_name(predicate)})", name, payload=payload)

    def unique(self, name: str | None = None) -> Self:
        """Drop elements that equal an earlier one. It remembers a number or a hash for each."""
        return self._then(Unique, "unique", name)

    def ignore_errors(
        self,
        log_warning: bool = False,
        limit: int | None = None,
        replace: bool = False,
        name: str | None = None,
    ) -> Self:
        """Drop elements that failed, and list them in `stats()`. Past `limit`, they raise again.

        With `replace`, the last sound element takes each one's place, so the count stays the same.
        """
        return self._then(
            IgnoreErrors,
            "ignore_errors",
            name,
            warn=checks.flag(log_warning, "log_warning"),
            limit=None if limit is None else checks.integer(limit, "ignore_errors' limit", 0),
            replaces=checks.flag(replace, "ignore_errors' replace"),
        )

    def rejection_resample(
        self,
        class_func: Callable[..., Any],
        target_dist: Sequence[float],
        initial_dist: Sequence[float] | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> Self:
        """Drop elements at random so that their classes follow `target_dist`. Yields (class, element)."""
        target = checks.weights(target_dist, "target_dist")
        initial = None if initial_dist is None else checks.weights(initial_dist, "initial_dist", len(target))
        return self._then(
            RejectionResample,
            "rejection_resample",
            name,
            payload=Payload(checks.function(class_func, "class_func")),
            target=tuple(target.tolist()),
            initial=None if initial is None else tuple(initial.tolist()),
            seed=checks.seed(seed, "rejection_resample's seed"),
        )
