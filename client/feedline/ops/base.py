"""What all ops share.

An array op is written once, for a batch, and one element is a batch of one. The two paths can then differ
only where numpy's own loops depend on the length, which is what `exact` reports.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline_protocol import tensors
from feedline_protocol.collate import as_array
from feedline_protocol.structure import is_nested, outline, parts_of

Array: TypeAlias = NDArray[Any]

_PICK_ONE = "Pass component= to map, to say which part it acts on."


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    name: ClassVar[str]

    @property
    def __name__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        given = [
            each.name for each in fields(self) if each.repr and getattr(self, each.name) is not each.default
        ]
        return f"ops.{self.__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


class ArrayOp(Op, ABC):
    def __call__(self, *arguments: Any) -> Any:
        operands = self.operands(arguments)
        row = self.compute([self._array(operand)[None] for operand in operands])[0]
        if any(map(tensors.is_any_tensor, operands)) and isinstance(row, np.ndarray | np.number | np.bool_):
            ordered = np.array(row, order="C")  # torch has no negative strides
            return tensors.from_array(ordered, row.dtype.name)
        return row

    def batched(self, *arguments: Any) -> Any:
        """Give each row exactly what a call on it gives, or return NotImplemented."""
        batches = self.operands(arguments)
        if not all(map(_is_plain, batches)):
            return NotImplemented
        result = self.compute(batches)
        return result if self.exact(batches, result) else NotImplemented

    def operands(self, arguments: tuple[Any, ...]) -> list[Any]:
        """Pick the op's inputs from an element."""
        if len(arguments) != 1:
            raise TypeError(f"{self!r} takes one array, but the element is {outline(arguments)}. {_PICK_ONE}")
        return list(arguments)

    @abstractmethod
    def compute(self, batches: list[Array]) -> Array:
        """Compute the results for inputs whose first axis counts the elements. Never writes to them."""

    def exact(self, batches: list[Array], result: Array) -> bool:
        """Whether each row of `result` is sure to be what a batch of one gives."""
        return True

    def need(self, batch: Array, kinds: str, what: str) -> Array:
        if batch.dtype.kind not in kinds:
            seen = type(batch.flat[0]).__name__ if batch.dtype == object and batch.size else batch.dtype
            raise TypeError(f"{self!r} needs {what}, not {seen}. Convert the element first.")
        return batch

    def axis_of(self, axis: int, rank: int) -> int:
        """Return where an element's axis lies in the batch."""
        if not -rank <= axis < rank:
            raise ValueError(
                f"{self!r}: there is no axis {axis} in {rank} dimensions. Change the axis, or reshape first."
            )
        return axis % rank + 1

    def _array(self, value: Any) -> Array:
        if isinstance(value, list | tuple):
            return list_as_array(value)
        if is_nested(value):
            raise TypeError(f"{self!r} takes an array, but was given {outline(value)}. {_PICK_ONE}")
        array = as_array(value)
        if tensors.is_any_tensor(value) and tensors.to_array(value)[1] != array.dtype.name:
            raise TypeError(f"{self!r} runs on numpy, which has no {value.dtype}. Call .float() on it first.")
        return array


def components(arguments: tuple[Any, ...]) -> list[Any]:
    """Return the parts of an element, whether `map` unpacked it or not."""
    return list(parts_of(arguments[0]) if len(arguments) == 1 and is_nested(arguments[0]) else arguments)


def list_as_array(values: Any) -> Array:
    array = np.array(values)
    return np.array(values, object) if array.dtype.kind in "SU" else array


def small_float(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which TensorFlow divides values of `dtype`."""
    if dtype.kind not in "biu":
        return dtype
    return np.dtype(np.float32 if dtype.itemsize <= 2 else np.float64)


def is_repeatable(result: Array) -> bool:
    """Vector and scalar loops round complex products differently, and pass on different NaNs."""
    if result.dtype.kind == "f":
        return result.dtype.itemsize <= 8 and not (result.size and np.isnan(result.max()))
    return result.dtype.kind != "c"


def _is_plain(batch: Any) -> bool:
    """Whether a row, made into an array again, has the batch's dtype."""
    if type(batch) is not np.ndarray or not len(batch):
        return False
    if batch.dtype == object:
        return set(map(type, batch.flat)) <= {str, bytes}
    return batch.dtype.kind in "biufc" and batch.dtype.isnative and batch.dtype.char not in "gG"
