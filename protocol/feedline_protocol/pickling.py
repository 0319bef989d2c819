"""Pickling of users' functions and values."""

import io
import marshal
import pickle
import sys
from collections.abc import Callable
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any
from weakref import WeakSet

import cloudpickle
import numpy as np

from feedline_protocol import tensors

#: A script's module has the second name in a process that `multiprocessing` has spawned.
SCRIPTS = ("__main__", "__mp_main__")

_UNSHARED_MARSHAL = 2  # later versions write bytes that depend on reference counts
_MEMOISED = type(lru_cache(len))

# Classes of scripts and notebooks travel by value.
_sent: WeakSet[type] = WeakSet()
_received: WeakSet[type] = WeakSet()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # torch's own pickle copies all of a view's storage, and never out of band.
        if tensors.is_tensor(value) and not value.requires_grad:
            return tensors.from_array, tensors.to_array(value)
        if type(value) is CodeType:  # cloudpickle would drop the file name that tracebacks need
            return marshal.loads, (marshal.dumps(value, _UNSHARED_MARSHAL),)
        if type(value) is np.memmap:
            return np.asarray, (np.asarray(value),)
        if type(value) is _MEMOISED and _is_in_no_module(value):  # pickle would send only its name
            return _memoise, (value.__wrapped__, value.cache_parameters())
        if type(value) is cached_property:  # it holds a lock in Python 3.11
            return cached_property, (value.func,), {"attrname": value.attrname}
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
    """Leave a class alone when it comes home: the copies of its methods would not see the script's globals.

    Saved datasets name this function.
    """
    if kind in _received or kind not in _sent:
        _received.add(kind)
        fill, state = filling
        fill(kind, state)


def dumps(value: Any, in_band: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """Pickle `value`. Buffers for which `in_band` is false stay out of the result."""
    file = io.BytesIO()
    if getattr(script := sys.modules.get(SCRIPTS[1]), "__name__", None) == SCRIPTS[1]:
        cloudpickle.register_pickle_by_value(script)
    # Protocol 5 would bring read-only arrays back read-only.
    _Pickler(file, protocol=5 if in_band else 4, buffer_callback=in_band).dump(value)
    return file.getvalue()
