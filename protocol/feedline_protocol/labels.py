"""The `labels` of a language model, which count in the loss unless they are -100."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.structure import is_nested

#: The label that PyTorch's and Hugging Face's losses leave out.
IGNORED = -100


def label_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The dtype that holds such labels and IGNORED, or None if they are not numbers."""
    return np.dtype(np.int64) if dtype.kind == "u" else dtype if dtype.kind in "if" else None


class LabelPadding:
    """Stands for IGNORED as a padding value. Labels that are not numbers get the default."""


def with_label_padding(fields: Mapping[Any, Any], values: Any) -> Any:
    """Return the padding values of a dict's fields. Beside `input_ids`, a pad token is no label and no mask."""
    if "input_ids" not in fields:
        return values
    if not is_nested(values):
        values = {name: None if str(name).endswith(("mask", "masks")) else values for name in fields}
        values.pop("labels", None)
    if "labels" in fields and isinstance(values, Mapping) and values.get("labels") is None:
        return {**values, "labels": LabelPadding}
    return values


def repeat_tokens(labels: list[NDArray[Any]], tokens: list[NDArray[Any]]) -> bool:
    """Whether labels are the tokens themselves, apart from ignored ones. A model shifts such labels by one."""
    if any(ours.shape != theirs.shape for ours, theirs in zip(labels, tokens, strict=True)):
        return False
    joined = np.concatenate(labels)
    return bool(joined.size and ((joined == np.concatenate(tokens)) | (joined == IGNORED)).all())
