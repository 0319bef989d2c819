"""The sampled fingerprint, which tells whether a state belongs to a pipeline.

The user's functions and classes count by what they do, and a library's by name. Work is counted in steps of a few
microseconds, never by the clock, so that every process stops at the same place. Any change to that count, or to a
`__sampled_fingerprint__` method, voids the states that users have stored.
"""

import dis
import hashlib
import inspect
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import islice
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from feedline.fingerprint import common
from feedline.fingerprint.common import ATOMS, SAMPLED_ITEMS, WHOLE_BYTES, WHOLE_ITEMS, encoded, spread
from feedline.fingerprint.modules import is_users, is_users_class, library_name, public_module
from feedline.fingerprint.sampled_objects import class_name, parts_of
from feedline_engine.functions.bytecode import cell_content, uses_of

_STEPS = 2400
_SAMPLE_STEPS = 300  # for a container that is too long to count whole
_RESERVED_STEPS = 100  # for each later part, so that a large value does not hide the settings after it
_DEFINITION_STEPS = 30  # for a function or class, however few are left
_DEFINITIONS = 400
_DEPTH = 80
_FEW_ITEMS = 32  # Up to this many are all visited.
_STEP_BYTES = 4096
_STEP_ITEMS = 16
_SORTED_MEMBERS = 10_000
_SMALL_DICT = 64
_DICT_REACH = 30_000  # entries from each end, since a dict cannot be read at an index
_MODULE_DEPTH = 4

_CALLING_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_MODULE_METADATA = frozenset({"__name__", "__file__", "__doc__", "__package__", "__spec__", "__builtins__"})
_MADE_FOR_TUPLES = frozenset({"__new__", "_make", "_replace", "_asdict", "_field_defaults"})


def sampled_fingerprint(value: Any) -> str:
    """Return 16 hex digits that are equal in any process for the same code, settings and sampled data."""
    return hashlib.sha256(_Sampler().digest(value, _STEPS)).hexdigest()[:16]


class _Sampler:
    """Each method is given the steps that it may use, or the `limit` that `_spent` may reach."""

    def __init__(self) -> None:
        self._spent = 0
        self._definitions_left = _DEFINITIONS
        self._defined: dict[int, tuple[Any, bytes]] = {}  # This holds each one, so that its id is not reused.
        self._depths: dict[int, int] = {}  # of the values that are being digested

    def digest(self, value: Any, steps: int) -> bytes:
        kind, limit = type(value), self._spent + steps
        if kind in ATOMS:
            return self._atom(value, limit)
        key = id(value)
        if key in self._defined:
            return self._defined[key][1]
        if key in self._depths:
            return encoded(("cycle", len(self._depths) - self._depths[key]))
        if len(self._depths) >= _DEPTH:
            return encoded("deep")
        self._depths[key] = len(self._depths)
        try:
            if kind is FunctionType or issubclass(kind, type):
                return self._definition(value, steps)
            return self._compound(value, limit)
        except Exception:
            return encoded(("unread", class_name(kind)))
        finally:
            del self._depths[key]

    def _left(self, limit: int) -> int:
        return max(0, limit - self._spent)

    def _bytes_allowed(self, limit: int) -> int:
        return min(WHOLE_BYTES, (self._left(limit) + 1) * _STEP_BYTES)

    def _join(self, tag: str, parts: Sequence[Any], limit: int) -> bytes:
        """Digest every part. They share the steps that are left."""
        waiting = sum(type(part) not in ATOMS for part in parts)
        digests = []
        for part in parts:
            if type(part) in ATOMS:
                digests.append(self._atom(part, limit))
            else:
                waiting, left = waiting - 1, self._left(limit)
                reserved = waiting * min(_RESERVED_STEPS, left // (waiting + 1))
                digests.append(self.digest(part, left - reserved))
        self._spent += len(parts) // 4
        return _hashed(tag, digests)

    def _definition(self, value: Any, steps: int) -> bytes:
        if (name := _name_in_library(value)) is not None:
            digest = encoded(("library", name))
        elif self._definitions_left <= 0:
            return encoded("definition")
        else:
            self._definitions_left -= 1
            limit = self._spent + max(steps, _DEFINITION_STEPS)
            self._spent += 2
            parts = _class_parts(value) if isinstance(value, type) else _function_parts(value)
            digest = self._join("definition", parts, limit)
        self._defined[id(value)] = value, digest
        return digest

    def _compound(self, value: Any, limit: int) -> bytes:
        kind = type(value)
        exhausted = not self._left(limit)
        self._spent += 1
        if kind is list or kind is tuple:
            return self._items(kind.__name__, len(value), value, limit, exhausted)
        if kind is dict:
            return self._items("dict", len(value), _entries(value), limit, exhausted)
        if kind is np.ndarray:
            return self._array(value, limit, exhausted)
        if kind is set or kind is frozenset:
            return self._set(value, limit, exhausted)
        if exhausted:
            return encoded(("unread", class_name(kind)))
        self._spent += 1
        return self._join("object", parts_of(value), limit)

    def _atom(self, value: Any, limit: int) -> bytes:
        if type(value) in (str, bytes) and (length := len(value)) > _STEP_BYTES:
            if length > (allowed := self._bytes_allowed(limit)):
                starts, run = common.runs(length, 1, allowed)
                value = value[:0].join([value[start : start + run] for start in starts])
            self._spent += len(value) // _STEP_BYTES + (8 if len(value) < length else 0)
            value = length, value
        return encoded(value)

    def _items(self, tag: str, length: int, items: Sequence[Any], limit: int, exhausted: bool) -> bytes:
        steps = self._left(limit)
        if length > WHOLE_ITEMS:
            items, steps = _picked(items, SAMPLED_ITEMS), min(steps, _SAMPLE_STEPS)
        data, seen = common.encoded_if_plain(items, (steps + 4) * _STEP_ITEMS, self._bytes_allowed(limit))
        if data is not None:
            self._spent += seen // _STEP_ITEMS + len(data) // _STEP_BYTES
            return _hashed(f"plain {tag} {length}", [data])
        if exhausted:
            return encoded((tag, length))
        limit = self._spent + steps
        self._spent += seen // (4 * _STEP_ITEMS)
        if len(items) > _FEW_ITEMS:
            # A few items in depth tell more than the surface of many. The first item shows what one costs.
            start = self._spent
            self.digest(items[0], steps // 4)
            items = _picked(items, max(4, int(self._left(limit) / (self._spent - start + 0.25))))
        return self._join(f"{tag} {length}", items, limit)

    def _array(self, array: Any, limit: int, exhausted: bool) -> bytes:
        if names := array.dtype.names:  # The padding between fields is arbitrary.
            return self._join("records", [array.shape, names, [array[name] for name in names]], limit)
        tag = f"array {array.dtype.str} {array.shape}"
        if array.dtype.hasobject:
            items = (
                array.ravel() if array.size <= WHOLE_ITEMS else array.flat[spread(array.size, SAMPLED_ITEMS)]
            )
            return self._items(tag, array.size, items.tolist(), limit, exhausted)
        sample, allowed = array, self._bytes_allowed(limit)
        if array.nbytes > allowed:
            sample = array.flat[common.run_indices(array.size, array.itemsize, allowed)]
        data = common.array_bytes(sample)
        self._spent += 2 + len(data) // _STEP_BYTES + (16 if len(data) < array.nbytes else 0)
        return _hashed(tag, [data])

    def _set(self, members: Collection[Any], limit: int, exhausted: bool) -> bytes:
        """A set counts whole or by its size alone. It cannot be sampled, since its order differs between processes."""
        tag, count, left = f"set {len(members)}", len(members), self._left(limit)
        if count > min(_SORTED_MEMBERS, (left + 4) * 8):
            return encoded(tag)
        if common.encoded_if_plain(list(members), 8 * count, WHOLE_BYTES)[0] is not None:
            self._spent += count // 8
            return _hashed(tag, sorted(map(encoded, members)))
        if exhausted or count > left // 4:
            return encoded(tag)
        digests, definitions = [], self._definitions_left // count
        for member in members:
            # Each member starts from the same state, so that their order leaves no trace.
            apart = _Sampler()
            apart._definitions_left = definitions
            apart._defined, apart._depths = dict(self._defined), self._depths
            digests.append(apart.digest(member, left // count))
            self._spent += apart._spent
            self._definitions_left -= definitions - apart._definitions_left
        return _hashed(tag, sorted(digests))


def _hashed(tag: str, parts: Iterable[bytes]) -> bytes:
    return b"#" + hashlib.sha256(b"".join([tag.encode(), b":", *parts])).digest()


def _picked(items: Sequence[Any], most: int) -> Sequence[Any]:
    return items if len(items) <= most else [items[index] for index in spread(len(items), most)]


def _entries(mapping: dict[Any, Any]) -> list[Any]:
    """Return a small dict's keys and then its values, or some pairs of a large one."""
    if len(mapping) <= _SMALL_DICT:
        return [*mapping, *mapping.values()]
    if len(mapping) <= WHOLE_ITEMS:
        return list(mapping.items())
    reach = min(len(mapping) // 2, _DICT_REACH)
    ends = iter(mapping.items()), reversed(mapping.items())
    return [pair for end in ends for pair in islice(end, 0, reach, 2 * reach // SAMPLED_ITEMS)]


def _name_in_library(value: Any) -> str | None:
    """Return the name of a function or class that counts by its name alone, or else None."""
    if isinstance(value, type):
        return None if is_users_class(value) else class_name(value)
    inner = inspect.unwrap(value)
    if is_users(value.__globals__) or (isinstance(inner, FunctionType) and is_users(inner.__globals__)):
        return None
    is_closure = "<locals>" in value.__qualname__ and value.__closure__
    return None if is_closure else library_name(value.__module__, value.__qualname__)


def _function_parts(function: FunctionType) -> list[Any]:
    code, namespace = function.__code__, function.__globals__
    cells = list(map(cell_content, function.__closure__ or ()))
    if not is_users(namespace):
        home = public_module(namespace["__name__"])
        if wrapped := vars(function).get("__wrapped__"):
            return ["decorated", home, wrapped]
        settings = [cell for cell in cells if type(cell) in ATOMS or type(cell) is tuple or callable(cell)]
        return ["made", library_name(home, function.__qualname__), *settings]
    uses = uses_of(code)
    parts = [_code_digest(code), function.__defaults__, function.__kwdefaults__, vars(function) or None]
    # A global that the function assigns is a cache, which each process fills for itself.
    names = sorted(name for name in uses.read - uses.assigned - _MODULE_METADATA if name in namespace)
    for value in (*cells, *(namespace[name] for name in names)):
        parts += _reached(value, uses.attributes, _MODULE_DEPTH)
    return parts


def _reached(value: Any, attributes: Iterable[str], depth: int) -> list[Any]:
    """Return a value or, for one of the user's modules, what a function may read from it, such as `config.SIZE`."""
    if not issubclass(type(value), ModuleType):
        return [value]
    found = object.__getattribute__(value, "__dict__")  # Plain attribute access would load a lazy module.
    if not is_users(found):
        return [public_module(found["__name__"])]
    names = sorted(name for name in attributes if depth and name in found and not name.startswith("__"))
    return [part for name in names for part in (name, *_reached(found[name], attributes, depth - 1))]


@lru_cache(maxsize=4096)
def _code_digest(code: CodeType) -> bytes:
    constants, instructions = list(code.co_consts), bytearray(code.co_code)
    if constants and isinstance(constants[0], str) and 0 not in uses_of(code).own_constants:
        constants[0] = None  # It is the docstring.
    if "__firstlineno__" in code.co_names:  # The body of a class holds its line number.
        constants = [None if each == code.co_firstlineno else each for each in constants]
        for each in dis.get_instructions(code):  # Python 3.14 puts a small number in its instruction.
            if each.opname == "LOAD_SMALL_INT" and each.arg == code.co_firstlineno:
                instructions[each.offset + 1] = 0
                break
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    outline = bytes(instructions), code.co_exceptiontable, code.co_flags & _CALLING_FLAGS, counts, arguments
    return hashlib.sha256(encoded((outline, code.co_names, list(map(_constant, constants))))).digest()


def _constant(value: Any) -> bytes:
    if isinstance(value, CodeType):
        return _code_digest(value)
    if slice in map(type, value if type(value) is tuple else [value]):  # Python 3.14 makes these constants.
        return encoded(("slices", repr(value)))
    return encoded(sorted(map(_constant, value)) if isinstance(value, frozenset) else value)


def _class_parts(kind: type) -> list[Any]:
    parts: list[Any] = [kind.__name__, *kind.__bases__]
    is_named_tuple = kind.__bases__ == (tuple,) and "_fields" in vars(kind)
    generated = _MADE_FOR_TUPLES.union(vars(kind)["_fields"]) if is_named_tuple else ()
    for name, member in sorted(vars(kind).items()):
        if name not in generated and _is_written(name, member):
            parts += name, member
    return parts


def _is_written(name: str, member: Any) -> bool:
    """Whether the user wrote a member of a class. What Python adds differs between its versions."""
    is_descriptor = isinstance(member, GetSetDescriptorType | MemberDescriptorType)
    if is_descriptor or name in ("_abc_impl", "__annotate_func__"):
        return False
    if not (name.startswith("_") and name.endswith("_")):
        return True
    function = inspect.unwrap(member) if type(member) in (FunctionType, classmethod, staticmethod) else None
    return (
        isinstance(function, FunctionType)
        and is_users(function.__globals__)
        and not function.__code__.co_qualname.startswith("__create_fn__")  # `dataclass` made it.
    )
