"""Sends the values of the user's module and class variables to workers.

The trainer cannot know what a fresh import gives, so it sends every variable that its functions reach. A worker
replaces only those that differ from its own.
"""

import importlib
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from types import FunctionType
from typing import Any

import numpy as np

from feedline_engine.functions.reach import Place, is_users_module
from feedline_protocol.errors import PipelineError
from feedline_protocol.mapped_files import MappedArray, mapped_array
from feedline_protocol.payloads import pickle_parts
from feedline_protocol.pickling import same_bytes

_ATOMS = (type(None), bool, int, float, str, bytes)
_OUTLINE_DEPTH = 4
_SAMPLED = 1 << 16  # A checksum reads about this many bytes of each buffer.
_MISSING: Any = object()


@dataclass(eq=False)
class Value:
    """A variable's value, in a form that can be compared without being loaded."""

    #: A summary to compare by, if the value is a function or cannot be pickled.
    outline: Any
    pickled: bytes = b""
    buffers: list[Any] = field(default_factory=list)
    #: This is empty if the value could be pickled.
    why_unsendable: str = ""
    #: Whether the functions assign the variable themselves, so that a worker can do without the trainer's value.
    optional: bool = False
    #: Values that a worker has found to be equal share this object, so that it compares them only once.
    token: object = field(default_factory=object)

    @classmethod
    def of(cls, value: Any, optional: bool = False) -> "Value":
        if hasattr(type(value), "__get__") and not isinstance(value, FunctionType) and not callable(value):
            # A copy of a property's function would no longer see its module's variables.
            return cls(_outline(value), why_unsendable="it is part of a class's definition")
        try:
            pickled, *large = pickle_parts(_by_file_name(value))
        except Exception as error:
            return cls(_outline(value), why_unsendable=str(error), optional=optional)
        buffers = [np.frombuffer(part, np.uint8) for part in large]
        return cls(_outline(value) if isinstance(value, FunctionType) else None, bytes(pickled), buffers)

    def equals(self, other: "Value") -> bool:
        return (
            (self.outline, self.pickled) == (other.outline, other.pickled)
            and len(self.buffers) == len(other.buffers)
            and all(map(same_bytes, self.buffers, other.buffers))
        )

    def checksum(self) -> int:
        """Return a number that is equal for equal values, and seldom for others. Large arrays are sampled."""
        samples = [buffer[:: len(buffer) // _SAMPLED | 1].tobytes() for buffer in self.buffers]
        return zlib.crc32(b"".join([repr(self.outline).encode(), self.pickled, *samples]))


#: In a worker, this holds the trainer's value that was last installed for each variable.
_installed: dict[Place, Value] = {}
_memoised: set[Any] = set()


def install(values: Mapping[Place, Value]) -> None:
    """Make this process's variables agree with the trainer's."""
    stale = {}
    for place, value in values.items():
        last = _installed.get(place)
        if last and (last.token is value.token or last.equals(value)):
            value.token = last.token
        else:
            stale[place] = value
    # All modules are imported before any is changed, as in the trainer, where one may compute from another.
    holders = {place: _holder(place) for place in stale}
    changed = [_install(place, holders[place], value) for place, value in stale.items()]
    members = [_read(holder, place) for place, holder in holders.items()]
    _memoised.update(member for member in members if hasattr(type(member), "cache_clear"))
    if any(changed):
        for function in _memoised:
            function.cache_clear()  # Its cached results may have come from the old values.


def _install(place: Place, holder: Any, value: Value) -> bool:
    own = _read(holder, place)
    differs = own is _MISSING or not value.equals(Value.of(own))
    is_unset = own is None or own is _MISSING or (isinstance(own, dict) and not own) or place in _installed
    if differs and not (value.optional and is_unset):
        if value.why_unsendable:
            raise _unsendable_error(place, value.why_unsendable)
        try:
            new = pickle.loads(value.pickled, buffers=value.buffers)
            setattr(holder, place.name, new)
        except Exception as error:
            raise _unsendable_error(place, repr(error)) from error
        if new is own and value.outline != _outline(own):
            raise _unsendable_error(place, "it has the name of the function that it replaced")
    _installed[place] = value
    return differs


def _holder(place: Place) -> Any:
    try:
        return reduce(getattr, filter(None, place.holder.split(".")), importlib.import_module(place.module))
    except (Exception, SystemExit) as error:
        raise PipelineError(
            f"a worker cannot load {place}, which the pipeline's functions use: {error!r}. It must be able to "
            "import each module that they come from."
        ) from error


def _read(holder: Any, place: Place) -> Any:
    if place.name in ("__defaults__", "__kwdefaults__"):
        return getattr(holder, place.name)
    return vars(holder).get(place.name, _MISSING)


def _unsendable_error(place: Place, why: str) -> PipelineError:
    return PipelineError(
        f"{place} is not what importing {place.module} gives, and the trainer's value cannot be sent to the workers: "
        f"{why}. Set it as the module is imported, or make it inside the function that uses it."
    )


def _outline(value: Any, depth: int = _OUTLINE_DEPTH) -> Any:
    """Summarise a value: plain data by its content, and a library's object, such as a lock, by its class alone."""
    kind = type(value)
    if kind in _ATOMS:
        return repr(value)
    if kind is FunctionType:
        return value.__code__.co_qualname
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.shape, zlib.crc32(np.ascontiguousarray(value).view(np.uint8).data)
    if not depth:
        return kind.__qualname__
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = [_outline(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)]
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    if isinstance(value, property | classmethod):
        return _outline(value.fget if isinstance(value, property) else value.__func__)
    if is_users_module(kind.__module__) or kind.__name__ in ("SimpleNamespace", "Namespace"):
        return kind.__qualname__, _outline(getattr(value, "__dict__", None), depth)
    return kind.__qualname__


def _by_file_name(value: Any) -> Any:
    """Replace a memory-mapped array by its file's name, so that writes to it are seen, whatever its size."""
    return _MappedFile(mapped) if (mapped := mapped_array(value, 1)) else value


class _MappedFile:
    def __init__(self, mapped: MappedArray) -> None:
        self._mapped = mapped._replace(stamp=(0, 0, 0))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._mapped.reduced()
