"""Methods that start a pipeline."""

import builtins
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from feedline import checks
from feedline.dataset.base import DatasetBase
from feedline.sources.memory import Factory, Items, Range, Single, Slices
from feedline_protocol.errors import PipelineError
from feedline_protocol.operators.reading import Read
from feedline_protocol.plan import Payload
from feedline_protocol.source import Source


class StartMethods(DatasetBase):
    @classmethod
    def _read(cls, source: Source, title: str, name: str | None) -> Self:
        return cls._make(Read, [], title, name, payload=Payload(source), length=len(source))

    @classmethod
    def from_source(cls, source: Source, *, name: str | None = None) -> Self:
        """The records of a Source of your own."""
        if not isinstance(source, Source):
            raise PipelineError(f"from_source takes a Source, not {source!r:.80}.")
        return cls._read(source, name or type(source).__name__, name)

    @classmethod
    def range(cls, *args: int, output_type: DTypeLike = np.int64, name: str | None = None) -> Self:
        """The numbers that Python's `range` gives for the same arguments."""
        bounds = [checks.integer(argument, "range's argument") for argument in args]
        if not 1 <= len(bounds) <= 3 or bounds[2:] == [0]:
            raise PipelineError(
                f"range takes stop, or start, stop and a step that is not 0. It got {bounds}."
            )
        source = Range(builtins.range(*bounds), checks.dtype(output_type, "range's output_type"))
        return cls._read(source, f"range({', '.join(map(str, bounds))})", name)

    @classmethod
    def from_tensor_slices(cls, tensors: Any, name: str | None = None) -> Self:
        """The rows of an array, or of a tuple or dict of arrays. Do not change the arrays afterwards."""
        return cls._read(Slices(tensors), "from_tensor_slices", name)

    @classmethod
    def from_tensors(cls, tensors: Any, name: str | None = None) -> Self:
        """One element."""
        return cls._read(Single(tensors), "from_tensors", name)

    @classmethod
    def from_sequence(cls, obj: Any, name: str | None = None) -> Self:
        """The items of anything with `__len__` and `__getitem__`, read in the workers."""
        return cls._read(Items(obj), "from_sequence", name)

    @classmethod
    def from_factory(cls, make: Callable[[], Any], name: str | None = None) -> Self:
        """Like `from_sequence(make())`, but each worker calls `make` once, so it may open files.

        It is also called once here, for the length.
        """
        return cls._read(Factory(checks.function(make, "from_factory's argument")), "from_factory", name)
