"""Pickling of users' functions and values."""

import io
import marshal
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from feedline_protocol import tensors

_UNSHARED_MARSHAL = 2  # later versions write bytes that depend on reference counts


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # torch's own pickle copies all of a view's storage, and never out of band.
        if tensors.is_tensor(value) and not value.requires_grad:
            return tensors.from_array, tensors.to_array(value)
        if type(value) is CodeType:  # cloudpickle would drop the file name that tracebacks need
            return marshal.loads, (marshal.dumps(value, _UNSHARED_MARSHAL),)
        if type(value) is np.memmap:
            return np.asarray, (np.asarray(value),)
        return super().reducer_override(value)


def dumps(value: Any, in_band: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """Pickle `value`. Buffers for which `in_band` is false stay out of the result."""
    file = io.BytesIO()
    # Protocol 5 would bring read-only arrays back read-only.
    _Pickler(file, protocol=5 if in_band else 4, buffer_callback=in_band).dump(value)
    return file.getvalue()
