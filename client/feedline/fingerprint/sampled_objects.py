"""Which parts of an object count in a sampled fingerprint.

Nothing is pickled here, since that is slow and shows libraries' internals, which change with their versions.
"""

import array
import collections
import dataclasses
import functools
import inspect
import os
import re
import struct
import types
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from itertools import islice
from typing import Any

import numpy as np

from feedline.fingerprint import common
from feedline.fingerprint.common import ATOMS, SAMPLED_ITEMS, WHOLE_BYTES, WHOLE_ITEMS, spread
from feedline.fingerprint.modules import is_users, is_users_class, library_name, package_of, public_module
from feedline.stored_names import is_ours, stored_attributes, stored_short_name
from feedline.variable import Variable
from feedline_engine.operators.caching import LocalCache
from feedline_engine.plan import HasPlan, Node
from feedline_protocol.elements import tensors

Reader = Callable[[Any], list[Any]]

# The objects of these packages hold the state of a process, not settings, so only their class counts.
_BY_CLASS = (
    *("asyncio", "concurrent", "contextvars", "ctypes", "io", "logging", "mmap", "multiprocessing", "os"),
    *("queue", "random", "socket", "sqlite3", "subprocess", "tempfile", "thread", "threading", "weakref"),
    *("bz2", "gzip", "lzma", "tarfile", "zipfile", "weakrefset", "typing", "numpy.random"),
    *("boto3", "botocore", "cachetools", "fsspec", "httpx", "loguru", "requests", "tqdm", "urllib3"),
)
_BY_TEXT = frozenset({"datetime", "decimal", "fractions", "uuid", "zoneinfo"})
#: How to get the items or the value out of a subclass of a built-in type.
_BUILT_IN: dict[type, Callable[[Any], Any]] = {
    **{kind: vars(kind)["__getnewargs__"] for kind in (str, bytes, int, float, tuple)},
    list: list.copy,
    dict: lambda value: dict(value) if len(value) <= WHOLE_ITEMS else _first_items(value.items()),
    set: set,
    frozenset: frozenset,
    collections.deque: lambda value: _first_items(value),
}
_SAMPLED_ROWS = 16
_PROBE = "Héllo, World!  It's 2024.\n中文"


def parts_of(value: Any) -> list[Any]:
    """Return the values that stand for an object."""
    kind: type = type(value)
    return _reader(kind)(value)


def class_name(kind: type) -> str:
    try:
        return kind.__name__ if is_users_class(kind) else library_name(kind.__module__, kind.__qualname__)
    except Exception:  # A metaclass may raise anything.
        return "class"


@functools.lru_cache(maxsize=1024)
def _reader(kind: type) -> Reader:
    users = is_users_class(kind)
    if issubclass(kind, Variable):
        return lambda value: ["Variable", value.name]
    if hasattr(kind, "__sampled_fingerprint__") and not users:
        return lambda value: list(value.__sampled_fingerprint__())
    if hasattr(kind, "__fingerprint__"):
        return lambda value: [
            "hook",
            stored_short_name(kind.__module__, kind.__name__),
            value.__fingerprint__(),
        ]
    for kinds, reader in _READERS:
        if issubclass(kind, kinds):
            return reader
    for base in kind.__mro__:
        if known := _LIBRARY_READERS.get((package_of(base.__module__), base.__name__)):
            extended = users and package_of(kind.__module__) != package_of(base.__module__)
            return (lambda value: [kind, *known(value)]) if extended else known
    home = "" if users else public_module(kind.__module__)
    if home in _BY_CLASS or package_of(home) in _BY_CLASS or kind is LocalCache:
        return lambda value: [kind]
    if home in _BY_TEXT:
        return lambda value: [kind, str(value)]
    if home == "pathlib":
        return lambda value: ["path", os.fspath(value)]
    if home == "operator":
        return lambda value: list(value.__reduce__())
    if home == "feedline" and dataclasses.is_dataclass(kind):
        return lambda value: [kind, *_flat(stored_attributes(_changed_fields(value)))]
    return _attribute_reader(kind, users)


def _attribute_reader(kind: type, users: bool) -> Reader:
    content = next((_BUILT_IN[base] for base in kind.__mro__ if base in _BUILT_IN), None)
    is_setting = _setting_filter(kind, users)
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items()]
    slots = [(name, member) for name, member in members if isinstance(member, types.MemberDescriptorType)]
    ours = is_ours(kind.__module__)

    def read(value: Any) -> list[Any]:
        state: dict[str, Any] = {}
        with suppress(AttributeError):
            state |= object.__getattribute__(value, "__dict__")
        for name, slot in slots:
            with suppress(AttributeError):
                state[name] = slot.__get__(value)
        if not users and "__wrapped__" in state:  # It may be a function under lru_cache.
            return [state["__wrapped__"]]
        if not users and callable(value) and isinstance(own_name := getattr(value, "__name__", None), str):
            state["name"] = own_name
        settings = {name: each for name, each in state.items() if is_setting(name, each)}
        return [
            kind,
            content(value) if content else None,
            *_flat(stored_attributes(settings) if ours else settings),
        ]

    return read


def _setting_filter(kind: type, users: bool) -> Callable[[str, Any], bool]:
    """Tell the attributes that count: all of the user's own, and a library's public settings."""
    libraries = [base for base in kind.__mro__[:-1] if not is_users_class(base)]
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    cached = {name for name, member in members.items() if isinstance(member, functools.cached_property)}
    inits = [init for base in libraries if isinstance(init := vars(base).get("__init__"), types.FunctionType)]
    defaults = {
        name: p.default for init in inits[::-1] for name, p in inspect.signature(init).parameters.items()
    }
    own = _names_in_users_methods(kind) if users else ()
    is_network = any(class_name(base) == "torch.nn.modules.module.Module" for base in libraries)

    def is_setting(name: str, value: Any) -> bool:
        if name in cached or name == "__orig_class__":
            return False
        if (users and not inits) or name in own:
            return True
        if is_network and name in ("_modules", "_parameters", "_buffers"):
            return bool(value)
        bare = name.lstrip("_")
        if value is None or (bare != name and bare not in defaults) or "cache" in bare:
            return False
        # An upgrade may add a setting, so one at its default is left out.
        return bare not in defaults or not _is_default(value, defaults[bare])

    return is_setting


def _names_in_users_methods(kind: type) -> set[str]:
    names: set[str] = set()
    for base in filter(is_users_class, kind.__mro__):
        for member in vars(base).values():
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, types.FunctionType):
                names.update(getattr(inspect.unwrap(function), "__code__", function.__code__).co_names)
    return names


def _changed_fields(value: Any) -> dict[str, Any]:
    """Return the public fields of one of Feedline's dataclasses. A release may add one, so defaults are left out."""
    fields = (field for field in dataclasses.fields(value) if not field.name.startswith("_"))
    return {f.name: now for f in fields if not _is_default(now := getattr(value, f.name), f.default)}


def _is_default(value: Any, default: Any) -> bool:
    if type(value) is tuple and type(default) is tuple:
        return len(value) == len(default) and all(map(_is_default, value, default))
    return value is default or (type(value) is type(default) and type(value) in ATOMS and value == default)


def _flat(settings: dict[str, Any]) -> list[Any]:
    if len(settings) > WHOLE_ITEMS:
        return [settings]
    return [part for name in sorted(settings) for part in (name, settings[name])]


def _first_items(items: Any) -> Any:
    return len(items), list(islice(items, WHOLE_ITEMS))


def _plan(plan: Node) -> list[Any]:
    parts: list[Any] = ["plan"]
    for node, settings in common.operators_of(plan):
        changed = {name: value for name, value in _changed_fields(node).items() if name in settings}
        parts += node.stored_name, len(node.inputs), *_flat(changed)
    return parts


def _builtin(value: Any) -> list[Any]:
    owner = value.__self__
    if owner is None or isinstance(owner, types.ModuleType) or type(owner).__name__ == "PyCapsule":
        return [library_name(value.__module__, value.__name__)]
    return ["method", value.__name__, owner]


def _method(value: Any) -> list[Any]:
    function = value.__func__
    if isinstance(function, types.FunctionType) and not is_users(inspect.unwrap(function).__globals__):
        function = function.__name__  # An upgrade may move it to another base class, or to C.
    return ["method", function, value.__self__]


def _partial(value: Any) -> list[Any]:
    return ["partial", value.func, value.args, *_flat(value.keywords)]


_READERS: list[tuple[Any, Reader]] = [
    (Node, _plan),
    (HasPlan, lambda value: _plan(value._plan)),
    (Enum, lambda value: [type(value), value._name_, value._value_]),
    (types.ModuleType, lambda value: ["module", value.__name__.rpartition(".")[2]]),
    (types.MethodType, _method),
    ((types.BuiltinFunctionType, types.MethodWrapperType), _builtin),
    ((types.MethodDescriptorType, types.WrapperDescriptorType), lambda value: [value.__qualname__]),
    ((staticmethod, classmethod), lambda value: [value.__func__]),
    (property, lambda value: ["property", value.fget]),
    (functools.cached_property, lambda value: ["property", value.func]),
    ((functools.partial, functools.partialmethod), _partial),
    (types.MappingProxyType, lambda value: [_BUILT_IN[dict](value)]),
    ((range, slice), lambda value: [type(value), value.start, value.stop, value.step]),
    ((bytearray, memoryview, array.array), lambda value: [np.asarray(memoryview(value))]),
    (re.Pattern, lambda value: ["pattern", value.pattern, value.flags]),
    (struct.Struct, lambda value: ["struct", value.format]),
    (np.ma.MaskedArray, lambda value: [np.asarray(value), np.asarray(value.mask)]),
    ((np.ndarray, np.generic), lambda value: ["numpy", np.asarray(value)]),
    (np.dtype, lambda value: ["dtype", value.descr if value.names else value.str]),
    (np.ufunc, lambda value: ["ufunc", value.__name__]),
    (np.vectorize, lambda value: ["vectorize", value.pyfunc, value.otypes, value.signature]),
]


def _tensor(tensor: Any) -> list[Any]:
    outline = ["tensor", str(tensor.dtype), tuple(tensor.shape)]
    values = tensor.detach()
    if str(values.layout) != "torch.strided":
        values = values._values() if values.is_sparse else values.values()
    if values.is_quantized:
        values = values.int_repr()
    if values.device.type == "meta":
        return outline
    if values.device.type != "cpu" and values.nbytes > WHOLE_BYTES:  # Copy only a sample from the device.
        values = values.reshape(-1)[common.run_indices(values.numel(), values.element_size(), WHOLE_BYTES)]
    return [*outline, tensors.to_array(values)[0]]


def _arrow(data: Any) -> list[Any]:
    cells = len(data) * getattr(data, "num_columns", 1)
    if cells <= WHOLE_ITEMS and data.nbytes <= WHOLE_BYTES:
        return ["arrow", len(data), data.to_pylist()]
    return ["arrow", len(data), [data.slice(row, 1).to_pylist() for row in spread(len(data), _SAMPLED_ROWS)]]


def _pandas(data: Any) -> list[Any]:
    rows = data if data.size <= WHOLE_ITEMS else data.take(spread(len(data), 4 * _SAMPLED_ROWS))
    return ["pandas", data.shape, list(getattr(data, "columns", ())), rows.to_numpy(object)]


def _hugging_face(data: Any) -> list[Any]:
    # Its own fingerprint depends on paths and on the library's version.
    order = None if data._indices is None else data._indices.table
    shown = sorted(data._format_columns or data.column_names)
    return ["datasets", data.data.table, order, data._format_type, shown, data._format_kwargs]


def _tokenizer(tokenizer: Any) -> list[Any]:
    if hasattr(tokenizer, "compile"):  # From version 1 on, only its abridged text is cheap to get.
        return ["tokenizer", repr(tokenizer.model), repr(tokenizer.normalizer), repr(tokenizer.pre_tokenizer)]
    # Padding and truncation are left out, since transformers sets them at each call.
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    tokens = [tokenizer.id_to_token(number) for number in spread(size, SAMPLED_ITEMS)]
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    text = _PROBE if normalizer is None else normalizer.normalize_str(_PROBE)
    return ["tokenizer", size, tokens, text if splitter is None else splitter.pre_tokenize_str(text)]


def _compiled_tokenizer(tokenizer: Any) -> list[Any]:
    size = tokenizer.get_vocab_size()
    tokens = [tokenizer.id_to_token(number) for number in spread(size, SAMPLED_ITEMS)]
    try:
        probed = list(tokenizer.encode(_PROBE).ids)
    except Exception:  # Its vocabulary may have no token for unknown text.
        probed = []
    return ["tokenizer", size, tokens, probed]


def _transformers(tokenizer: Any) -> list[Any]:
    size = tokenizer.vocab_size
    tokens = tokenizer.convert_ids_to_tokens(spread(size, SAMPLED_ITEMS))
    settings = tokenizer.model_max_length, tokenizer.padding_side, tokenizer.truncation_side
    return ["tokenizer", size, tokens, settings]


def _image(image: Any) -> list[Any]:
    width, height = image.size
    pixels = [image.getpixel((x, y)) for x in spread(width, 4) for y in spread(height, 4)]
    return ["image", image.mode, image.size, pixels]


#: For objects whose attributes hide their content or hold paths. Keys are names, so that no library is imported.
_LIBRARY_READERS: dict[tuple[str, str], Callable[[Any], list[Any]]] = {
    ("torch", "Tensor"): _tensor,
    ("torch", "dtype"): lambda dtype: [str(dtype)],
    **{("pyarrow", name): _arrow for name in ("Table", "RecordBatch", "Array", "ChunkedArray")},
    **{("pandas", name): _pandas for name in ("DataFrame", "Series", "Index")},
    ("pandas", "Timestamp"): lambda time: [time.isoformat()],
    ("datasets", "Dataset"): _hugging_face,
    ("tokenizers", "Tokenizer"): _tokenizer,
    ("tokenizers", "CompiledTokenizer"): _compiled_tokenizer,
    ("transformers", "PreTrainedTokenizerBase"): _transformers,
    ("PIL", "Image"): _image,
}
