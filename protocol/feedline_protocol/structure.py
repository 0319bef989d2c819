"""Walking the tuples, lists and dicts that elements are made of."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

_LONG_LIST = 16
_CONTAINERS = (tuple, list, dict, Mapping)
_SCALARS = (int, float, str, bytes, np.generic)


def is_nested(value: Any) -> bool:
    return type(value) is not np.ndarray and isinstance(value, _CONTAINERS)


def holds_sequences(value: Any) -> bool:
    """Like `is_nested`, where a list of numbers or words, as tokenisers return, is one leaf."""
    return is_nested(value) and not (type(value) is list and (not value or isinstance(value[0], _SCALARS)))


def with_arrays(element: Any) -> Any:
    """Make an array of each list of numbers or words."""
    return element if type(element) is np.ndarray else map_leaves(_sequence, element, holds_sequences)


def _sequence(leaf: Any) -> Any:
    if type(leaf) is not list:
        return leaf
    array = np.array(leaf, np.int64 if not leaf else object if isinstance(leaf[0], str | bytes) else None)
    return np.array(leaf, object) if array.dtype.kind in "SU" else array


def parts_of(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, Mapping) else value


def rebuild(like: Any, parts: Iterable[Any]) -> Any:
    """Make a container of the same kind as `like`."""
    if isinstance(like, Mapping):
        return dict(zip(like, parts, strict=True))
    if hasattr(like, "_fields"):
        return type(like)(*parts)
    return tuple(parts) if isinstance(like, tuple) else list(parts)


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


def zip_leaves(fn: Callable[[list[Any], str], Any], values: list[Any], path: str = "") -> Any:
    """Call `fn(leaves, path)` on the matching leaves of `values`, and give the results their structure."""
    first = values[0]
    nested = is_nested(first)
    kinds = set(map(type, values))
    if nested and len(kinds) == 1 and not isinstance(first, Mapping):
        suspect = len(set(map(len, values))) > 1
    else:
        suspect = nested or len(kinds) > 1
    if suspect:
        for number, value in enumerate(values):
            if not same_container(first, value) if nested else is_nested(value):
                raise ValueError(
                    f"element{path} is {outline(first)} in sample 0 but {outline(value)} in sample {number}. "
                    "Give every sample the same structure; a list counts as structure, an array does not."
                )
    if not nested:
        return fn(values, path)
    keys = first if isinstance(first, Mapping) else range(len(first))
    return rebuild(first, [zip_leaves(fn, [v[key] for v in values], f"{path}[{key!r}]") for key in keys])


def call(fn: Callable[..., Any], element: Any, *extra: Any) -> Any:
    """Call `fn` as tf.data does: a plain tuple is unpacked, and a named tuple is not."""
    return fn(*element, *extra) if type(element) is tuple else fn(element, *extra)


def rough_size(value: Any) -> int:
    """About how many bytes a value holds. The first item of a long list stands for all."""
    if type(value) is list and len(value) > _LONG_LIST:
        return len(value) * rough_size(value[0])
    if is_nested(value):
        return sum(map(rough_size, parts_of(value)))
    return len(value) if isinstance(value, str | bytes) else array_bytes(value)


def array_bytes(leaf: Any) -> int:
    """The size of an array or the like. Any other leaf counts as a pointer."""
    try:
        size = getattr(leaf, "nbytes", None)
    except Exception:  # a sparse tensor's raises, as may any user's property
        size = None
    return size if isinstance(size, int) else 8
