"""Packed batches in the form that attention over sequences of variable length takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.ops.base import Op
from feedline_engine.operators.packing import inputs_of
from feedline_protocol.elements.collate import as_array, like_inputs
from feedline_protocol.elements.padding import IGNORED
from feedline_protocol.elements.structure import outline


@dataclass(frozen=True, eq=False, repr=False)
class Unpad(Op):
    name = "unpad"

    def __call__(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping) or not {"segment_ids", "positions"} <= batch.keys():
            raise TypeError(f"ops.unpad takes what pack gives, or a batch of that, not {outline(batch)}.")
        used = as_array(batch["segment_ids"]) > 0
        fields = {name: as_array(field)[used][None] for name, field in batch.items() if name != "segment_ids"}
        positions = fields.pop("positions").astype(np.int64)
        starts = np.flatnonzero(positions[0] == 0)
        if tokens := inputs_of(fields):
            fields["input_ids"] = fields.pop(tokens).astype(np.int64)
            if "labels" not in fields:  # A document's first token must not be predicted from the one before.
                fields["labels"] = np.where(positions == 0, IGNORED, fields["input_ids"])
        if "labels" in fields and fields["labels"].dtype.kind in "iu":
            fields["labels"] = fields["labels"].astype(np.int64)
        fields.pop("attention_mask", None)  # With one, a model would attend across the documents.
        bounds = np.append(starts, positions.size).astype(np.int32)
        fields |= {"position_ids": positions, "cu_seqlens": bounds}
        given = [batch[tokens or "positions"]]
        made = {name: like_inputs(field, given) for name, field in fields.items()}
        return made | {"max_seqlen": int(np.diff(bounds).max(initial=0))}


def unpad() -> Unpad:
    """Join a packed batch into one row with no padding, as FlashAttention and Hugging Face's models take it.

    The result has `input_ids`, `labels` and `position_ids` of shape (1, tokens), the `int32` bounds between the
    documents as `cu_seqlens`, and `max_seqlen`. Where the documents had no labels, these are their tokens, with -100
    at the start of each.

    Examples:
        >>> batch = Dataset.from_sequence([[7, 8, 9], [5, 6]]).pack(4, "error").batch(2).map(fl.ops.unpad()).peek()[0]
        >>> print(batch["input_ids"], batch["position_ids"], batch["cu_seqlens"])
        [[7 8 9 5 6]] [[0 1 2 0 1]] [0 3 5]
    """
    return Unpad()
