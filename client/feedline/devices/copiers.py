"""Turning an element's arrays into a framework's own. Text and other objects stay as they are."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from feedline_protocol import tensors
from feedline_protocol.ragged import Ragged
from feedline_protocol.structure import map_leaves


class Copier(Protocol):
    def begin(self, element: Any) -> Callable[[], Any]:
        """Start copying. The result is called when the trainer takes the element, and returns it."""

    def wait(self) -> None:
        """Return once no copy needs this object to keep its source."""


def map_arrays(fn: Callable[[Any], Any], element: Any) -> Any:
    """Like `map_leaves`, but reach both parts of a Ragged."""
    return map_leaves(
        lambda leaf: Ragged(fn(leaf.values), fn(leaf.row_splits)) if type(leaf) is Ragged else fn(leaf),
        element,
    )


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc"


def _native(leaf: Any) -> Any:
    array = np.asarray(leaf)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_tensor(leaf: Any) -> Any:
    """A view of an array, unless it is laid out as torch cannot hold it."""
    if not _is_numeric(leaf):
        return leaf
    array = _native(leaf)
    odd = not array.flags.writeable or any(step < 0 or step % array.itemsize for step in array.strides)
    return tensors.from_array(array.copy() if odd else array, array.dtype.name)


class PlainCopier:
    """For every device but torch's CUDA ones: `place` is given each leaf."""

    def __init__(self, place: Callable[[Any], Any]) -> None:
        self._place = place

    def begin(self, element: Any) -> Callable[[], Any]:
        placed = map_arrays(self._place, element)
        return lambda: placed

    def wait(self) -> None:
        """Torch's copies have ended. JAX keeps an array, and so its block, while it copies it or uses it in place."""


def place_in_torch(device: Any, leaf: Any) -> Any:
    """On the CPU nothing is copied."""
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
