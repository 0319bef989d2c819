"""Settings that a trainer changes and a pipeline's functions read."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from feedline_engine.runtime import running_variables
from feedline_protocol.errors import PipelineError

_values: dict[str, Any] = {}


def snapshot() -> dict[str, Any]:
    """Return the values of all Variables, for an iteration that is starting."""
    running = running_variables()
    return {name: _copy_of(name) for name in list(_values)} if running is None else dict(running)


def _copy_of(name: str) -> Any:
    try:
        return deepcopy(_values[name])
    except TypeError as error:
        raise PipelineError(
            f"each iteration takes a copy of every Variable, but Variable({name!r}) has none: {error}. "
            "Assign it plain data, such as a number or an array."
        ) from None


def _in_force() -> Mapping[str, Any]:
    running = running_variables()
    return _values if running is None else running


class Variable:
    """A setting that the trainer changes and a pipeline's functions read.

    An iteration sees the value that it started with, and its checkpoints hold that value.

    Args:
        name: Variables of one name in a process are one variable, so any module may define it.
        initial: If given, this is assigned at once, except inside a pipeline's function.

    Examples:
        >>> size = fl.Variable("crop size", 2)
        >>> crops = Dataset.from_tensors([1, 2, 3]).map(lambda row: row[: size.read()])
        >>> started = iter(crops)
        >>> size.assign(3)
        >>> print(next(started), *crops)
        [1 2] [1 2 3]
    """

    def __init__(self, name: str, initial: Any = None) -> None:
        if not isinstance(name, str) or not name:
            raise PipelineError(f"a Variable's first argument is its name, not {name!r:.80}.")
        self.name = name
        self._initial = initial
        # A pipeline's function may import the module that defines this. That must not undo an `assign`.
        if initial is not None and running_variables() is None:
            _values[name] = initial

    def assign(self, value: Any) -> None:
        """Set the value for the iterations that start from now on. A pipeline's function cannot call this.

        Args:
            value: Plain data, such as a number or an array. Each iteration takes a copy.
        """
        if running_variables() is not None:
            raise PipelineError(
                f"a pipeline's function cannot assign {self!r}. Use scan to carry state along."
            )
        _values[self.name] = value

    def is_initialized(self) -> bool:
        """Return whether the variable has a value."""
        return self.name in _in_force() or self._initial is not None

    def read(self) -> Any:
        """Return the value: in a pipeline's function, the one that its iteration started with."""
        if not self.is_initialized():
            raise PipelineError(f"{self!r} has no value. Give it `initial`, or assign one before iterating.")
        return _in_force().get(self.name, self._initial)

    def __fingerprint__(self) -> Any:
        return self.name, self.read() if self.is_initialized() else None

    def __repr__(self) -> str:
        return f"Variable({self.name!r})"
