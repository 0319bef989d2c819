"""Walks the tuples, lists and dicts that elements are made of."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.elements import tensors

EXACT_IN_FLOAT = 1 << 53
_LONG_LIST = 16
_CONTAINERS = (tuple, list, dict, Mapping)
_SCALARS = (int, float, str, bytes, np.generic)
_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64)
_PYTHON_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})


class ListValue(list[Any]):
    """A list that is one cell of a table, and must not be taken for structure. Caches name this class."""

    __slots__ = ()


def is_nested(value: Any) -> bool:
    return type(value) is not np.ndarray and isinstance(value, _CONTAINERS)


def holds_sequences(value: Any) -> bool:
    """Like `is_nested`, where a list of numbers or words, as tokenisers return, is one leaf."""
    return is_nested(value) and not (type(value) is list and (not value or isinstance(value[0], _SCALARS)))


def is_list_value(value: Any, parent: Any) -> bool:
    """Whether a list is one field's value, such as a row's words or messages, and not structure."""
    if type(value) is not list:
        return type(value) is ListValue
    if isinstance(parent, Mapping):
        return not _holds_arrays(value)
    # In `([x1, x2], y)` the list is structure, so that a model's inputs stay separate arrays.
    return isinstance(parent, tuple) and set(map(type, value)) - {dict} <= _PYTHON_SCALARS


def _holds_arrays(items: Any) -> bool:
    if _PYTHON_SCALARS.issuperset(map(type, items)):
        return False
    for item in items:
        if isinstance(item, list | tuple):
            if _holds_arrays(item):
                return True
        elif hasattr(item, "shape") and not isinstance(item, np.generic):
            return True
    return False


def map_fields(
    fn: Callable[[Any], Any], value: Any, nested: Callable[[Any], bool] = is_nested, parent: Any = None
) -> Any:
    """Like `map_leaves`, where a list that is a field's value is one leaf."""
    if type(value) is not np.ndarray and nested(value) and not is_list_value(value, parent):
        return rebuild(value, [map_fields(fn, part, nested, value) for part in parts_of(value)])
    return fn(value)


def with_arrays(element: Any) -> Any:
    """Make an array of each list of numbers or words, and of each list that is a field's value."""
    return element if type(element) is np.ndarray else map_fields(as_sequence, element, holds_sequences)


def as_sequence(leaf: Any) -> Any:
    """Return a list as an array, of numbers if it can be, and any other leaf as it is."""
    if not isinstance(leaf, list):
        return leaf
    if not leaf:
        return np.empty(0, np.int64)
    numbers = as_numbers(leaf)
    return np.fromiter(copy_value(leaf), object, len(leaf)) if numbers is None else numbers


def as_numbers(items: list[Any]) -> NDArray[Any] | None:
    """Return a rectangular list of numbers as an array, unless that would round one of them."""
    first: Any = items
    while type(first) in (list, tuple) and first:
        first = first[0]
    if not isinstance(first, _NUMBERS):
        return None
    try:
        array = np.array(items)
    except ValueError:
        return None
    if array.dtype.kind == "f" and array.itemsize >= 8 and (np.abs(array) >= EXACT_IN_FLOAT).any():
        rounds = any(type(item) is int and abs(item) > EXACT_IN_FLOAT for item in leaves(items))
        return None if rounds else array
    return None if array.dtype.kind in "OSU" else array


def copy_value(value: Any) -> Any:
    """Copy a list for a batch to own, since the arrays in it may be views of a cache's rows."""
    if type(value) is list and _PYTHON_SCALARS.issuperset(map(type, value)):
        return value[:]
    return map_leaves(_copy_array, value)


def _copy_array(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return leaf.detach().clone() if tensors.is_any_tensor(leaf) else leaf


def parts_of(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, Mapping) else value


def rebuild(like: Any, parts: Iterable[Any]) -> Any:
    """Make a container of the same kind as `like`."""
    if isinstance(like, Mapping):
        return dict(zip(like, parts, strict=True))
    if hasattr(like, "_fields"):
        return type(like)(*parts)
    if isinstance(like, tuple):
        return tuple(parts)
    return ListValue(parts) if type(like) is ListValue else list(parts)


def map_leaves(fn: Callable[[Any], Any], value: Any, nested: Callable[[Any], bool] = is_nested) -> Any:
    if nested(value):
        return rebuild(value, [map_leaves(fn, part, nested) for part in parts_of(value)])
    return fn(value)


def leaves(value: Any) -> Iterator[Any]:
    if is_nested(value):
        for part in parts_of(value):
            yield from leaves(part)
    else:
        yield value


def fill(like: Any, values: Iterable[Any]) -> Any:
    """Return `like` with its leaves replaced by `values`."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), like)


def outline(value: Any) -> str:
    """Describe a value's outermost container, for messages."""
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)!r:.200}"
    if is_nested(value):
        return f"a {'tuple' if isinstance(value, tuple) else 'list'} of {len(value)}"
    return f"a single {type(value).__name__}"


def same_container(first: Any, other: Any) -> bool:
    if isinstance(first, Mapping):
        return isinstance(other, Mapping) and first.keys() == other.keys()
    return isinstance(other, tuple if isinstance(first, tuple) else list) and len(first) == len(other)


def zip_leaves(fn: Callable[[list[Any], str], Any], values: list[Any]) -> Any:
    """Call `fn(leaves, path)` on the matching leaves of `values`, and give the results their structure."""
    return _zip(fn, values, "", False, None)


def zip_fields(fn: Callable[[list[Any], str], Any], values: list[Any]) -> Any:
    """Like `zip_leaves`, where a list that is a field's value is one leaf."""
    return _zip(fn, values, "", True, None)


def _zip(fn: Callable[[list[Any], str], Any], values: list[Any], path: str, fields: bool, parent: Any) -> Any:
    first = values[0]
    nested = is_nested(first)
    kinds = set(map(type, values))
    has_lists = fields and (list in kinds or ListValue in kinds)
    if has_lists and all(is_list_value(value, parent) or not is_nested(value) for value in values):
        return fn(values, path)
    if nested and len(kinds) == 1 and not isinstance(first, Mapping):
        may_differ = len(set(map(len, values))) > 1
    else:
        may_differ = nested or len(kinds) > 1
    if may_differ:
        for number, value in enumerate(values):
            matches = same_container(first, value) if nested else not is_nested(value)
            if not matches:
                raise ValueError(
                    f"element{path} is {outline(first)} in sample 0 but {outline(value)} in sample {number}. "
                    "Give every sample the same structure. If a list is one sequence, make it an array."
                )
    if not nested:
        return fn(values, path)
    keys = first if isinstance(first, Mapping) else range(len(first))
    parts = [_zip(fn, [v[key] for v in values], f"{path}[{key!r}]", fields, first) for key in keys]
    return rebuild(first, parts)


def call(fn: Callable[..., Any], element: Any, *extra: Any) -> Any:
    """Call `fn` as tf.data does: a plain tuple is unpacked, and a named tuple is not."""
    return fn(*element, *extra) if type(element) is tuple else fn(element, *extra)


def rough_size(value: Any) -> int:
    """Estimate how many bytes a value holds. The first item of a long list stands for all."""
    if type(value) is list and len(value) > _LONG_LIST:
        return len(value) * rough_size(value[0])
    if is_nested(value):
        return sum(map(rough_size, parts_of(value)))
    return len(value) if isinstance(value, str | bytes) else array_bytes(value)


def array_bytes(leaf: Any) -> int:
    """Return the size of an array or tensor. Any other leaf counts as a pointer."""
    try:
        size = getattr(leaf, "nbytes", None)
    except Exception:  # A sparse tensor's `nbytes` raises, and so may a user's property.
        size = None
    return size if isinstance(size, int) else 8
