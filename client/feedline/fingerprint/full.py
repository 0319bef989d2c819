"""The full fingerprint: a digest of a plan's operators, and of all the code and data that they hold.

Hashing a pickle will not do, since its bytes depend on which objects are shared, on hash order and on line numbers.
"""

import ast
import hashlib
import inspect
import random
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from feedline.fingerprint.common import ATOMS, encoded, flat_parts, names_mapped_files, operators_of
from feedline.fingerprint.modules import HEAP_TYPE, Modules, is_installed
from feedline.stored_names import is_ours, stored_attributes, stored_name, stored_short_name
from feedline_engine.functions.bytecode import cell_content, uses_of
from feedline_engine.functions.context import changed_settings
from feedline_engine.functions.reach import Reach, is_importable
from feedline_engine.operators.tuning import WithOptions, options_of
from feedline_engine.plan import HasPlan, Node
from feedline_engine.process.modules import stamp
from feedline_engine.source import Source
from feedline_protocol.elements import tensors
from feedline_protocol.errors import PipelineError
from feedline_protocol.mapped_files import mapped_array

_ITEMS_AT_ONCE = 1 << 16
# These say where a class was written, appear only once it has been used, or repeat what its methods hold.
_IGNORED_MEMBERS = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__static_attributes__"),
    *("__slotnames__", "__annotations__", "_abc_impl", "_value2member_map_", "__dataclass_params__"),
    *("__dataclass_fields__", "__orig_bases__", "__parameters__", "__type_params__"),
    *("__annotate_func__", "__annotations_cache__"),
}
_NO_LITERAL = object()
_LARGE_FILE = 1 << 26

#: The digests of live sources that never change, by their id, `drawn` and `names_mapped_files`.
_frozen_digests: dict[tuple[int, bool, bool], bytes] = {}


def fingerprint(plan: Node, *, drawn: bool = False) -> str:
    """Return 32 hex digits that are equal in any process for the same unbound plan, functions and data.

    With `drawn`, the seeds that were drawn for operators without one count too.
    """
    return _Digester(drawn).plan(plan)[-16:].hex()


def cache_fingerprint(plan: Node, drawn: bool) -> tuple[str, dict[str, str]]:
    """Return a plan's fingerprint, and the settings and module variables that it misses but its functions see.

    Those cannot become part of the fingerprint, since users have stored it. A cache's key has them as an extra part.
    """
    digester = _Digester(drawn)
    digest = digester.plan(plan)[-16:].hex()
    if not (functions := [node.user for node in plan.walk() if node.runs_user_code]):
        return digest, {}
    reach = Reach.through_modules([Reach(functions)])
    missed = {name: repr(value) for name, value in changed_settings(of_values=True).items()}
    for place, value in reach.variables.items():
        if not place.holder and (place.module, place.name) not in digester.variables and _is_data(value):
            path = getattr(sys.modules[place.module], "__file__", None)
            written = _literals(path, stamp(path)).get(place.name, _NO_LITERAL) if path else _NO_LITERAL
            # A global that a function assigns is most often its own cache, unless the module set it to None.
            is_cache = place.name in reach.assigned_globals and written is not None
            if not is_cache and not _is_same_literal(written, value):
                with digester.lenient():
                    missed[str(place).rpartition("/")[2]] = digester.digest(value).hex()
    return digest, missed


def _is_data(value: Any) -> bool:
    """Whether a module's variable is other than code, which the module's text already stands for."""
    code = getattr(value, "__dict__", {}).get("__wrapped__", value)
    is_code = isinstance(code, FunctionType | type) and (code is not value or is_importable(code))
    return not is_code and not isinstance(value, ModuleType)


def _is_same_literal(written: Any, value: Any) -> bool:
    return type(written) is type(value) and repr(written) == repr(value)


@lru_cache(maxsize=256)
def _literals(path: str, _stamp: tuple[int, int]) -> dict[str, Any]:
    """Return the variables to which a module's text assigns a literal."""
    found = {}
    with suppress(OSError, SyntaxError, ValueError):
        for line in ast.parse(Path(path).read_bytes()).body:
            match line:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if value:
                    found[name] = _NO_LITERAL
                    with suppress(ValueError, TypeError):
                        found[name] = ast.literal_eval(value)
    return found


class _Unreadable(PipelineError):
    """An operator holds an object that has no digest."""


class _Digester:
    """Digests values by their content alone. Every tag and every order of parts here is stored by users."""

    def __init__(self, drawn: bool, remembers_sources: bool = True) -> None:
        #: The variables of the user's modules that the digests so far depend on, by module and name.
        self.variables: set[tuple[str, str]] = set()
        self._drawn, self._remembers_sources = drawn, remembers_sources
        self._modules = Modules()
        self._done: dict[int, tuple[Any, bytes]] = {}  # This holds each object, so that its id is not reused.
        self._depths: dict[int, int] = {}  # of the objects that are being digested
        self._lenient = self._saw_files = False

    def plan(self, plan: Node) -> bytes:
        stack: list[bytes] = []  # The digests of an operator's inputs are on top when its turn comes.
        for node, settings in operators_of(plan, self._drawn):
            if not isinstance(node, WithOptions):
                first = len(stack) - len(node.inputs)
                stack[first:] = [self._operator(node, stack[first:], settings)]
        options = options_of(plan)
        seed, seed_globals = options.get("seed"), bool(options.get("seed_globals"))
        drawn_seeds = None
        if self._drawn and seed_globals and seed is None:
            drawn_seeds = [node.drawn for node in plan.walk() if isinstance(node, WithOptions)]
        return self._join("plan", stack[0], seed, seed_globals, drawn_seeds)

    @contextmanager
    def lenient(self, allowed: bool = True) -> Iterator[None]:
        """Let locks and open files count by their type. That is safe where a module's text says how they are made."""
        before, self._lenient = self._lenient, self._lenient or allowed
        try:
            yield
        finally:
            self._lenient = before

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind in ATOMS or (kind in (tuple, list) and len(value) < 8 and ATOMS.issuperset(map(type, value))):
            return _plain(value)
        key = id(value)
        if key in self._done:
            return self._done[key][1]
        if key in self._depths:
            return self._join("cycle", len(self._depths) - self._depths[key])
        self._depths[key] = len(self._depths)
        try:
            digest = self._compound(value)
        finally:
            del self._depths[key]
        self._done[key] = value, digest
        return digest

    def _join(self, *parts: Any) -> bytes:
        return _hashed(map(self.digest, parts))

    def _operator(self, node: Node, inputs: list[bytes], settings: dict[str, Any]) -> bytes:
        if getattr(node, "parallel_calls", None) == 1 and node.calls_user:  # Such a function may keep state.
            settings["sequential"] = True
        try:
            return self._join(node.stored_name, inputs, settings)
        except _Unreadable:  # An inner dataset's operator has been named already.
            raise
        except Exception as error:
            why = "its objects are nested too deeply" if isinstance(error, RecursionError) else error
            raise _Unreadable(
                f"{node.label} cannot be fingerprinted: {why}. Make such objects inside the function, or give "
                "the class that holds them a __fingerprint__ method that returns what its output depends on."
            ) from error

    def _compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind is tuple or kind is list:
            return _hashed(self._sequence(kind.__name__, value))
        if kind is dict:
            return self._join("dict", list(value), list(value.values()))
        if issubclass(kind, Node):
            return self.plan(value)
        if issubclass(kind, HasPlan):
            return self._join("dataset", value._plan, getattr(value, "class_names", None))
        hook = getattr(kind, "__fingerprint__", None)
        if issubclass(kind, Source):
            if hook and not getattr(value, "fingerprint_is_fixed", False):
                self._saw_files = True
            elif value.frozen and self._remembers_sources:
                return self._frozen_source(value)
        if hook:
            return self._join("hook", stored_name(kind)[1], hook(value))
        if issubclass(kind, set | frozenset):
            return self._join("set", kind, sorted(map(self._member, value)), getattr(value, "__dict__", None))
        if kind is np.ndarray or kind is np.memmap:
            if names_mapped_files.get() and (mapped := mapped_array(value, _LARGE_FILE)):
                return self._join("mapped", repr(mapped))
            return self._array(np.asarray(value))
        if issubclass(kind, np.number | np.bool_):
            return self._join("scalar", value.dtype.str, value.tobytes())
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
            return self._join("tensor", kind, str(value.layout), *tensors.to_array(dense))
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            return self._code(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            return self._join("module", self._modules.describe(self._modules.spec_of(vars(value))))
        if kind is MethodType:
            return self._join("method", value.__func__, value.__self__)
        if kind is BuiltinFunctionType:
            return self._join("builtin", value.__qualname__, value.__module__, value.__self__)
        if issubclass(kind, cached_property):
            return self._join("cached_property", value.func)
        if issubclass(kind, Enum):
            return self._join("member", kind, value._name_, value._value_)
        if value is vars(random)["_inst"] or value is vars(np.random.mtrand)["_rand"]:
            return self._join("global generator", kind)  # `from random import random` holds one.
        return self._object(value)

    def _frozen_source(self, source: Source) -> bytes:
        key = id(source), self._drawn, names_mapped_files.get()
        if (digest := _frozen_digests.get(key)) is None:
            # With a digester of its own, the result does not depend on where the source was met.
            apart = _Digester(self._drawn, remembers_sources=False)
            digest = apart.digest(source)
            self.variables |= apart.variables
            if not apart._saw_files and not apart.variables:
                weakref.finalize(source, _frozen_digests.pop, key, None)
                _frozen_digests[key] = digest
        return digest

    def _sequence(self, tag: str, items: Any) -> Iterator[bytes]:
        yield _plain((tag, len(items)))
        for start in range(0, len(items), _ITEMS_AT_ONCE):
            part = items[start : start + _ITEMS_AT_ONCE]
            yield _plain(part) if ATOMS.issuperset(map(type, part)) else self._join(*part)

    def _member(self, value: Any) -> bytes:
        """Digest a set's member and forget what was in it, since a cycle's digest depends on where it is entered."""
        known = len(self._done)
        digest = self.digest(value)
        while len(self._done) > known:
            self._done.popitem()
        return digest

    def _array(self, array: NDArray[Any]) -> bytes:
        content: Any
        if array.dtype.names:  # The padding between fields is arbitrary.
            content = {name: array[name] for name in array.dtype.names}
        elif array.dtype.hasobject:
            content = array.ravel().tolist()
        else:
            content = _hashed(part.view(np.uint8) for part in flat_parts(array))
        return self._join("array", str(array.dtype), array.shape, content)

    def _object(self, value: Any) -> bytes:
        """Digest an object by the parts that pickling would send to a worker."""
        kind = type(value)
        try:
            reducer = cloudpickle.Pickler.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            if self._lenient:
                return self._join("opaque", stored_name(kind)[1])
            raise TypeError(
                f"it uses a {kind.__qualname__}, whose content cannot be read ({error})"
            ) from error
        if isinstance(reduced, str):  # It is pickled by name, as a function under lru_cache is.
            spec = self._modules.find(getattr(value, "__module__", None) or kind.__module__)
            return self._join(
                "global", reduced, self._modules.describe(spec), getattr(value, "__wrapped__", None)
            )
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if is_ours(kind.__module__) and isinstance(state, dict):
            state = stored_attributes(state)
        # Merely looking at a partial's `__dict__` turns the None in its state into an empty dict.
        if isinstance(value, partial) and state:
            state = (*state[:3], state[3] or None)
        return self._join("object", kind, make, arguments, state, list(items or ()), list(pairs or ()))

    def _code(self, code: CodeType) -> bytes:
        body = code.co_code, code.co_exceptiontable, code.co_flags & ~inspect.CO_NESTED
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        return self._join("code", body, counts, names, code.co_consts)

    def _function(self, function: FunctionType) -> bytes:
        code, namespace, modules = function.__code__, function.__globals__, self._modules
        spec = modules.spec_of(namespace)
        installed, home = is_installed(spec), modules.describe(spec)
        importable = spec is not None and _is_found_by_name(function)
        # A library's decorator may have given its wrapper the name of a user's function.
        if importable and installed and is_installed(modules.find(function.__module__)):
            return self._installed(function, home)
        with self.lenient(importable):
            cells = list(map(cell_content, function.__closure__ or ()))
            own = self._join(code, function.__defaults__, function.__kwdefaults__, cells, vars(function))
        if installed:
            return self._join("function", home, own)
        uses = uses_of(code)
        # A global that a module's function assigns is a cache, which each worker fills for itself.
        names = uses.read - uses.assigned if importable else uses.read
        used = {name: namespace[name] for name in sorted(names - {"__name__"}) if name in namespace}
        self.variables.update((namespace.get("__name__", ""), name) for name in used)
        with self.lenient(spec is not None):
            outside = self.digest(used)
        with self.lenient():
            reached = self.digest(
                [self._attributes(value, uses.attributes) for value in (*used.values(), *cells)]
            )
        return self._join(
            "function", home, own, outside, reached, modules.describe_imports(namespace, uses.imports)
        )

    def _attributes(self, value: Any, names: set[str]) -> dict[str, Any]:
        """Return what a function may read from one of the user's modules, such as `config.SIZE`."""
        if not isinstance(value, ModuleType) or is_installed(self._modules.spec_of(vars(value))):
            return {}
        self.variables.update((value.__name__, name) for name in names)
        return {name: vars(value)[name] for name in sorted(names & vars(value).keys()) if name[:2] != "__"}

    def _class(self, kind: type) -> bytes:
        spec = self._modules.find(kind.__module__)
        home = self._modules.describe(spec)
        if not kind.__flags__ & HEAP_TYPE or (is_installed(spec) and _is_found_by_name(kind)):
            return self._installed(kind, home)
        members = {name: value for name, value in sorted(vars(kind).items()) if name not in _IGNORED_MEMBERS}
        name = stored_short_name(kind.__module__, kind.__name__)
        with self.lenient(spec is not None):
            return self._join("class", name, home, type(kind), kind.__bases__, members)

    def _installed(self, value: Any, home: str) -> bytes:
        module, name = stored_name(value)
        return self._join("installed", module, name, home.replace(f"{value.__module__} ", f"{module} ", 1))


def _hashed(parts: Iterable[Any]) -> bytes:
    total = hashlib.sha256()
    for part in parts:
        total.update(part)
    return b"#" + total.digest()  # No marshalled value starts with this byte.


def _plain(value: Any) -> bytes:
    data = encoded(value)
    return data if len(data) < 64 else _hashed([data])


def _is_found_by_name(value: Any) -> bool:
    """Unlike `is_importable`, this ignores `cloudpickle.register_pickle_by_value`, which changes no output."""
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is value
