"""Pickles users' functions and values, and finds the culprit when one cannot be pickled."""

import inspect
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakSet

import cloudpickle
import numpy as np

from feedline_protocol import generators
from feedline_protocol.elements import tensors
from feedline_protocol.mapped_files import mapped_array

#: A script's module has the second name in a process that `multiprocessing` has spawned.
SCRIPTS = ("__main__", "__mp_main__")

_UNSHARED_MARSHAL = 2  # Later versions of marshal write bytes that depend on reference counts.
_MAX_SEARCHED = 1000  # The search for an unpicklable part looks at this many in each container.
_COMPARED_AT_ONCE = 1 << 20  # bytes
_SMALL_PICKLE = 1 << 12  # bytes
_MEMOISED = type(lru_cache(len))

# Classes of scripts and notebooks are pickled by value. These sets record which way each has gone.
_sent: WeakSet[type] = WeakSet()
_received: WeakSet[type] = WeakSet()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    #: Whether the pickle is a payload, which is loaded at once and on this machine, and so may name files.
    names_files = False

    def reducer_override(self, value: Any) -> Any:
        if self.names_files and (mapped := mapped_array(value)):
            return mapped.reduced()
        # torch's own pickle copies all of a view's storage, and never out of band.
        if tensors.is_tensor(value) and not value.requires_grad:
            return tensors.from_array, tensors.to_array(value)
        if type(value) is CodeType:  # cloudpickle would drop the file name that tracebacks need.
            return _reduce_code(value)
        if type(value) is np.memmap:
            return np.asarray, (np.asarray(value),)
        if type(value) is _MEMOISED and _is_in_no_module(value):  # pickle would send only its name.
            return _memoise, (value.__wrapped__, value.cache_parameters())
        if type(value) is cached_property:  # A cached_property holds a lock in Python 3.11.
            return cached_property, (value.func,), {"attrname": value.attrname}
        if generators.is_generator(value) and value in (own := generators.global_generators()):
            # A worker must use its own global generator, such as the one behind `from random import random`.
            return generators.global_generator, (own.index(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:
            make, arguments, state, _, _, fill = reduced
            _sent.add(value)
            return make, arguments, (fill, state), None, None, fill_class
        return reduced


def _is_in_no_module(fn: Any) -> bool:
    return fn.__module__ in SCRIPTS or "<" in getattr(fn, "__qualname__", "<")


def _memoise(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(fn)


def fill_class(kind: type, filling: tuple[Callable[[type, Any], Any], Any]) -> None:
    """Set the members of an unpickled class, unless this process defined it.

    Copies of its own methods would not see the script's globals. Saved datasets name this function.
    """
    if kind in _received or kind not in _sent:
        _received.add(kind)
        fill, state = filling
        fill(kind, state)


def _pickler(file: io.BytesIO, in_band: Callable[[pickle.PickleBuffer], bool] | None = None) -> Any:
    if getattr(script := sys.modules.get(SCRIPTS[1]), "__name__", None) == SCRIPTS[1]:
        cloudpickle.register_pickle_by_value(script)
    # Protocol 5 would bring read-only arrays back read-only.
    pickler = _Pickler(file, protocol=5 if in_band else 4, buffer_callback=in_band)
    pickler.names_files = in_band is not None
    return pickler


def dumps(value: Any, in_band: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """Pickle `value`. Buffers for which `in_band` is false stay out of the result."""
    _pickler(file := io.BytesIO(), in_band).dump(value)
    return file.getvalue()


def dumps_each(values: list[Any]) -> Iterator[bytes | Exception]:
    """Yield each value's pickle, or the error of pickling it. Making a pickler costs more than a small value does."""
    pickler = _pickler(file := io.BytesIO())
    for value in values:
        try:
            pickler.dump(value)
        except Exception as error:
            yield error
            pickler = _pickler(file := io.BytesIO())
            continue
        yield file.getvalue()
        if file.tell() > _SMALL_PICKLE:  # Its memo has grown, and would be slow to clear.
            pickler = _pickler(file := io.BytesIO())
        else:
            pickler.clear_memo()
            file.truncate(file.seek(0))


def same_bytes(one: Any, other: Any) -> bool:
    """Whether two buffers are equal. This takes little memory, however large they are."""
    old, new = np.frombuffer(one, np.uint8), np.frombuffer(other, np.uint8)
    return len(old) == len(new) and all(
        np.array_equal(old[start : start + _COMPARED_AT_ONCE], new[start : start + _COMPARED_AT_ONCE])
        for start in range(0, len(old), _COMPARED_AT_ONCE)
    )


def path_to_unpicklable(value: Any) -> str:
    """Name the variable that keeps `value` from being pickled, such as `reader.lock`. Empty if none is found."""
    path, seen = "", {id(value): value}
    while True:
        for step, part in islice(_parts(value), _MAX_SEARCHED):
            if id(part) not in seen and not can_pickle(part):
                if step[:1] == "." and not path[:1].isidentifier():  # No variable holds it: use its class.
                    path = "" if type(value).__module__.startswith("feedline") else type(value).__name__
                value = seen[id(part)] = part
                path = step if step.isidentifier() else path + step
                break
        else:
            return path if path[:1].isidentifier() else ""


def can_pickle(value: Any) -> bool:
    try:
        dumps(value, lambda _: False)
    except Exception:
        return False
    return True


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what `value` holds, each part with a variable's name or a suffix such as `.lock` or `[0]`."""
    if isinstance(value, FunctionType):
        code = value.__code__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable may not be assigned yet.
                yield name, cell.cell_contents
        yield from ((name, value.__globals__[name]) for name in _names(code) if name in value.__globals__)
        yield from ((name, given.default) for name, given in inspect.signature(value).parameters.items())
    elif isinstance(value, MethodType):
        yield from (("self", value.__self__), ("", value.__func__))
    elif isinstance(value, partial):
        yield from (("", value.func), ("args", value.args), *value.keywords.items())
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    else:
        yield from ((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())
        yield "", type(value)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    try:
        return marshal.loads, (marshal.dumps(code, _UNSHARED_MARSHAL),)
    except ValueError:  # Python 3.14 makes constants of slices, which that version of marshal cannot hold.
        return _with_constants, (code.replace(co_consts=()), code.co_consts)


def _with_constants(code: CodeType, constants: tuple[Any, ...]) -> CodeType:
    return code.replace(co_consts=constants)
