"""Methods that start a pipeline."""

import builtins
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from feedline import checks
from feedline.compile.file_order import splits_node
from feedline.dataset.base import DatasetBase
from feedline.io.files import PathNames
from feedline.iteration.iterator import spec_from
from feedline.sources.file_names import FileNames, matching_names
from feedline.sources.memory import Factory, Items, Owned, Range, Single, Slices
from feedline_engine.operators.expanding import Generate
from feedline_engine.operators.mapping import RandomNumbers
from feedline_engine.operators.ordering import Shuffle
from feedline_engine.operators.reading import Read
from feedline_engine.plan import INFINITE, Payload
from feedline_engine.source import Source, SplitSource
from feedline_protocol.errors import PipelineError


class StartMethods(DatasetBase):
    @classmethod
    def _read(cls, source: Source | SplitSource, title: str, name: str | None, foreign: bool = False) -> Self:
        if isinstance(source, SplitSource):
            return cls._make(partial(splits_node, Payload(source)), [], title, name)
        return cls._make(Read, [], title, name, payload=Payload(source), length=len(source), foreign=foreign)

    @classmethod
    def _window(cls, values: list[Any], spec: Any) -> Self:
        return cls(Read(title="window", payload=Payload(Owned(values, spec)), length=len(values)))

    @classmethod
    def from_source(cls, source: Source | SplitSource, *, name: str | None = None) -> Self:
        """The records of a Source of your own."""
        if not isinstance(source, Source | SplitSource):
            raise PipelineError(f"from_source takes a Source or a SplitSource, not {source!r:.80}.")
        return cls._read(source, name or type(source).__name__, name)

    @classmethod
    def range(
        cls,
        *args: int,
        start: int | None = None,
        stop: int | None = None,
        step: int | None = None,
        output_type: DTypeLike = np.int64,
        name: str | None = None,
    ) -> Self:
        """The numbers that Python's `range` gives for the same arguments, which may also be named."""
        if (start, stop, step) != (None, None, None):
            args = _in_order(args, {"start": start, "stop": stop, "step": step})
        bounds = [checks.integer(argument, "range's argument") for argument in args]
        if not 1 <= len(bounds) <= 3 or bounds[2:] == [0]:
            raise PipelineError(
                f"range takes stop, or start, stop and a step that is not 0. It got {bounds}."
            )
        numbers = builtins.range(*bounds)
        source = Range(
            numbers.start, numbers.step, len(numbers), checks.dtype(output_type, "range's output_type")
        )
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
    def list_files(
        cls,
        file_pattern: PathNames,
        shuffle: bool | None = None,
        seed: int | None = None,
        name: str | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """The names that match the patterns now, as `str`: shuffled anew each epoch, or else sorted.

        A URL's login and signed query are left out of its names. Feedline's readers in this program still find them.
        """
        names = cls._read(FileNames(matching_names(file_pattern, storage_options)), "list_files", name)
        if shuffle is not None and not checks.flag(shuffle, "list_files' shuffle"):
            return names
        fields = {"buffer_size": None, "seed": checks.seed(seed, "list_files' seed"), "reshuffle": True}
        return names._then(Shuffle, "list_files' shuffle", None, **fields)

    @classmethod
    def from_sequence(cls, obj: Any, name: str | None = None) -> Self:
        """The items of anything with `__len__` and `__getitem__`, read in the workers."""
        return cls._read(
            Items(obj), "from_sequence", name, foreign=type(obj) not in (list, tuple, builtins.range)
        )

    @classmethod
    def from_factory(cls, make: Callable[[], Any], name: str | None = None) -> Self:
        """Like `from_sequence(make())`, but each worker calls `make` once, so it may open files.

        It is also called once here, for the length.
        """
        return cls._read(
            Factory(checks.function(make, "from_factory's argument")), "from_factory", name, foreign=True
        )

    @classmethod
    def from_generator(
        cls,
        generator: Callable[..., Any],
        output_types: Any = None,
        output_shapes: Any = None,
        args: Sequence[Any] | None = None,
        output_signature: Any = None,
        name: str | None = None,
    ) -> Self:
        """What `generator(*args)` yields. One worker runs it, and after a crash runs it again from its start."""
        if not callable(generator):
            raise PipelineError(
                f"from_generator takes a function that makes a generator, not {generator!r:.80}."
            )
        signature = checks.signature(output_signature, "output_signature")
        if output_types is not None:
            signature = spec_from(output_types, output_shapes)
        payload = Payload((generator, () if args is None else tuple(args), signature))
        return cls.range(1)._then(
            Generate, f"from_generator({checks.function_name(generator)})", name, payload=payload
        )

    @classmethod
    def counter(
        cls, start: int = 0, step: int = 1, dtype: DTypeLike = np.int64, name: str | None = None
    ) -> Self:
        """`start`, `start + step`, ... without end."""
        first, stride = checks.integer(start, "counter's start"), checks.integer(step, "counter's step")
        numbers = Range(first, stride, checks.LARGEST, checks.dtype(dtype, "counter's dtype"))
        return cls._make(
            Read, [], f"counter({start}, {step})", name, payload=Payload(numbers), length=INFINITE
        )

    @classmethod
    def random(
        cls, seed: int | None = None, rerandomize_each_iteration: bool | None = None, name: str | None = None
    ) -> Self:
        """Random numbers from 0 to 2**32 - 1, without end."""
        return cls.counter()._then(
            RandomNumbers, "random", name, **checks.rerandomizing(seed, rerandomize_each_iteration, "random")
        )


def _in_order(args: tuple[int, ...], named: dict[str, int | None]) -> tuple[int, ...]:
    """Return range's arguments as they are written without names."""
    given = {name: value for name, value in named.items() if value is not None}
    places = ["stop"] if len(args) == 1 and "stop" not in given else list(named)[: len(args)]
    if twice := [name for name in places if name in given]:
        raise PipelineError(f"range got {twice[0]} both by position and by name. Keep one.")
    given.update(zip(places, args, strict=True))
    if "stop" not in given:
        raise PipelineError("range needs a stop. For numbers without end, use counter(start, step).")
    if "step" in given:
        return given.get("start", 0), given["stop"], given["step"]
    return (given["start"], given["stop"]) if "start" in given else (given["stop"],)
