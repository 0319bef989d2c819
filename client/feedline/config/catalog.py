"""The sources and operators that a file may name, found by looking at `feedline` itself."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import feedline as fl
from feedline import checks
from feedline.config.kinds import Accepts, Kind, accepts, resolve

FUNCTION_KEYS = ("fn", "with", "kwargs")
_TUNABLE = ("num_parallel_calls", "num_parallel_reads", "cycle_length")


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    accepts: Accepts
    required: bool
    variadic: bool  # *args
    default: object


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    function: Callable[..., fl.Dataset]
    is_source: bool
    arguments: dict[str, Argument]

    @property
    def first(self) -> Argument | None:
        return next(iter(self.arguments.values()), None)

    @property
    def first_function(self) -> Argument | None:
        """The argument that `fn`, `with` and `kwargs` describe when they stand among the others."""
        return next((each for each in self.arguments.values() if Kind.FUNCTION in each.accepts), None)


@functools.cache
def find(name: str) -> Operator | None:
    """The source or operator called `name`. Nothing is imported for the others."""
    if name.startswith("_"):
        return None
    function: Any
    if name in ("apply", "split"):
        function, is_source = _apply if name == "apply" else _split, False
    elif hasattr(fl.Dataset, name):
        function = getattr(fl.Dataset, name)
        is_source = isinstance(inspect.getattr_static(fl.Dataset, name), staticmethod | classmethod)
    elif name in _exported():
        function, is_source = getattr(fl, name), True
    else:
        return None
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return None
    signature = inspect.signature(function)
    if accepts([resolve(function, signature.return_annotation)]).kinds != {Kind.DATASET}:
        return None
    parameters = list(signature.parameters.values())[0 if is_source else 1 :]
    arguments = {
        each.name: _argument(name, function, each) for each in parameters if each.kind != each.VAR_KEYWORD
    }
    return Operator(name, function, is_source, arguments)


def _apply(dataset: fl.Dataset, transformation_func: Callable[..., Any]) -> fl.Dataset:
    """Pass the dataset to a function that returns another."""
    if not isinstance(result := dataset.apply(transformation_func), fl.Dataset):
        raise fl.PipelineError(f"apply's function must return a Dataset, not {result!r:.80}.")
    return result


def _split(
    dataset: fl.Dataset,
    sizes: Sequence[int | float],
    part: int,
    seed: int | None = 0,
    key: Callable[..., Any] | None = None,
    name: str | None = None,
) -> fl.Dataset:
    """Divide the elements at random into parts that never change, and keep the one numbered `part`."""
    parts = dataset.split(sizes, seed, key, name)
    return parts[checks.integer(part, "split's part", 0, len(parts) - 1)]


def everything() -> list[Operator]:
    return [found for name in sorted({*dir(fl.Dataset), *_exported()}) if (found := find(name))]


@functools.cache
def _exported() -> frozenset[str]:
    # Submodules are left alone, as `fl.torch` takes seconds to import. Files do not include each other.
    submodules = {module.name for module in pkgutil.iter_modules(fl.__path__)}
    return frozenset(fl.__all__) - submodules - {"from_yaml"}


def _argument(operator: str, function: Callable[..., Any], parameter: inspect.Parameter) -> Argument:
    taken = accepts([resolve(function, parameter.annotation)])
    if parameter.name in _TUNABLE or (operator.startswith("prefetch") and parameter.name == "buffer_size"):
        taken = taken.plus(Kind.AUTO)
    if parameter.name == "output_signature":
        taken = Accepts({Kind.SPEC, Kind.NONE})
    if (operator, parameter.name) == ("from_sequence", "obj"):  # text would be read letter by letter
        taken = Accepts({Kind.LIST})
    variadic = parameter.kind == parameter.VAR_POSITIONAL
    required = parameter.default is parameter.empty and not variadic
    return Argument(parameter.name, taken, required, variadic, parameter.default)
