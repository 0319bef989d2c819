"""A leaf that a function of Feedline's own may return to `batch`, so that it is made in its row and never copied."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Deferred:
    """An array that `write(out)` makes, where `out` is contiguous."""

    __slots__ = ("dtype", "shape", "write")

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], write: Callable[[NDArray[Any]], None]
    ) -> None:
        self.shape, self.dtype, self.write = shape, dtype, write

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def array(self) -> NDArray[Any]:
        self.write(out := np.empty(self.shape, self.dtype))
        return out

    def __reduce__(self) -> Any:
        # A row that is stored before it is batched becomes an ordinary array.
        return self.array().__reduce__()
