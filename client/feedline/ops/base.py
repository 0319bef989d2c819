"""What all ops share: how they are called, and constants that may be Variables.

An array op is written once, for a batch, and one element is a batch of one. The two paths can then differ
only where numpy's own loops depend on the length, which is what `exact` reports.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline import checks
from feedline.variable import Variable
from feedline_protocol.elements import tensors
from feedline_protocol.elements.collate import as_array
from feedline_protocol.elements.structure import is_nested, outline, parts_of
from feedline_protocol.errors import PipelineError

Array: TypeAlias = NDArray[Any]
Sizes: TypeAlias = int | Variable | Sequence[int | Variable]

_PYTHON_ZEROS = {"b": False, "i": 0, "u": 0, "f": 0.0, "c": 0j}
_PICK_ONE = "Pass component= to map, to say which part it acts on."


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A function for `map`. Fingerprints store each op's class name and fields, so do not rename them."""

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
        row = self.compute([self._element_array(operand)[None] for operand in operands])[0]
        if any(map(tensors.is_any_tensor, operands)) and isinstance(row, np.ndarray | np.number | np.bool_):
            ordered = np.array(row, order="C")  # Torch refuses negative strides.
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

    def require_kind(self, batch: Array, kinds: str, what: str) -> Array:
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

    def _element_array(self, value: Any) -> Array:
        if isinstance(value, list | tuple):
            return to_array(value)
        if is_nested(value):
            raise TypeError(f"{self!r} takes an array, but was given {outline(value)}. {_PICK_ONE}")
        array = as_array(value)
        if tensors.is_any_tensor(value) and tensors.to_array(value)[1] != array.dtype.name:
            raise TypeError(f"{self!r} runs on numpy, which has no {value.dtype}. Call .float() on it first.")
        return array


def components(arguments: tuple[Any, ...]) -> list[Any]:
    """Return the parts of an element, whether `map` unpacked it or not."""
    return list(parts_of(arguments[0]) if len(arguments) == 1 and is_nested(arguments[0]) else arguments)


def _is_plain(batch: Any) -> bool:
    """Whether a row, made into an array again, has the batch's dtype."""
    if type(batch) is not np.ndarray or not len(batch):
        return False
    if batch.dtype == object:
        return set(map(type, batch.flat)) <= {str, bytes}
    return batch.dtype.kind in "biufc" and batch.dtype.isnative and batch.dtype.char not in "gG"


def current(value: Any) -> Any:
    return value.read() if isinstance(value, Variable) else value


def constant(value: Any, what: str, scalar: bool = False) -> Any:
    """Check an operand, and copy it so that the caller's later changes do not reach the pipeline."""
    if isinstance(value, Variable):
        return value
    try:
        array = to_array(value)
    except ValueError:
        raise PipelineError(f"{what} must have rows of one length, not {value!r:.80}.") from None
    is_text = array.dtype == object and all(isinstance(item, str | bytes) for item in array.flat)
    if not (is_text or array.dtype.kind in "biufcmM") or (scalar and array.ndim):
        expected = "one number, one string" if scalar else "a number, a string, an array of them"
        raise PipelineError(f"{what} must be {expected} or a Variable, not {value!r:.80}.")
    return copy.deepcopy(value)


def to_array(value: Any) -> Array:
    if not isinstance(value, list | tuple):
        return as_array(value)
    array = np.array(value)
    return np.array(value, object) if array.dtype.kind in "SU" else array


def python_zero(value: Any) -> Any:
    """For a Python number or a list of them, return a zero of that kind. It adopts an array's dtype in numpy."""
    if type(value) in (bool, int, float, complex):
        return type(value)()
    return _PYTHON_ZEROS.get(to_array(value).dtype.kind) if isinstance(value, list | tuple) else None


def sizes(value: Any, what: str, least: int = -checks.LARGEST, open_ended: bool = False) -> Any:
    """Check one whole number or a list of them, and return a tuple. Variables stay unread."""
    if isinstance(value, Variable):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    checked: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        is_kept = isinstance(item, Variable) or (open_ended and item is None)
        checked.append(item if is_kept else checks.integer(item, what, least))
    return tuple(checked)


def current_sizes(
    value: Any, what: str, least: int = -checks.LARGEST, open_ended: bool = False
) -> tuple[Any, ...]:
    """Read the Variables in a result of `sizes`."""
    if isinstance(value, Variable):
        value = sizes(value.read(), what, least, open_ended)
    elif Variable in map(type, value):
        value = sizes([current(item) for item in value], what, least, open_ended)
    return tuple(value)


def dtype_of_kind(value: Any, what: str, kinds: str, expected: str) -> np.dtype[Any]:
    dtype = checks.dtype(value, what)
    if value is None or dtype.kind not in kinds or not dtype.isnative or dtype.char in "gG":
        raise PipelineError(f"{what} must be {expected}, not {value!r:.80}.")
    return dtype


def number_dtype(value: Any, what: str) -> np.dtype[Any]:
    return dtype_of_kind(value, what, "biufc", "bool or a type of number, such as float32")
