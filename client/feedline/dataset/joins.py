"""Methods that join several datasets."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from feedline import checks
from feedline.dataset.base import DatasetBase, has_certain_spec
from feedline.dataset.classes import check_class_names, common_class_names
from feedline.dataset.elements import ElementMethods
from feedline.dataset.starts import StartMethods
from feedline_engine.operators.joining import Choose, Concatenate, Mix, Zip
from feedline_engine.plan import Payload
from feedline_protocol.elements.specs import same_layout
from feedline_protocol.elements.structure import is_nested, leaves, map_leaves, parts_of, rebuild
from feedline_protocol.errors import PipelineError


class JoinMethods(StartMethods, ElementMethods):
    @classmethod
    def zip(cls, *args: Any, datasets: Any = None, name: str | None = None) -> Self:
        """Elements of several datasets side by side, until one ends. Give them in any tuple or dict."""
        if args and datasets is not None:
            raise PipelineError("zip takes its datasets either by position or as `datasets=`, not both.")
        given = _with_tuples(datasets if not args else args[0] if len(args) == 1 else args)
        inputs = _datasets(list(leaves(given)), "zip")
        return cls._make(Zip, inputs, "zip", name, payload=Payload(map_leaves(lambda _: None, given)))

    def concatenate(self, dataset: Self, name: str | None = None) -> Self:
        """This dataset, and then the other."""
        inputs = _alike([self, dataset], "concatenate")
        joined = self._make(Concatenate, inputs, "concatenate", name)
        if isinstance(self._plan, Concatenate) and self._plan.name is None:  # a long chain stays shallow
            return self._with_plan(replace(joined._plan, inputs=(*self._plan.inputs, dataset._plan)), inputs)
        return joined

    @classmethod
    def choose_from_datasets(
        cls,
        datasets: Sequence[Self],
        choice_dataset: Self,
        stop_on_empty_dataset: bool = True,
        name: str | None = None,
    ) -> Self:
        """Take each element from the dataset whose number `choice_dataset` gives."""
        inputs = [
            *_alike(datasets, "choose_from_datasets"),
            *_datasets([choice_dataset], "choose_from_datasets"),
        ]
        stop = checks.flag(stop_on_empty_dataset, "stop_on_empty_dataset")
        chosen = cls._make(Choose, inputs, "choose_from_datasets", name, stop_on_empty=stop)
        chosen.class_names = common_class_names(datasets)  # the choices are not among the elements
        return chosen

    @classmethod
    def sample_from_datasets(
        cls,
        datasets: Sequence[Self],
        weights: Any = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
        rerandomize_each_iteration: bool | None = None,
        name: str | None = None,
    ) -> Self:
        """Take each element from a dataset drawn by weight. `weights` may be a dataset of lists of them.

        With a `seed`, each epoch draws the same datasets in turn, unless `rerandomize_each_iteration`.
        """
        where = "sample_from_datasets"
        inputs = _alike(datasets, where)
        if isinstance(weights, cls):
            numbers = cls.random(seed, rerandomize_each_iteration)
            choices = cls.zip(weights, numbers).map(partial(_draw_by_weight, len(inputs)), name=name or where)
            return cls.choose_from_datasets(datasets, choices, stop_on_empty_dataset, name)
        shares = checks.weights(
            np.ones(len(inputs)) if weights is None else weights, f"{where}'s weights", len(inputs)
        )
        fields = {
            "weights": tuple(shares[shares > 0].tolist()),
            "stop_on_empty": checks.flag(stop_on_empty_dataset, "stop_on_empty_dataset"),
            "resting": tuple(inputs[n]._plan for n in np.flatnonzero(shares == 0)),
            **checks.rerandomizing(seed, rerandomize_each_iteration, where),
        }
        return cls._make(Mix, [inputs[n] for n in np.flatnonzero(shares)], where, name, **fields)


def _draw_by_weight(count: int, weights: Any, number: int) -> int:
    edges = np.cumsum(checks.weights(weights, "the weights", count))
    return int(np.searchsorted(edges / edges[-1], number * 2.0**-32, "right"))


def _with_tuples(given: Any) -> Any:
    if not is_nested(given):
        return given
    return rebuild(() if isinstance(given, list) else given, map(_with_tuples, parts_of(given)))


def _datasets(given: Any, where: str) -> list[DatasetBase]:
    found: list[Any] = list(given) if isinstance(given, Sequence) else [None]
    if not found or not all(isinstance(dataset, DatasetBase) for dataset in found):
        raise PipelineError(f"{where} takes one or more Datasets, not {given!r:.200}.")
    return found


def _alike(given: Any, where: str) -> list[DatasetBase]:
    """Specs are compared only where no function of the user's must be run to know them."""
    found = _datasets(given, where)
    check_class_names(found, where)
    specs = [dataset.element_spec for dataset in found if has_certain_spec(dataset._plan)]
    for spec in specs[1:]:
        if not same_layout(specs[0], spec):
            raise PipelineError(
                f"{where} needs elements of one structure and dtype, but got {specs[0]} and {spec}."
            )
    return found
