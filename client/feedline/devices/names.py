"""A plan travels to the daemon and a device cannot, so a plan holds the device's name."""

import re
import sys
from typing import Any

from feedline.checks import require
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
