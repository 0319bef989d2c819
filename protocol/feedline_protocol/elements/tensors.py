"""Converts CPU torch tensors to arrays and back. torch is imported only when a tensor has to be made."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NUMPY_LACKS = ("bfloat16", "float8")


def tensor_class() -> Any:
    """Return `torch.Tensor` for `isinstance`, or `()`, which matches nothing, if torch is not imported."""
    return getattr(sys.modules.get("torch"), "Tensor", ())


def is_tensor(value: Any) -> bool:
    """Whether this is a plain CPU tensor, which an array and a dtype's name describe in full."""
    torch = sys.modules.get("torch")
    return (
        type(value) is getattr(torch, "Tensor", None)
        and value.is_cpu
        and value.layout is torch.strided  # type: ignore[union-attr]
        and not value.is_quantized
    )


def is_any_tensor(value: Any) -> bool:
    """Like `is_tensor`, but also true of subclasses that hold their own values, such as torchvision's."""
    torch: Any = sys.modules.get("torch")
    kind: Any = type(value)
    return (
        issubclass(kind, getattr(torch, "Tensor", ()))
        and value.is_cpu
        and value.layout is torch.strided
        and not value.is_quantized
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def to_array(tensor: Any) -> tuple[NDArray[Any], str]:
    """Return a view of a tensor, and the name of its dtype for `from_array`."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith(_NUMPY_LACKS):
        tensor = tensor.detach().view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))
    return tensor.numpy(force=True), name


def from_array(array: Any, name: str) -> Any:
    import torch

    tensor = torch.from_numpy(np.asarray(array))
    return tensor.view(getattr(torch, name)) if name.startswith(_NUMPY_LACKS) else tensor
