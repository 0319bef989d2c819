"""Specs, which describe the structure, shapes and dtypes of a dataset's elements."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import as_array
from feedline_protocol.elements.ragged import Ragged
from feedline_protocol.elements.structure import (
    leaves,
    map_leaves,
    outline,
    rebuild,
    same_container,
    zip_leaves,
)

Shape = tuple[int | None, ...]


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The shape and dtype of one leaf of an element. Specs are immutable, and compare by value.

    Args:
        shape: The dimensions, with `None` or -1 for an unknown one. `None` if their number is unknown too.
        dtype: Anything that `np.dtype` takes. Text and other objects have dtype `object`.
        name: Ignored. TensorFlow's class has this argument.

    Examples:
        >>> fl.TensorSpec([-1, 3], str)
        TensorSpec(shape=(None, 3), dtype=object)
    """

    shape: Shape | None
    dtype: np.dtype[Any]

    def __init__(
        self, shape: Iterable[int | None] | None, dtype: Any = np.float32, name: str | None = None
    ) -> None:
        dims = None if shape is None else tuple(None if n is None or n == -1 else int(n) for n in shape)
        resolved = np.dtype(dtype)
        object.__setattr__(self, "shape", dims)
        object.__setattr__(self, "dtype", np.dtype(object) if resolved.kind in "SUT" else resolved)

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype})"

    def allows(self, shape: Shape | None) -> bool:
        """Return whether `shape` is compatible with this spec. An unknown dimension matches any."""
        if self.shape is None or shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(self.shape) == len(shape) and all(a is None or b is None or a == b for a, b in pairs)

    def batched(self, size: int | None) -> "TensorSpec":
        """Return this spec with a new first dimension of `size`."""
        return TensorSpec(None if self.shape is None else (size, *self.shape), self.dtype)


@dataclass(frozen=True)
class DatasetSpec:
    """The spec of a leaf that is itself a dataset, such as a window.

    Args:
        element_spec: The spec of that dataset's elements.
    """

    element_spec: Any


ANYTHING = TensorSpec(None, object)


def spec_of(value: Any) -> Any:
    return map_leaves(_leaf_spec, value)


def _leaf_spec(leaf: Any) -> TensorSpec | DatasetSpec:
    if hasattr(type(leaf), "element_spec"):
        return DatasetSpec(leaf.element_spec)
    if type(leaf) is Ragged:
        values = as_array(leaf.values)
        return TensorSpec((len(leaf), None, *values.shape[1:]), values.dtype)
    array = as_array(leaf)
    return TensorSpec(array.shape, array.dtype)


def common_spec(specs: list[Any]) -> Any:
    """Return the tightest spec that covers all of `specs`. Raises ValueError if their structures differ."""
    return zip_leaves(_common_leaf, specs)


def _common_leaf(specs: list[Any], path: str) -> TensorSpec | DatasetSpec:
    if all(isinstance(spec, DatasetSpec) for spec in specs):
        return DatasetSpec(common_spec([spec.element_spec for spec in specs]))
    if any(isinstance(spec, DatasetSpec) for spec in specs):
        raise ValueError(f"element{path} is a dataset in only some samples")
    dtype = np.result_type(*{spec.dtype for spec in specs})
    shapes = {spec.shape for spec in specs}
    if None in shapes or len(set(map(len, shapes))) > 1:
        return TensorSpec(None, dtype)
    return TensorSpec([dims[0] if len(set(dims)) == 1 else None for dims in zip(*shapes, strict=True)], dtype)


def same_layout(first: Any, other: Any) -> bool:
    """Whether two specs have the same structure and dtypes."""
    try:
        return all(leaves(zip_leaves(lambda pair, _: _same_leaf(*pair), [first, other])))
    except ValueError:
        return False


def _same_leaf(first: Any, other: Any) -> bool:
    if isinstance(first, DatasetSpec) and isinstance(other, DatasetSpec):
        return same_layout(first.element_spec, other.element_spec)
    return type(first) is type(other) and first.dtype == other.dtype


def conform(value: Any, spec: Any, path: str = "") -> Any:
    """Return `value` with the dtypes of `spec`. Raises ValueError, which names `path`, if it does not fit."""
    if isinstance(spec, DatasetSpec):
        return value
    if not isinstance(spec, TensorSpec):
        if isinstance(spec, tuple | list) and isinstance(value, tuple | list):
            value = rebuild(() if isinstance(spec, tuple) else [], value)
        if not same_container(spec, value):
            raise ValueError(
                f"element{path} is {outline(value)}, but output_signature declares {outline(spec)}"
            )
        keys = spec if isinstance(spec, Mapping) else range(len(spec))
        return rebuild(spec, [conform(value[key], spec[key], f"{path}[{key!r}]") for key in keys])
    if type(value) is Ragged:
        if spec.shape is None:
            return Ragged(conform(value.values, spec, path), value.row_splits)
        if len(spec.shape) < 2 or spec.shape[0] not in (None, len(value)) or spec.shape[1] is not None:
            raise ValueError(
                f"element{path} is {len(value)} ragged rows, but output_signature declares {spec.shape}"
            )
        return Ragged(conform(value.values, TensorSpec(spec.shape[1:], spec.dtype), path), value.row_splits)
    if isinstance(value, list | tuple | range):
        value = np.array(value, object if spec.dtype.kind == "O" else None)
    array = as_array(value)
    is_tensor = tensors.is_any_tensor(value)
    if is_tensor and value.is_floating_point() and array.dtype.kind != "f" and array.dtype != spec.dtype:
        array = as_array(value := value.float())  # Arrays hold bfloat16 and the like as integer bits.
    if not spec.allows(array.shape):
        raise ValueError(f"element{path} has shape {array.shape}, but output_signature declares {spec.shape}")
    if array.dtype == spec.dtype:
        return value if spec.dtype.kind == "O" or is_tensor else array[()]
    if array.dtype.kind in "biuf" and spec.dtype.kind in "biufc":
        cast = array.astype(spec.dtype)
        if spec.dtype.kind in "fc" or np.array_equal(cast, array):
            return tensors.from_array(cast, cast.dtype.name) if is_tensor else cast[()]
    raise ValueError(f"element{path} has dtype {array.dtype}, but output_signature declares {spec.dtype}")
