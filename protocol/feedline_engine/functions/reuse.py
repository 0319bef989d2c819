"""Protects a function's results from its later calls, which may refill the same array, list or dict.

A result that something else still refers to is copied. Most results are new, so a worker checks many at once, after
the calls. A large array that is returned again and again and never changes is a constant: it is not copied, but made
read-only until the task ends, so that a write to it raises an error.
"""

import copy
import dataclasses
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum, auto
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_engine.functions.seeding import RunAgain
from feedline_protocol.elements.collate import LARGE
from feedline_protocol.elements.tensors import tensor_class

_MAX_CONSTANT_BYTES = 8 << 20
_CALLS_UNCHANGED = 16  # An array that is unchanged after this many calls counts as a constant.
_MAX_DEPTH = 16  # A structure may hold itself.
IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None), np.int64, np.int32, np.float32, np.float64})


class Results(Enum):
    """What a function's results have been so far."""

    NEW = auto()
    CONSTANT = auto()  # The results are new, apart from constant arrays.
    SHARED = auto()


@dataclasses.dataclass
class _Constants:
    arrays: dict[int, tuple[NDArray[Any], NDArray[Any]]]  # Each array, by id, has a copy of its bytes.
    calls: int = 0

    def are_all_of(self, shared: Iterable[Any]) -> bool:
        return all(id(_owner(part)) in self.arrays for part in shared)

    def unchanged(self) -> bool:
        return all(np.array_equal(_words(array), words) for array, words in self.arrays.values())


class ReuseGuard:
    def __init__(self) -> None:
        self.results: dict[Hashable, Results] = {}  # A function has an entry once its kind is known.
        self._constants: dict[Hashable, _Constants] = {}
        self._frozen: set[Hashable] = set()

    def protect(self, function: Hashable, box: list[Any], given: Any) -> Any:
        """Return the result in `box`, copied where it is shared. `box` must be the caller's only reference to it."""
        shared = [] if type(box[0]) in IMMUTABLE else shared_parts(box, [given])
        if shared or function not in self.results:
            self._learn(function, shared)
        return _copied(box[0], set(map(id, shared))) if shared else box[0]

    def freeze(self, function: Hashable) -> None:
        """Make a function's constants read-only until `thaw`."""
        self._frozen.add(function)
        for array, _ in self._constants[function].arrays.values():
            array.flags.writeable = False

    def check(self, function: Hashable, results: list[Any], given: list[Any]) -> None:
        """Raise RunAgain if any of the results of unprotected calls is shared."""
        shared = shared_parts(results, given)
        if shared and not (function in self._frozen and self._constants[function].are_all_of(shared)):
            self.results[function] = Results.SHARED
            raise RunAgain

    def check_constants(self, after_error: bool = False) -> None:
        """Raise RunAgain if a frozen array has changed, or if an error may be a write that was refused."""
        suspects = [each for each in self._frozen if after_error or not self._constants[each].unchanged()]
        if suspects:
            self.results |= dict.fromkeys(suspects, Results.SHARED)
            raise RunAgain

    def thaw(self) -> None:
        while self._frozen:
            for array, _ in self._constants[self._frozen.pop()].arrays.values():
                array.flags.writeable = True

    def _learn(self, function: Hashable, shared: list[Any]) -> None:
        if self.results.get(function) is Results.SHARED:
            return
        if function not in self._constants:
            owners = {id(owner): owner for owner in map(_owner, shared)}
            if not owners or not all(map(_may_be_constant, owners.values())):
                self.results[function] = Results.SHARED if owners else Results.NEW
                return
            self._constants[function] = _Constants({key: (a, _words(a).copy()) for key, a in owners.items()})
            self.results.pop(function, None)
        constants = self._constants[function]
        constants.calls += 1
        if not constants.are_all_of(shared) or (function not in self.results and not constants.unchanged()):
            self.results[function] = Results.SHARED
        elif constants.calls == _CALLS_UNCHANGED:
            self.results[function] = Results.CONSTANT


def shared_parts(results: list[Any], given: list[Any]) -> list[Any]:
    """Return the mutable parts of `results` that something else refers to, except the function's `given` inputs."""
    parts = _parts(results)
    if not parts:
        return []
    counts = list(map(sys.getrefcount, parts))
    shared = [part for part, count in zip(parts, counts, strict=True) if count > _ONE_REFERENCE]
    if views := [part for part in parts if isinstance(part, np.ndarray) and part.base is not None]:
        shared += _on_shared_arrays(views)
    if tensor := tensor_class():
        shared += [part for part in parts if isinstance(part, tensor) and _has_shared_storage(part)]
    distinct = {id(part): part for part in shared}
    shared = list(filter(_can_change, distinct.values()))
    if not shared:
        return []
    passed_on = set(map(_memory, _parts(given)))
    return [part for part in shared if _memory(part) not in passed_on]


def _parts(values: list[Any]) -> list[Any]:
    """Return the containers, arrays and tensors in `values`, at any depth."""
    parts: list[Any] = []
    for _ in range(_MAX_DEPTH):
        kinds = set(map(type, values))
        changeable = {kind for kind in kinds - IMMUTABLE if _is_container(kind) or _is_buffer(kind)}
        if not changeable:
            break
        if changeable != kinds:
            values = [value for value in values if type(value) in changeable]
        parts += values
        if changeable == {dict}:
            values = list(chain.from_iterable(map(dict.values, values)))
        elif changeable == {tuple}:
            values = list(chain.from_iterable(values))
        else:
            containers = set(filter(_is_container, changeable))
            values = [part for value in values if type(value) in containers for part in _contents(value)]
    return parts


def _is_container(kind: type) -> bool:
    return issubclass(kind, tuple | list | Mapping | SimpleNamespace) or dataclasses.is_dataclass(kind)


def _is_buffer(kind: type) -> bool:
    return issubclass(kind, (np.ndarray, bytearray, tensor_class()))


def _contents(container: Any) -> Iterable[Any]:
    if isinstance(container, list) and container and {type(container[0]), type(container[-1])} <= IMMUTABLE:
        return ()  # Looking through a long list of tokens would cost more than making it.
    if isinstance(container, dict):
        return dict.values(container)
    # Another mapping may make its values when they are asked for.
    return container if isinstance(container, tuple | list) else getattr(container, "__dict__", {}).values()


def _on_shared_arrays(views: list[Any]) -> list[Any]:
    bases = [view.base for view in views]
    counts, times = list(map(sys.getrefcount, bases)), Counter(map(id, bases))
    # Each view refers to its base, and so does its entry in `bases`.
    return [
        view
        for view, base, count in zip(views, bases, counts, strict=True)
        if count > _ONE_REFERENCE + 2 * (times[id(base)] - 1) or not _owns_memory(base)
    ]


def _owns_memory(base: Any) -> bool:
    if isinstance(base, tensor_class()):
        return _storage_users(base) == 1
    return base.base is None if isinstance(base, np.ndarray) else type(base).__name__ == "PyCapsule"


def _has_shared_storage(tensor: Any) -> bool:
    if not _is_dense(tensor):
        return False
    # A storage that cannot be resized is shared with a numpy array.
    if not tensor.untyped_storage().resizable():
        return True
    if tensor._base is None:
        return _storage_users(tensor) > 1
    bases = [tensor._base]
    return _storage_users(tensor) > 2 or max(map(sys.getrefcount, bases)) > _ONE_REFERENCE


def _is_dense(tensor: Any) -> bool:
    return tensor.is_cpu and tensor.layout is sys.modules["torch"].strided and not tensor.is_nested


def _storage_users(tensor: Any) -> int:
    storage = tensor.untyped_storage()  # This object counts as one.
    return int(sys.modules["torch"]._C._storage_Use_Count(storage._cdata)) - 1


def _can_change(part: Any) -> bool:
    if isinstance(part, np.ndarray):
        owner = _owner(part)
        return bool(part.flags.writeable or (isinstance(owner, np.ndarray) and owner.flags.writeable))
    return not isinstance(part, tuple) or any(map(_can_change, _parts(list(part))))


def _owner(part: Any) -> Any:
    while isinstance(part, np.ndarray) and isinstance(part.base, np.ndarray):
        part = part.base
    return part


def _memory(part: Any) -> int:
    """Return a number that all views of one array or tensor have in common."""
    if isinstance(part, tensor_class()) and _is_dense(part):
        return int(part.untyped_storage().data_ptr())
    return id(_owner(part))


def _may_be_constant(owner: Any) -> bool:
    return (
        type(owner) is np.ndarray
        and owner.flags.owndata
        and owner.flags.c_contiguous
        and owner.dtype.kind in "biufc"
        and LARGE <= owner.nbytes <= _MAX_CONSTANT_BYTES
    )


def _words(array: NDArray[Any]) -> NDArray[Any]:
    return array.reshape(-1).view(np.uint8 if array.nbytes % 8 else np.uint64)


def _copied(value: Any, shared: set[int] | None, depth: int = 0) -> Any:
    """Copy the parts whose ids are in `shared`, and all that they hold. None stands for all parts."""
    inner = None if shared is None or id(value) in shared else shared
    if _is_buffer(type(value)):
        if inner is not None:
            return value
        return value.detach().clone() if isinstance(value, tensor_class()) else value.copy()
    if not _is_container(type(value)) or depth == _MAX_DEPTH:
        return value
    if isinstance(value, tuple | list):
        if not _contents(value):
            return value[:] if type(value) is list else value
        items = [_copied(item, inner, depth + 1) for item in value]
        if isinstance(value, tuple):
            return tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)
        value = copy.copy(value)
        value[:] = items
        return value
    if not isinstance(value, dict) and not hasattr(value, "__dict__"):
        return value
    value = copy.copy(value)
    entries = value if isinstance(value, dict) else vars(value)
    for name, item in list(entries.items()):
        entries[name] = _copied(item, inner, depth + 1)
    return value


def _count_one_reference() -> int:
    results = [bytearray()]
    parts = _parts(results)
    return max(map(sys.getrefcount, parts))


#: What `sys.getrefcount` gives, mapped over a list, for an object that one other place refers to.
_ONE_REFERENCE = _count_one_reference()
