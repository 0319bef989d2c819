"""Finds the sources, operators and options that a file may name, by looking at Feedline's public API."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from feedline import checks
from feedline.config.values import Auto, ValueType, resolve
from feedline.dataset import Dataset
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.errors import PipelineError

_TUNABLE = ("num_parallel_calls", "num_parallel_reads", "cycle_length")
_OPTION_HINTS = {
    "worker_env": dict[str, str] | None,
    **dict.fromkeys(("seed", "cpu_budget", "ram_budget"), int | None),
    **dict.fromkeys(("element_timeout", "hang_warning", "reconnect"), float | None),
}


@dataclass(frozen=True, slots=True)
class Operator:
    """A source or an operator. `parameters` and `arguments` leave out an operator's input dataset."""

    name: str
    function: Callable[..., Dataset]
    is_source: bool
    parameters: list[inspect.Parameter]
    arguments: dict[str, ValueType]

    @property
    def required(self) -> list[str]:
        return [p.name for p in self.parameters if p.default is p.empty and p.kind != p.VAR_POSITIONAL]

    @property
    def first_function(self) -> str | None:
        """The argument that `fn`, `with` and `kwargs` describe when they stand among the others."""
        return next((name for name, value in self.arguments.items() if Callable in value.kinds), None)


@functools.cache
def find(name: str) -> Operator | None:
    """Return the source or operator called `name`: a public function that is annotated to return a Dataset."""
    function: Any = _ADAPTED.get(name) or getattr(Dataset, name, None) or _exported().get(name)
    if name.startswith("_") or not (inspect.isfunction(function) or inspect.ismethod(function)):
        return None
    signature = inspect.signature(function)
    if ValueType(name, resolve(function, signature.return_annotation)).kinds != {Dataset}:
        return None
    is_source = not inspect.isfunction(inspect.getattr_static(Dataset, name, None))
    parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    if not is_source:
        del parameters[0]  # This is the input dataset.
    arguments = {p.name: ValueType(f"{name}'s {p.name}", *_hints(name, function, p)) for p in parameters}
    return Operator(name, function, is_source, parameters, arguments)


def everything() -> list[Operator]:
    return [found for name in sorted({*dir(Dataset), *_exported()}) if (found := find(name))]


def option_type(name: str, default: object) -> ValueType:
    """Return how an option is read. `Options` itself checks the value."""
    hint = _OPTION_HINTS.get(name, bool if isinstance(default, bool) else Any)
    return ValueType(f"the option {name}", hint)


@functools.cache
def _exported() -> dict[str, object]:
    root = import_module("feedline")  # The root package imports this one, so it is looked up on first use.
    # Submodules may need an extra, and files do not include each other.
    skipped = {"from_yaml", *(module.name for module in pkgutil.iter_modules(root.__path__))}
    return {name: getattr(root, name) for name in root.__all__ if name not in skipped}


def _hints(operator: str, function: Callable[..., Any], parameter: inspect.Parameter) -> list[Any]:
    """Return an argument's annotation, corrected where a file takes more or less than Python does."""
    name, hint = parameter.name, resolve(function, parameter.annotation)
    if name in _TUNABLE or (operator.startswith("prefetch") and name == "buffer_size"):
        return [hint, Auto]
    if name == "output_signature":
        return [TensorSpec | None]
    if (operator, name) == ("from_sequence", "obj"):  # A text would be read letter by letter.
        return [list]
    return [hint, list[hint]] if parameter.kind == parameter.VAR_POSITIONAL else [hint]  # type: ignore[valid-type]


def _apply(dataset: Dataset, transformation_func: Callable[..., Any]) -> Dataset:
    """Pass the dataset to a function that returns another."""
    if not isinstance(result := dataset.apply(transformation_func), Dataset):
        raise PipelineError(f"apply's function must return a Dataset, not {result!r:.80}.")
    return result


def _split(
    dataset: Dataset,
    sizes: Sequence[int | float],
    part: int,
    seed: int | None = 0,
    key: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Dataset:
    """Divide the elements at random into parts that never change, and keep the one numbered `part`."""
    parts = dataset.split(sizes, seed, key, name)
    return parts[checks.integer(part, "split's part", 0, len(parts) - 1)]


# A step must give exactly one dataset, and these methods may not.
_ADAPTED = {"apply": _apply, "split": _split}
