"""Estimates what caching decoded images would save. Statistics cannot tell, since a recipe decodes in its own call."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from feedline.dataset import Dataset
from feedline.vision.base import Step
from feedline.vision.geometry import decode
from feedline_engine.operators.caching import Keeping
from feedline_engine.operators.mapping import Map, RandomMap
from feedline_engine.reporting.statistics import cache_size
from feedline_protocol.elements.structure import rough_size

_SAMPLES = 16
_WORTH_CACHING = 0.2
_SMALL_SIDE = 384


def decoding_advice(dataset: Dataset, operators: Sequence[Mapping[str, Any]]) -> str:
    """Say what caching the decoded input of a random image function would save and cost, if that would pay."""
    nodes = list(dataset._plan.walk())
    node = next(
        (each for each in nodes if isinstance(each, RandomMap) and isinstance(each.user[0], Step)), None
    )
    if node is None or any(isinstance(each, Keeping) for each in nodes):
        return ""
    entry = next(each for each in operators if each["name"] == node.short_label)
    given = [_argument(node, element) for element in dataset._with_plan(node.input).peek(_SAMPLES)]
    try:
        decoded, small = (list(map(decode(max_side=side), given)) for side in (None, _SMALL_SIDE))
        gain = 1 - _seconds(node.user[0], decoded) / _seconds(node.user[0], given)
    except (TypeError, ValueError):  # The pipeline itself reports a bad image.
        return ""
    saved = gain * entry["seconds"] / sum(each["seconds"] for each in operators)
    if saved < _WORTH_CACHING or sum(map(rough_size, decoded)) == sum(map(rough_size, given)):
        return ""
    whole, shrunk = (
        cache_size(sum(map(rough_size, images)) / len(images), node.input.cardinality, entry["elements"])
        for images in (decoded, small)
    )
    return (
        f"map(fl.vision.decode()) and cache(), before the shuffle and {node.short_label}, would remove {saved:.0%} "
        f"of the work from later epochs, and hold {whole}; with decode(max_side={_SMALL_SIDE}), {shrunk}"
    )


def _argument(node: Map, element: Any) -> Any:
    if node.component is None:
        return element
    is_field = isinstance(element, tuple) and isinstance(node.component, str)
    return getattr(element, str(node.component)) if is_field else element[node.component]


def _seconds(recipe: Step, images: list[Any]) -> float:
    """Take the quicker of two passes, since the first also loads code."""
    times = []
    for _ in range(2):
        began = perf_counter()
        for seed, image in enumerate(images):
            recipe(image, np.random.default_rng(seed))
        times.append(perf_counter() - began)
    return min(times)
