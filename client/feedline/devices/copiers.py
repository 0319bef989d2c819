"""Turning an element's arrays into a framework's own, on a device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline_protocol.elements import tensors
from feedline_protocol.elements.ragged import Ragged
from feedline_protocol.elements.structure import map_leaves


def map_arrays(fn: Callable[[Any], Any], element: Any) -> Any:
    """Like `map_leaves`, but reach both parts of a Ragged."""

    def apply(leaf: Any) -> Any:
        return Ragged(fn(leaf.values), fn(leaf.row_splits)) if type(leaf) is Ragged else fn(leaf)

    return map_leaves(apply, element)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc"


def _native(leaf: Any) -> Any:
    array = np.asarray(leaf)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_tensor(leaf: Any) -> Any:
    """Return a numeric array as a tensor. It is copied only if torch cannot hold its layout."""
    if not _is_numeric(leaf):
        return leaf
    array = _native(leaf)
    must_copy = not array.flags.writeable or any(step < 0 or step % array.itemsize for step in array.strides)
    return tensors.from_array(array.copy() if must_copy else array, array.dtype.name)


class Copier:
    """Copies elements to a device by calling `place` on each leaf. Torch's CUDA devices have `CudaCopier`."""

    def __init__(self, place: Callable[[Any], Any]) -> None:
        self._place = place

    def begin(self, element: Any) -> Callable[[], Any]:
        """Start copying. Return a function that gives the copied element when the trainer takes it."""
        placed = map_arrays(self._place, element)
        return lambda: placed

    def wait(self) -> None:
        """Wait until no copy needs its source. Here, torch's copies have ended, and JAX keeps its own sources."""


def place_in_torch(device: Any, leaf: Any) -> Any:
    leaf = as_tensor(leaf)
    return leaf.to(device) if tensors.is_any_tensor(leaf) else leaf


def place_in_jax(target: Any, leaf: Any) -> Any:
    import jax

    if tensors.is_any_tensor(leaf):
        values, dtype = tensors.to_array(leaf)
        array = values.view(jax.numpy.dtype(dtype))
    elif _is_numeric(leaf):
        array = _native(leaf)
    else:
        return leaf
    if getattr(target, "is_fully_addressable", True):
        return jax.device_put(array, target)
    return jax.make_array_from_process_local_data(target, array)
