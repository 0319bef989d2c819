"""Dataset's methods that gather elements into batches, windows and packed sequences."""

import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from feedline import checks
from feedline.compile.null_columns import null_columns
from feedline.dataset.base import has_certain_spec
from feedline.dataset.sources import SourceMethods
from feedline.debug import runs_in_place
from feedline_engine.operators.batching import Batch, CustomBatch, PaddedBatch, RaggedBatch, Rebatch
from feedline_engine.operators.bucketing import (
    BatchByTokens,
    BatchInTurn,
    BatchLikeLengths,
    Bucket,
    GroupByKey,
)
from feedline_engine.operators.packing import OVERFLOWS, Overflow, Pack, PackBestFit
from feedline_engine.operators.unbatching import Unbatch, first_dimension
from feedline_engine.operators.windowing import Window
from feedline_engine.plan import Payload
from feedline_engine.runtime import is_inside_pipeline
from feedline_protocol.errors import PipelineError

_MOST_LOOKAHEAD = 100_000


class BatchMethods(SourceMethods):
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Self:
        """Stack consecutive elements leaf by leaf. Text and other objects go into object arrays.

        Args:
            batch_size: How many elements a batch has.
            drop_remainder: Whether to drop a last batch that is short.
            num_parallel_calls: As in `map`.
            deterministic: As in `map`, but it has no effect without `num_parallel_calls`.
            name: A label for errors and statistics.
            collate_fn: Takes a list of elements and returns their batch, in place of stacking.

        Examples:
            >>> print(*Dataset.range(5).batch(2))
            [0 1] [2 3] [4]
        """
        if deterministic is not None and num_parallel_calls is None:
            if not runs_in_place():
                warnings.warn(
                    "batch's `deterministic` has no effect without `num_parallel_calls`.", stacklevel=2
                )
            deterministic = None
        fields = _batch_fields("batch", batch_size, drop_remainder)
        fields |= checks.parallelism(num_parallel_calls, deterministic, "batch")
        if collate_fn is None:
            return self._then(
                Batch, f"batch({batch_size})", name, null_columns=null_columns(self._plan), **fields
            )
        payload = Payload(checks.function(collate_fn, "batch's collate_fn"))
        title = f"batch({batch_size}, {checks.function_name(collate_fn)})"
        return self._then(CustomBatch, title, name, payload=payload, **fields)

    def unbatch(self, name: str | None = None) -> Self:
        """Split each element along its first axis. After a function of yours, the length becomes unknown.

        Args:
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.from_tensors([[1, 2], [3, 4]]).unbatch())
            [1 2] [3 4]
        """
        certain = not is_inside_pipeline() and has_certain_spec(self._plan)
        rows = first_dimension(self.element_spec) if certain else None
        return self._then(Unbatch, "unbatch", name, rows_each=rows)

    def rebatch(
        self, batch_size: int | Sequence[int], drop_remainder: bool = False, name: str | None = None
    ) -> Self:
        """Put the rows of batches into batches of another size.

        Args:
            batch_size: The new size, or a list of sizes that are used in turn.
            drop_remainder: Whether to drop a last batch that is short.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(6).batch(2).rebatch([1, 4]))
            [0] [1 2 3 4] [5]
        """
        rows, title = self.unbatch(name), f"rebatch({batch_size})"
        if np.iterable(batch_size):
            sizes = checks.integers(batch_size, "rebatch's batch_size", 1)
        else:
            sizes = (checks.integer(batch_size, "rebatch's batch_size", 1),)
        if not sizes:
            raise PipelineError("rebatch's list of sizes is empty.")
        drop = checks.flag(drop_remainder, "rebatch's drop_remainder")
        if len(set(sizes)) == 1:
            return rows._then(Rebatch, title, name, size=sizes[0], drop_remainder=drop)
        return rows._then(BatchInTurn, title, name, sizes=sizes, drop_remainder=drop)

    # Windows

    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Self:
        """Yield windows of elements, each as a Dataset. Tuples or dicts give a tuple or dict of datasets.

        Args:
            size: How many elements a window has.
            shift: How far apart windows start. The default is `size`.
            stride: How far apart the elements of one window are.
            drop_remainder: Whether to drop the last windows, which are short.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(4).window(3, shift=1).flat_map(lambda window: window.batch(3)))
            [0 1 2] [1 2 3] [2 3] [3]
        """
        fields = {
            "size": checks.integer(size, "window's size", 1),
            "shift": checks.integer(size if shift is None else shift, "window's shift", 1),
            "stride": checks.integer(stride, "window's stride", 1),
            "drop_remainder": checks.flag(drop_remainder, "window's drop_remainder"),
        }
        return self._then(Window, f"window({size})", name, payload=Payload(type(self)._window), **fields)

    def group_by_window(
        self,
        key_func: Callable[..., Any],
        reduce_func: Callable[[Any, Any], Any],
        window_size: int | None = None,
        window_size_func: Callable[[Any], Any] | None = None,
        name: str | None = None,
    ) -> Self:
        """Gather elements into a window for each key, and reduce each window as it fills.

        The windows that are left at the end are reduced in the order of their keys.

        Args:
            key_func: Takes an element, and returns a whole number or text.
            reduce_func: Takes a key and its window, a Dataset, and returns a Dataset of the elements to yield.
            window_size: How many elements fill a window.
            window_size_func: Takes a key and returns its window's size, in place of `window_size`.
            name: A label for errors and statistics.

        Examples:
            >>> print(*Dataset.range(7).group_by_window(lambda x: x % 2, lambda key, window: window.batch(3), 3))
            [0 2 4] [1 3 5] [6]
        """
        if (window_size is None) == (window_size_func is None):
            raise PipelineError("group_by_window takes either window_size or window_size_func.")
        size = checks.optional_integer(window_size, "window_size", 1)
        size_func = None if size else checks.function(window_size_func, "window_size_func")
        payload = Payload((checks.function(key_func, "key_func"), size_func, type(self)._window))
        windows = self._then(GroupByKey, "group_by_window", name, payload=payload, size=size)
        return windows.flat_map(reduce_func, name)

    # Sequences of differing lengths

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Self:
        """Batch, and pad each leaf to the longest in its batch.

        Args:
            batch_size: How many elements a batch has.
            padded_shapes: Shapes to pad to instead: one for all leaves, or in the element's structure.
            padding_values: What to pad with, given likewise. The default is 0 or empty text. Beside `input_ids`,
                `labels` get -100 and masks 0, unless a dict names them.
            drop_remainder: Whether to drop a last batch that is short.
            name: A label for errors and statistics.

        Examples:
            >>> Dataset.from_sequence([[1, 2, 3], [4]]).padded_batch(2, padding_values=-1).peek()[0].tolist()
            [[1, 2, 3], [4, -1, -1]]
        """
        fields = _batch_fields("padded_batch", batch_size, drop_remainder)
        fields["null_columns"] = null_columns(self._plan)
        payload = Payload((padded_shapes, padding_values))
        return self._then(PaddedBatch, f"padded_batch({batch_size})", name, payload=payload, **fields)

    def ragged_batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        row_splits_dtype: DTypeLike = np.int64,
        name: str | None = None,
    ) -> Self:
        """Batch with no padding. Arrays, which may differ in their first dimension, become an `fl.Ragged`.

        Args:
            batch_size: How many elements a batch has.
            drop_remainder: Whether to drop a last batch that is short.
            row_splits_dtype: The dtype of each Ragged's `row_splits`: int32 or int64.
            name: A label for errors and statistics.

        Examples:
            >>> print(Dataset.from_sequence([[1, 2, 3], [4]]).ragged_batch(2).peek()[0].row_splits)
            [0 3 4]
        """
        fields = _batch_fields("ragged_batch", batch_size, drop_remainder)
        fields["null_columns"] = null_columns(self._plan)
        dtype = checks.dtype(row_splits_dtype, "row_splits_dtype").name
        if dtype not in ("int32", "int64"):
            raise PipelineError(f"row_splits_dtype must be int32 or int64, not {dtype}.")
        return self._then(RaggedBatch, f"ragged_batch({batch_size})", name, splits_dtype=dtype, **fields)

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Self:
        """Make padded batches of elements of similar length, so that little padding is needed.

        Args:
            element_length_func: Takes an element, and returns its length.
            bucket_boundaries: Rising lengths that separate the buckets. A length on a boundary goes above it.
            bucket_batch_sizes: Each bucket's batch size: one more entry than there are boundaries.
            padded_shapes: As in `padded_batch`.
            padding_values: As in `padded_batch`.
            pad_to_bucket_boundary: Pad to one less than the boundary above. An element with none above fails.
            no_padding: Stack each batch as it is.
            drop_remainder: Whether to drop the short batches that are left at the end.
            name: A label for errors and statistics.

        Examples:
            >>> documents = Dataset.from_sequence([[1], [2, 2, 2], [3, 3], [4, 4, 4]])
            >>> [batch.tolist() for batch in documents.bucket_by_sequence_length(len, [3], [2, 2])]
            [[[1, 0], [3, 3]], [[2, 2, 2], [4, 4, 4]]]
        """
        boundaries = checks.integers(bucket_boundaries, "bucket_boundaries", 0)
        sizes = checks.integers(bucket_batch_sizes, "bucket_batch_sizes", 1)
        if len(sizes) != len(boundaries) + 1 or any(low >= high for low, high in pairwise(boundaries)):
            raise PipelineError(
                "bucket_boundaries must rise, and bucket_batch_sizes must have one more entry. "
                f"They are {boundaries} and {sizes}."
            )
        length_func = checks.function(element_length_func, "element_length_func")
        fields = {
            "payload": Payload((length_func, padded_shapes, padding_values)),
            "to_boundary": checks.flag(pad_to_bucket_boundary, "pad_to_bucket_boundary"),
            "no_padding": checks.flag(no_padding, "no_padding"),
            "drop_remainder": checks.flag(drop_remainder, "drop_remainder"),
        }
        return self._then(
            Bucket, "bucket_by_sequence_length", name, boundaries=boundaries, sizes=sizes, **fields
        )

    def batch_by_tokens(
        self,
        max_tokens: int,
        length_fn: Callable[..., Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        name: str | None = None,
        *,
        padding_values: Any = None,
        lookahead: int | None = None,
    ) -> Self:
        """Make padded batches of as many consecutive elements as fit into a number of tokens.

        Args:
            max_tokens: The most tokens in a batch, padding included: its rows times its longest length.
            length_fn: Takes an element, and returns its length. The default is that of its longest sequence.
            collate_fn: Takes a list of elements and returns their batch, in place of padding.
            name: A label for errors and statistics.
            padding_values: As in `padded_batch`.
            lookahead: Sorts so many elements at a time by length first, which leaves little padding.

        Examples:
            >>> [batch.tolist() for batch in Dataset.from_sequence([[1, 2, 3], [4], [5, 6]]).batch_by_tokens(4)]
            [[[1, 2, 3]], [[4, 0], [5, 6]]]
        """
        if collate_fn is not None and padding_values is not None:
            raise PipelineError("batch_by_tokens pads only without collate_fn. Give it or padding_values.")
        given = {"length_fn": length_fn, "collate_fn": collate_fn}
        functions = tuple(None if fn is None else checks.function(fn, what) for what, fn in given.items())
        payload = Payload(functions if padding_values is None else (*functions, padding_values))
        most = checks.integer(max_tokens, "max_tokens", 1)
        ahead = _lookahead_fields(lookahead, "batch_by_tokens")
        kind = BatchLikeLengths if ahead else BatchByTokens
        return self._then(kind, f"batch_by_tokens({most})", name, payload=payload, most=most, **ahead)

    def pack(
        self,
        length: int,
        overflow: Overflow = "split",
        eos: Any = None,
        pad: Any = 0,
        name: str | None = None,
        *,
        lookahead: int | None = None,
    ) -> Self:
        """Join documents into sequences of one length: dicts of `tokens`, `segment_ids` and `positions`.

        `segment_ids` counts a sequence's documents from 1, and is 0 on padding. `positions` starts from 0 in each.
        The fields of a dict are packed in parallel, under their own names.

        Args:
            length: How many tokens a sequence has.
            overflow: With "split", a document that does not fit goes on in the next sequence. Otherwise it starts
                the next, and "truncate", "drop" or "error" says what happens if it is longer than `length`.
            eos: A token to add after each document, or a dict with one for each field.
            pad: The token that fills a sequence up, or a dict with one for each field.
            name: A label for errors and statistics.
            lookahead: Chooses whole documents by best fit among the next so many, which leaves little padding.
                Only a document that is longer than `length` is then split.

        Examples:
            >>> for sequence in Dataset.from_sequence([[1, 2, 3], [4], [5, 6]]).pack(5, eos=9):
            ...     print(sequence["tokens"], sequence["segment_ids"], sequence["positions"])
            [1 2 3 9 4] [1 1 1 1 2] [0 1 2 3 0]
            [9 5 6 9 0] [1 2 2 2 0] [0 0 1 2 0]
        """
        checks.choice(overflow, "pack's overflow", OVERFLOWS)
        size, payload = checks.integer(length, "pack's length", 1), Payload((eos, pad))
        ahead = _lookahead_fields(lookahead, "pack")
        kind = PackBestFit if ahead else Pack
        return self._then(
            kind, f"pack({size})", name, payload=payload, length=size, overflow=overflow, **ahead
        )


def _lookahead_fields(given: Any, where: str) -> dict[str, int]:
    if given is None:
        return {}
    return {"lookahead": checks.integer(given, f"{where}'s lookahead", 1, _MOST_LOOKAHEAD)}


def _batch_fields(where: str, size: Any, drop_remainder: Any) -> dict[str, Any]:
    return {
        "size": checks.integer(size, f"{where}'s batch_size", 1),
        "drop_remainder": checks.flag(drop_remainder, f"{where}'s drop_remainder"),
    }
