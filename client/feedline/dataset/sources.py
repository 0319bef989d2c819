"""Dataset's methods that start a pipeline, from data or by joining other datasets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from feedline import checks
from feedline.compile.file_order import splits_node
from feedline.dataset.base import DatasetBase, common_class_names, has_certain_spec
from feedline.dataset.transforms import TransformMethods
from feedline.io.files import PathName, PathNames
from feedline.iteration.specs import spec_from
from feedline.sources.file_names import FileNames, matching_names
from feedline.sources.memory import Factory, Items, Owned, Range, Single, Slices
from feedline_engine.operators.expanding import Generate
from feedline_engine.operators.joining import MOST_STREAMS, Choose, Concatenate, Mix, Streams, Zip
from feedline_engine.operators.length_mixing import MixByLength, WithLength
from feedline_engine.operators.mapping import RandomNumbers
from feedline_engine.operators.ordering import Shuffle
from feedline_engine.operators.reading import Read
from feedline_engine.plan import INFINITE, Payload
from feedline_engine.source import Source, SplitSource
from feedline_protocol.elements.specs import same_layout
from feedline_protocol.elements.structure import is_nested, leaves, map_leaves, parts_of, rebuild
from feedline_protocol.errors import PipelineError


class SourceMethods(TransformMethods):
    @classmethod
    def _read(cls, source: Source | SplitSource, title: str, name: str | None, foreign: bool = False) -> Self:
        """Return a dataset of a source's records. `foreign` says that reading one runs a user's `__getitem__`."""
        if isinstance(source, SplitSource):
            return cls._make(partial(splits_node, Payload(source)), [], title, name)
        return cls._make(Read, [], title, name, payload=Payload(source), length=len(source), foreign=foreign)

    @classmethod
    def _window(cls, values: list[Any], spec: Any) -> Self:
        """Return one window's dataset. Payloads hold this method, so fingerprints depend on its name."""
        return cls(Read(title="window", payload=Payload(Owned(values, spec)), length=len(values)))

    # Numbers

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
        """Yield the numbers that Python's `range` gives for the same arguments.

        Args:
            *args: `stop`, or `start, stop`, or `start, stop, step`. Each may be given by name instead.
            start: The first number. The default is 0.
            stop: The number before which to end.
            step: The distance between numbers. The default is 1.
            output_type: The numbers' dtype.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(1, 10, step=4))
            1 5 9
        """
        if (start, stop, step) != (None, None, None):
            args = _positional_bounds(args, {"start": start, "stop": stop, "step": step})
        bounds = [checks.integer(argument, "range's argument") for argument in args]
        if not 1 <= len(bounds) <= 3 or bounds[2:] == [0]:
            raise PipelineError(
                f"range takes stop, or start, stop and a step that is not 0. It got {bounds}."
            )
        numbers, dtype = range(*bounds), checks.dtype(output_type, "range's output_type")
        source = Range(numbers.start, numbers.step, len(numbers), dtype)
        return cls._read(source, f"range({', '.join(map(str, bounds))})", name)

    @classmethod
    def counter(
        cls, start: int = 0, step: int = 1, dtype: DTypeLike = np.int64, name: str | None = None
    ) -> Self:
        """Count without end.

        Args:
            start: The first number.
            step: The distance between numbers.
            dtype: The numbers' dtype.
            name: A label for errors and statistics.
        """
        first, stride = checks.integer(start, "counter's start"), checks.integer(step, "counter's step")
        payload = Payload(Range(first, stride, checks.LARGEST, checks.dtype(dtype, "counter's dtype")))
        return cls._make(Read, [], f"counter({start}, {step})", name, payload=payload, length=INFINITE)

    @classmethod
    def random(
        cls, seed: int | None = None, rerandomize_each_iteration: bool | None = None, name: str | None = None
    ) -> Self:
        """Yield random whole numbers from 0 to `2**32 - 1`, without end.

        Args:
            seed: Fixes the numbers.
            rerandomize_each_iteration: Whether each epoch draws anew. By default it does only without a `seed`.
            name: A label for errors and statistics.
        """
        fields = _seed_fields("random", seed, rerandomize_each_iteration)
        return cls.counter()._then(RandomNumbers, "random", name, **fields)

    # Data

    @classmethod
    def from_tensor_slices(cls, tensors: Any, name: str | None = None) -> Self:
        """Yield the rows of arrays that are in memory. Do not change the arrays afterwards.

        Args:
            tensors: An array, or a tuple or dict of arrays of one length. A list counts as an array.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.from_tensor_slices(([[1, 2], [3, 4]], [0, 1])).map(lambda x, y: x + y))
            [1 2] [4 5]
        """
        return cls._read(Slices(tensors), "from_tensor_slices", name)

    @classmethod
    def from_tensors(cls, tensors: Any, name: str | None = None) -> Self:
        """Yield a single element.

        Args:
            tensors: The element. A list counts as an array.
            name: A label for errors and statistics.
        """
        return cls._read(Single(tensors), "from_tensors", name)

    @classmethod
    def from_sequence(cls, obj: Any, name: str | None = None) -> Self:
        """Yield the items of a list, a map-style PyTorch dataset or the like. The workers read them.

        Args:
            obj: Anything picklable with `__len__` and `__getitem__`.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.from_sequence(["to", "be"]))
            to be
        """
        return cls._read(Items(obj), "from_sequence", name, foreign=type(obj) not in (list, tuple, range))

    @classmethod
    def from_factory(cls, make: Callable[[], Any], name: str | None = None) -> Self:
        """Like `from_sequence(make())`, for an object that cannot be pickled, such as one with open files.

        Args:
            make: Returns the object. Each worker calls it once, and so does this process, for the length.
            name: A label for errors and statistics.
        """
        source = Factory(checks.function(make, "from_factory's argument"))
        return cls._read(source, "from_factory", name, foreign=True)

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
        """Yield what a generator yields. One worker runs it, and the operators after it run in parallel.

        After a crash or a resume, the generator runs again from its start, and skips what was delivered.

        Args:
            generator: A function that returns an iterable.
            output_types: The elements' dtypes: tf.data's older way to give `output_signature`.
            output_shapes: The shapes that go with `output_types`.
            args: The arguments for `generator`.
            output_signature: The elements' spec, if you want each to be cast to it or fail.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.from_generator(str.split, args=["to be"]))
            to be
        """
        if not callable(generator):
            raise PipelineError(
                f"from_generator takes a function that makes a generator, not {generator!r:.80}."
            )
        signature = checks.signature(output_signature, "output_signature")
        if output_types is not None:
            signature = spec_from(output_types, output_shapes)
        payload = Payload((generator, () if args is None else tuple(args), signature))
        title = f"from_generator({checks.function_name(generator)})"
        return cls.range(1)._then(Generate, title, name, payload=payload)

    @classmethod
    def from_source(cls, source: Source | SplitSource, *, name: str | None = None) -> Self:
        """Yield the records of a source of your own.

        Args:
            source: An `fl.Source` or an `fl.SplitSource`.
            name: A label for errors and statistics.
        """
        if not isinstance(source, Source | SplitSource):
            raise PipelineError(f"from_source takes a Source or a SplitSource, not {source!r:.80}.")
        return cls._read(source, name or type(source).__name__, name)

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
        """Yield the names that match now, as `str`. Hidden files and markers such as `_SUCCESS` are left out.

        A URL's login and signed query are left out of its names. Feedline's readers in this program still find them.

        Args:
            file_pattern: A path, glob or URL, or a list of them. Each must match. A folder is not entered.
            shuffle: False sorts all the names together. By default each epoch shuffles them anew.
            seed: Fixes the order, together with the epoch.
            name: A label for errors and statistics.
            storage_options: fsspec's options for URLs, such as credentials.
        """
        names = cls._read(FileNames(matching_names(file_pattern, storage_options)), "list_files", name)
        if checks.optional_flag(shuffle, "list_files' shuffle") is False:
            return names
        fields = {"buffer_size": None, "seed": checks.seed(seed, "list_files' seed"), "reshuffle": True}
        return names._then(Shuffle, "list_files' shuffle", None, **fields)

    @classmethod
    def load(
        cls,
        path: PathName,
        element_spec: Any = None,
        compression: str | None = None,
        reader_func: Any = None,
        name: str | None = None,
    ) -> Self:
        """Read what `save` wrote. The dataset is indexed, and has the saved `class_names`.

        Elements may be stored as pickles, which can run code, so load only folders that you trust.

        Args:
            path: The local folder.
            element_spec: If given, each element is cast to it, or fails.
            compression: Unused, because the folder records its own.
            reader_func: Unused, because reading is already parallel and ordered.
            name: A label for errors and statistics.
        """
        from feedline import storage

        saved, class_names = storage.open_saved(checks.folder(path, "load"))
        spec = checks.signature(element_spec, "load's element_spec")
        dataset = cls._read(saved if spec is None else storage.Conforming(saved, spec), "load", name)
        dataset.class_names = class_names
        return dataset

    # Joins

    @classmethod
    def zip(cls, *args: Any, datasets: Any = None, name: str | None = None) -> Self:
        """Yield the elements of several datasets side by side, until one of them ends.

        Args:
            *args: The datasets, or any one tuple or dict of them. The elements have that structure.
            datasets: The tuple or dict, given by name instead.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.zip(Dataset.range(3), Dataset.counter(10)).map(lambda a, b: a + b))
            10 12 14
        """
        if args and datasets is not None:
            raise PipelineError("zip takes its datasets either by position or as `datasets=`, not both.")
        if args:
            datasets = args[0] if len(args) == 1 else args
        given = _lists_as_tuples(datasets)
        inputs = _datasets(list(leaves(given)), "zip")
        return cls._make(Zip, inputs, "zip", name, payload=Payload(map_leaves(lambda _: None, given)))

    def concatenate(self, dataset: Self, name: str | None = None) -> Self:
        """Yield this dataset's elements, and then another's.

        Args:
            dataset: The other dataset. Its elements must have the same structure and dtypes.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(2).concatenate(Dataset.range(7, 9)))
            0 1 7 8
        """
        inputs = _compatible([self, dataset], "concatenate")
        joined = self._make(Concatenate, inputs, "concatenate", name)
        if isinstance(self._plan, Concatenate) and self._plan.name is None:  # A long chain stays one node.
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
        """Take each element from the dataset that the next number of `choice_dataset` names.

        Args:
            datasets: Datasets whose elements have one structure and dtype.
            choice_dataset: A dataset of indexes into `datasets`.
            stop_on_empty_dataset: Whether to end when a chosen dataset has run out, or to skip that choice.
            name: A label for errors and statistics.

        Examples:
            >>> low, high = Dataset.counter(), Dataset.counter(100)
            >>> print(*Dataset.choose_from_datasets([low, high], Dataset.range(2).repeat(2)))
            0 100 1 101
        """
        where = "choose_from_datasets"
        inputs = [*_compatible(datasets, where), *_datasets([choice_dataset], where)]
        stop = checks.flag(stop_on_empty_dataset, "stop_on_empty_dataset")
        chosen = cls._make(Choose, inputs, where, name, stop_on_empty=stop)
        chosen.class_names, _ = common_class_names(datasets)  # The choices are not among the elements.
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
        *,
        length_fn: Callable[..., Any] | None = None,
    ) -> Self:
        """Mix datasets: take each element from one that is drawn by weight.

        Args:
            datasets: Datasets whose elements have one structure and dtype.
            weights: A weight for each, or a Dataset with such a list for each draw. By default they are equal.
            seed: Fixes the draws.
            stop_on_empty_dataset: Whether to end when a drawn dataset has run out, or to go on with the others.
            rerandomize_each_iteration: Whether each epoch draws anew. By default it does only without a `seed`.
            name: A label for errors and statistics.
            length_fn: Takes an element and returns its length, such as `len` of its tokens. The weights are then
                shares of length. Nothing is drawn: the dataset that is furthest behind its share goes next.

        Examples:
            >>> low, high = Dataset.counter(), Dataset.counter(100)
            >>> print(*Dataset.sample_from_datasets([low, high], [3, 1], seed=0).take(8))
            0 1 2 3 4 5 100 6
        """
        where = "sample_from_datasets"
        inputs = _compatible(datasets, where)
        if length_fn is not None:
            if isinstance(weights, cls):
                raise PipelineError(
                    f"{where} takes length_fn only with fixed weights. Give a list of numbers."
                )
            measure = Payload(checks.function(length_fn, f"{where}'s length_fn"))
            inputs = [each._then(WithLength, "length_fn", None, payload=measure) for each in inputs]
        if isinstance(weights, cls):
            numbers = cls.random(seed, rerandomize_each_iteration)
            choices = cls.zip(weights, numbers).map(partial(_draw_by_weight, len(inputs)), name=name or where)
            return cls.choose_from_datasets(datasets, choices, stop_on_empty_dataset, name)
        given = np.ones(len(inputs)) if weights is None else weights
        shares = checks.weights(given, f"{where}'s weights", len(inputs))
        fields = {
            "weights": tuple(shares[shares > 0].tolist()),
            "stop_on_empty": checks.flag(stop_on_empty_dataset, "stop_on_empty_dataset"),
            # Datasets of weight 0 are not read, but a checkpoint keeps their positions.
            "zero_weighted": tuple(inputs[n]._plan for n in np.flatnonzero(shares == 0)),
            **_seed_fields(where, seed, rerandomize_each_iteration),
        }
        weighted = [inputs[n] for n in np.flatnonzero(shares)]
        if length_fn is None:
            return cls._make(Mix, weighted, where, name, **fields)
        return cls._make(MixByLength, weighted, where, name, drawn=0, **fields)

    @classmethod
    def from_streams(cls, make: Callable[[int], Any], count: int, name: str | None = None) -> Self:
        """Take an element from each of several endless datasets in turn.

        When the number of ranks divides `count`, each rank of a later `distribute` computes only its own streams.

        Args:
            make: Takes a number from 0 to `count - 1`, and returns that stream: an endless Dataset.
            count: How many streams there are.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.from_streams(lambda n: Dataset.counter(100 * n), 3).take(5))
            0 100 200 1 101
        """
        checks.function(make, "from_streams' first argument")
        numbers = range(checks.integer(count, "from_streams' count", 1, MOST_STREAMS))
        streams = [make(number) for number in numbers]
        for number, stream in enumerate(streams):
            if not isinstance(stream, DatasetBase):
                raise PipelineError(f"from_streams' function must return a Dataset, not {stream!r:.80}.")
            if (length := stream._plan.cardinality) >= 0:
                raise PipelineError(
                    f"from_streams needs endless datasets, but number {number} has {length:,} elements. "
                    "End each with repeat()."
                )
        _check_class_names(streams, "from_streams")
        return cls._make(Streams, streams, f"from_streams({checks.function_name(make)}, {count})", name)


def _positional_bounds(args: tuple[int, ...], named: dict[str, int | None]) -> tuple[int, ...]:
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


def _seed_fields(where: str, seed: Any, rerandomize: Any) -> dict[str, Any]:
    """As in tf.data, an operator with its own seed draws alike in each epoch unless told otherwise."""
    again = seed is None if rerandomize is None else checks.flag(rerandomize, "rerandomize_each_iteration")
    return {"seed": checks.seed(seed, f"{where}'s seed"), "rerandomize": again}


def _draw_by_weight(count: int, weights: Any, number: int) -> int:
    """Turn a random 32-bit number into an index. Payloads hold this function, so its name is stored."""
    edges = np.cumsum(checks.weights(weights, "the weights", count))
    return int(np.searchsorted(edges / edges[-1], number * 2.0**-32, "right"))


def _lists_as_tuples(given: Any) -> Any:
    if not is_nested(given):
        return given
    return rebuild(() if isinstance(given, list) else given, map(_lists_as_tuples, parts_of(given)))


def _datasets(given: Any, where: str) -> list[DatasetBase]:
    found: list[Any] = list(given) if isinstance(given, Sequence) else []
    if not found or not all(isinstance(dataset, DatasetBase) for dataset in found):
        raise PipelineError(f"{where} takes one or more Datasets, not {given!r:.200}.")
    return found


def _compatible(given: Any, where: str) -> list[DatasetBase]:
    """Check that datasets can form one stream. Specs are compared only if no user's function must run to tell."""
    found = _datasets(given, where)
    _check_class_names(found, where)
    specs = [dataset.element_spec for dataset in found if has_certain_spec(dataset._plan)]
    for spec in specs[1:]:
        if not same_layout(specs[0], spec):
            raise PipelineError(
                f"{where} needs elements of one structure and dtype, but got {specs[0]} and {spec}."
            )
    return found


def _check_class_names(datasets: list[DatasetBase], where: str) -> None:
    """Refuse to put datasets in one stream if a label would stand for two classes."""
    _, conflict = common_class_names(datasets)
    if conflict:
        raise PipelineError(
            f"{where} cannot join datasets whose class_names differ: {conflict}. Read the folders in one call, "
            "read_image_folder([a, b]), or give each the same class_names=. If you have mapped or dropped the "
            "labels yourself, set each dataset's class_names to the new list, or to None."
        )
