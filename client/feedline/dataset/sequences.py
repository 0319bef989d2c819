"""Methods that batch sequences of differing lengths."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from feedline import checks
from feedline.dataset.base import DatasetBase
from feedline.dataset.groups import batch_fields
from feedline_engine.operators.batching import PaddedBatch, RaggedBatch
from feedline_engine.operators.bucketing import BatchByTokens, Bucket
from feedline_engine.operators.packing import OVERFLOWS, Overflow, Pack
from feedline_engine.plan import Payload
from feedline_protocol.errors import PipelineError


class SequenceMethods(DatasetBase):
    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> Self:
        """Batch, padding each leaf to the longest in its batch or to `padded_shapes`.

        Beside `input_ids`, `labels` are padded with -100 and masks with 0, unless `padding_values` names them.
        """
        fields = batch_fields("padded_batch", batch_size, drop_remainder)
        payload = Payload((padded_shapes, padding_values))
        return self._then(PaddedBatch, f"padded_batch({batch_size})", name, payload=payload, **fields)

    def ragged_batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        row_splits_dtype: DTypeLike = np.int64,
        name: str | None = None,
    ) -> Self:
        """Batch with no padding: each array becomes a Ragged, and scalars are stacked."""
        fields = batch_fields("ragged_batch", batch_size, drop_remainder)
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
        """Make padded batches of elements of like length. A length on a boundary goes to the bucket above."""
        boundaries = checks.integers(bucket_boundaries, "bucket_boundaries", 0)
        sizes = checks.integers(bucket_batch_sizes, "bucket_batch_sizes", 1)
        if len(sizes) != len(boundaries) + 1 or any(low >= high for low, high in pairwise(boundaries)):
            raise PipelineError(
                "bucket_boundaries must rise, and bucket_batch_sizes must have one more entry. "
                f"They are {boundaries} and {sizes}."
            )
        return self._then(
            Bucket,
            "bucket_by_sequence_length",
            name,
            payload=Payload(
                (checks.function(element_length_func, "element_length_func"), padded_shapes, padding_values)
            ),
            boundaries=boundaries,
            sizes=sizes,
            to_boundary=checks.flag(pad_to_bucket_boundary, "pad_to_bucket_boundary"),
            no_padding=checks.flag(no_padding, "no_padding"),
            drop_remainder=checks.flag(drop_remainder, "drop_remainder"),
        )

    def batch_by_tokens(
        self,
        max_tokens: int,
        length_fn: Callable[..., Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        name: str | None = None,
        *,
        padding_values: Any = None,
    ) -> Self:
        """Make padded batches of consecutive elements, in which rows x longest is at most `max_tokens`.

        Args:
            max_tokens: The most tokens in a batch, padding included.
            length_fn: Gives an element's length. The default is that of its longest sequence.
            collate_fn: Makes a batch from a list of elements, in place of padding them.
            name: The operator's name in errors and statistics.
            padding_values: As in `padded_batch`.
        """
        if collate_fn is not None and padding_values is not None:
            raise PipelineError("batch_by_tokens pads only without collate_fn. Give it or padding_values.")
        given = {"length_fn": length_fn, "collate_fn": collate_fn}
        functions = tuple(None if fn is None else checks.function(fn, what) for what, fn in given.items())
        payload = Payload(functions if padding_values is None else (*functions, padding_values))
        most = checks.integer(max_tokens, "max_tokens", 1)
        return self._then(BatchByTokens, f"batch_by_tokens({most})", name, payload=payload, most=most)

    def pack(
        self,
        length: int,
        overflow: Overflow = "split",
        eos: Any = None,
        pad: Any = 0,
        name: str | None = None,
    ) -> Self:
        """Join documents into sequences of `length`: dicts of `tokens`, `segment_ids` and `positions`.

        "split" carries what does not fit into the next sequence. With "truncate", "drop" or "error" a
        document stays in one sequence, and the word says what happens to one that is longer than `length`.
        `labels` are padded with -100, and get no loss that their document alone would not have.
        """
        checks.choice(overflow, "pack's overflow", OVERFLOWS)
        size = checks.integer(length, "pack's length", 1)
        return self._then(
            Pack, f"pack({size})", name, payload=Payload((eos, pad)), length=size, overflow=overflow
        )
