"""Inferring specs. Python cannot be traced, so users' functions are tried on a few inputs."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from feedline_protocol.elements import tensors
from feedline_protocol.elements.copying import private_copy
from feedline_protocol.elements.ragged import Ragged
from feedline_protocol.elements.specs import ANYTHING, TensorSpec, common_spec, same_layout, spec_of
from feedline_protocol.elements.structure import with_arrays, zip_leaves
from feedline_protocol.errors import PipelineError
from feedline_protocol.failure import ELEMENT_ERRORS

REAL_EXAMPLES = 6
_MADE_UP_EXAMPLES = 4


@dataclass(frozen=True)
class InferredSpec:
    """A dataset's spec, with a few values like its elements."""

    spec: Any
    examples: list[Any] = field(default_factory=list)
    multiple: int | None = None  # If known, the number of elements is a multiple of this.

    @classmethod
    def of(cls, examples: list[Any]) -> "InferredSpec":
        # Lists of tokens that differ in length have no common structure, but are alike as sequences.
        for values in (examples, map(with_arrays, examples)) if examples else ():
            with contextlib.suppress(ValueError):
                return cls(common_spec(list(map(spec_of, values))), examples)
        return cls(ANYTHING, examples)

    @classmethod
    def merged(cls, inputs: list["InferredSpec"], examples_each: int) -> "InferredSpec":
        """Infer the spec of a dataset that takes its elements from several others."""
        examples = [example for each in inputs for example in each.examples[:examples_each]]
        known = [each for each in inputs if each.spec != ANYTHING]
        for specs in ((each.spec for each in known), map(cls.sequence_spec, known)) if known else ():
            with contextlib.suppress(ValueError):
                return cls(common_spec(list(specs)), examples)
        return cls(ANYTHING, examples)

    def sequence_spec(self) -> Any:
        """Return the spec as seen by an operator that takes a list of numbers or words as one leaf."""
        found = InferredSpec.of(try_each(with_arrays, self.examples)[0])
        return self.spec if not found.examples or same_layout(self.spec, found.spec) else found.spec

    def fresh_examples(self) -> list[Any]:
        return [private_copy(example) for example in self.examples]

    def samples(self) -> list[Any]:
        return self.fresh_examples() + self.made_up()

    def made_up(self) -> list[Any]:
        """Invent values that fit the spec, and differ in content and in every unknown dimension."""
        values: list[Any] = []
        if self.spec is None:
            return values
        for variant in range(_MADE_UP_EXAMPLES):
            with contextlib.suppress(ValueError, TypeError):
                models = self.examples[variant % len(self.examples)] if self.examples else self.spec
                values.append(zip_leaves(partial(_make_up, variant), [self.spec, models]))
        return values

    def through(self, fn: Callable[[Any], Any], operator: str) -> "InferredSpec":
        """Infer the spec of `fn`'s results by calling it on real and invented values."""
        real, errors = try_each(fn, self.fresh_examples())
        invented, later_errors = try_each(fn, self.made_up())
        if not real and not invented and (errors or later_errors):
            error = (errors or later_errors)[0]
            raise PipelineError(
                f"cannot infer the spec after {operator}: it failed on every trial input ({error!r}). "
                "Mend the function, or declare output_signature=."
            ) from error
        spec = InferredSpec.of(real or invented).spec
        agreeing = [value for value in invented if same_layout(spec, spec_of(value))]
        return InferredSpec(InferredSpec.of(real + agreeing).spec, real)


def try_each(fn: Callable[[Any], Any], inputs: Iterable[Any]) -> tuple[list[Any], list[BaseException]]:
    results = []
    errors: list[BaseException] = []
    with warnings.catch_warnings(action="ignore"):
        for value in inputs:
            try:
                results.append(fn(value))
            except ELEMENT_ERRORS as error:
                errors.append(error)
    return results, errors


def _make_up(variant: int, pair: list[Any], path: str) -> Any:
    spec, model = pair
    if not isinstance(spec, TensorSpec) or spec.shape is None or type(model) is Ragged:
        if model is spec:
            raise ValueError("nothing is known of this leaf")
        return private_copy(model)
    shape = [variant + 1 if size is None else size for size in spec.shape]
    if spec.dtype.kind == "O":
        # Invented text could name a file, so real text is reused where there is any.
        if model is spec:
            return np.full(shape, b"x" * variant, object)[()]
        return np.resize(model, shape) if shape else model
    array = np.full(shape, variant).astype(spec.dtype)
    if tensors.is_any_tensor(model):
        return tensors.from_array(array, tensors.to_array(model)[1])
    return array.item() if type(model) in (bool, int, float) else array[()]
