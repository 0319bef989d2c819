"""Naming a device in a plan, and turning an element's arrays into a framework's own."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.checks import require
from feedline_protocol.elements import tensors
from feedline_protocol.elements.ragged import Ragged
from feedline_protocol.elements.structure import map_leaves
from feedline_protocol.errors import PipelineError

_NAME = re.compile(r"jax(:[a-z]+(:\d+)?)?|[a-z_]+(:\d+)?")
_SHARDING = "jax sharding "

_shardings: dict[str, Any] = {}


def name_of(device: Any) -> str:
    """Return the string that stands for a device in a plan."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if isinstance(device, str) and _NAME.fullmatch(device) and not re.fullmatch(r"jax:\d+", device):
        return device
    if torch and isinstance(device, torch.device):
        return str(device)
    if jax and isinstance(device, jax.Device):
        if device not in (local := jax.local_devices(backend=device.platform)):
            raise PipelineError(
                f"prefetch_to_device got {device!r} of another process. Use jax.local_devices()."
            )
        return f"jax:{device.platform}:{local.index(device)}"
    if jax and isinstance(device, jax.sharding.Sharding):
        known = (name for name, sharding in _shardings.items() if sharding == device)
        name = next(known, f"{_SHARDING}{id(device):x}")
        _shardings.setdefault(name, device)
        return name
    raise PipelineError(
        'prefetch_to_device takes a torch.device, a JAX Device or Sharding, or a name such as "cuda:0" or '
        f'"jax:gpu:0", not {device!r:.80}.'
    )


def is_jax(name: str) -> bool:
    return name.startswith(_SHARDING) or name.partition(":")[0] == "jax"


def jax_target(name: str) -> Any:
    if name.startswith(_SHARDING):
        if name not in _shardings:
            raise PipelineError(
                "this pipeline has a JAX Sharding of another process. Add prefetch_to_device in the trainer."
            )
        return _shardings[name]
    try:
        import jax
    except ModuleNotFoundError:
        raise PipelineError(f"prefetch_to_device({name}) needs JAX. Run: pip install jax") from None
    platform, _, number = name.removeprefix("jax").removeprefix(":").partition(":")
    try:
        return jax.local_devices(backend=platform or None)[int(number or 0)]
    except (RuntimeError, IndexError) as error:
        raise PipelineError(
            f"prefetch_to_device cannot find {name} ({error}). Choose from {jax.local_devices()}."
        ) from None


def torch_device(name: str) -> Any:
    require("torch", "torch")
    import torch

    try:
        return torch.empty(0, device=name).device  # This resolves "cuda" to the current device.
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PipelineError(
            f"prefetch_to_device cannot use the torch device {name!r} ({error!s:.300}). "
            'Name one that this machine has, such as "cpu".'
        ) from None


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
