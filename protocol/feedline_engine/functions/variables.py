"""Sending the values of the user's module and class variables to workers.

The trainer cannot know what a fresh import gives, so it sends every variable that its functions reach. A worker
replaces only those that differ from its own.
"""

import importlib
import mmap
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
from feedline_protocol.pickling import dumps, same_bytes

_ATOMS = (type(None), bool, int, float, str, bytes)
_OUTLINE_DEPTH = 4
_LARGE_BUFFER = 1 << 16  # bytes
_MISSING: Any = object()


@dataclass(eq=False)
class Value:
    """A variable's value, in a form that can be compared without being loaded."""

    #: What can be told of it without pickling, if it is code or cannot be pickled.
    outline: Any
    pickled: bytes = b""
    buffers: list[Any] = field(default_factory=list)
    #: Why it cannot be sent.
    refusal: str = ""
    #: Whether the functions make their own if need be, so that the trainer's need not be sent.
    optional: bool = False
    #: Shared by values that a worker has found to be equal, so that it compares them only once.
    mark: object = field(default_factory=object)

    @classmethod
    def of(cls, value: Any, optional: bool = False) -> "Value":
        buffers = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _LARGE_BUFFER:
                return True
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        if hasattr(type(value), "__get__") and not isinstance(value, FunctionType) and not callable(value):
            # A copy of a property's function would no longer see its module's variables.
            return cls(_outline(value), refusal="it is part of a class's definition")
        try:
            pickled = dumps(_by_file_name(value), in_band)
        except Exception as error:
            return cls(_outline(value), refusal=str(error), optional=optional)
        return cls(_outline(value) if isinstance(value, FunctionType) else None, pickled, buffers)

    def equals(self, other: "Value") -> bool:
        return (
            (self.outline, self.pickled) == (other.outline, other.pickled)
            and len(self.buffers) == len(other.buffers)
            and all(map(same_bytes, self.buffers, other.buffers))
        )

    def checksum(self) -> int:
        """Equal for equal values, and seldom for others. It samples large arrays."""
        samples = [buffer[:: len(buffer) // _LARGE_BUFFER | 1].tobytes() for buffer in self.buffers]
        return zlib.crc32(b"".join([repr(self.outline).encode(), self.pickled, *samples]))


#: In a worker: the trainer's value that each variable was last made to agree with.
_agreed: dict[Place, Value] = {}
_memoised: set[Any] = set()


def install(values: Mapping[Place, Value]) -> None:
    """Make this process's variables agree with the trainer's."""
    stale = {}
    for place, value in values.items():
        last = _agreed.get(place)
        if last and (last.mark is value.mark or last.equals(value)):
            value.mark = last.mark
        else:
            stale[place] = value
    # All modules are imported before any is changed, as in the trainer, where one may compute from another.
    holders = {place: _holder(place) for place in stale}
    changed = [_install(place, holders[place], value) for place, value in stale.items()]
    members = [_read(holder, place) for place, holder in holders.items()]
    _memoised.update(member for member in members if hasattr(type(member), "cache_clear"))
    for function in _memoised if any(changed) else ():
        function.cache_clear()  # What it remembers may have come from the old values.


def _install(place: Place, holder: Any, value: Value) -> bool:
    own = _read(holder, place)
    differs = own is _MISSING or not value.equals(Value.of(own))
    is_unset = own is None or own is _MISSING or (isinstance(own, dict) and not own) or place in _agreed
    if differs and not (value.optional and is_unset):
        if value.refusal:
            raise _refused(place, value.refusal)
        try:
            new = pickle.loads(value.pickled, buffers=value.buffers)
            setattr(holder, place.name, new)
        except Exception as error:
            raise _refused(place, repr(error)) from error
        if new is own and value.outline != _outline(own):
            raise _refused(place, "it has the name of the function that it replaced")
    _agreed[place] = value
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


def _refused(place: Place, why: str) -> PipelineError:
    return PipelineError(
        f"{place} is not what importing {place.module} gives, and the trainer's value cannot be sent to the workers: "
        f"{why}. Set it as the module is imported, or make it inside the function that uses it."
    )


def _outline(value: Any, depth: int = _OUTLINE_DEPTH) -> Any:
    """Plain data counts by its value, and a library's object, such as a lock or a client, by its class alone."""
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
    """A file that is mapped into memory may be far too large to copy, and workers can map it themselves."""
    if type(value) is not np.memmap or value.mode not in ("r", "r+") or value.filename is None:
        return value
    whole: Any = value
    while not isinstance(whole.base, mmap.mmap):
        whole = whole.base
    start = whole.offset + value.ctypes.data - whole.ctypes.data
    return _MappedFile((str(value.filename), value.mode, value.shape, value.dtype, start, value.strides))


class _MappedFile(tuple[Any, ...]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _map_file, tuple(self)


def _map_file(path: str, mode: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode=mode), start, strides)
