"""Reads a value of a pipeline file as the type that its argument is annotated with.

A scalar may have several readings: `010` is a text or a number. Pydantic takes the first that fits the type,
and describes the same type in the JSON Schema.
"""

import enum
import inspect
import os
import re
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Protocol, Self, Union

import numpy as np
import pydantic
from pydantic import Field

from feedline.config.tree import Items, Node, PythonValue, Scalar, Table, describe, is_null, suggest
from feedline.dataset import Dataset
from feedline.io.files import PATH_MARK, PathName
from feedline.options import Options
from feedline_engine.plan import AUTOTUNE
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.errors import PipelineError

_DIGITS = r"[0-9]{1,100}(_[0-9]{1,100}){0,30}"
_INT = re.compile(rf"[-+]?{_DIGITS}")
_RADIX = re.compile(r"[-+]?0(x[0-9a-fA-F]{1,100}|o[0-7]{1,100}|b[01]{1,100})")
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{{1,3}})?")
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_ZERO_PADDED = re.compile(r"[-+]?0[0-9_]+")
_BOOLS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Builder(Protocol):
    """Makes the values that are more than data."""

    def function(self, node: Node) -> object: ...
    def options(self, node: Node) -> object: ...
    def pipeline(self, node: Node) -> object: ...


class Auto:
    """As a type hint, this lets a file write `auto` for AUTOTUNE."""


def mapping(title: str, types: Mapping[str, Any], required: Collection[str] = (), **schema: Any) -> Any:
    """Return a pydantic model with these keys and no others. `schema` is added to its JSON Schema."""
    fields: dict[str, Any] = {
        name: (hint, ... if name in required else Field(default_factory=dict)) for name, hint in types.items()
    }
    config = pydantic.ConfigDict(extra="forbid", defer_build=True, json_schema_extra=schema)
    return pydantic.create_model(title, __config__=config, **fields)


_TEXT = Annotated[pydantic.StrictStr, pydantic.WithJsonSchema({"type": ["string", "number"]})]
_PARAMETER = Annotated[str, Field(pattern=r"\$\{[^{}]+\}")]
_FUNCTION_NAME = Annotated[str, Field(pattern=r"^[^\s:]+:[^\s:]+$|\$\{")]
PIPELINE = mapping("Pipeline", {})
FUNCTION_KEYS = {"fn": _FUNCTION_NAME, "with": dict | None, "kwargs": dict | None}

#: The kinds of value, each with its name in messages and the pydantic type that it is written as.
#: The models Pipeline and Options are placeholders, which schema.py fills in from the catalog.
KINDS: dict[Any, tuple[str, Any]] = {
    int: ("a whole number", pydantic.StrictInt),
    float: ("a number", pydantic.StrictFloat),
    bool: ("true or false", pydantic.StrictBool),
    str: ("text", _TEXT),
    bytes: ("bytes", pydantic.StrictBytes),
    PathName: ("a path", _TEXT),
    np.dtype: ("a dtype such as float32", str),
    Callable: ("a function (module:function)", _FUNCTION_NAME | mapping("Function", FUNCTION_KEYS, ["fn"])),
    Dataset: ("a dataset (a nested `pipeline:`)", mapping("Dataset", {"pipeline": PIPELINE}, ["pipeline"])),
    Options: ("a mapping of options", mapping("Options", {})),
    TensorSpec: ("a spec such as {shape: [3], dtype: float32}", dict | list),
    list: ("a list", list),
    tuple: ("a list", tuple),
    dict: ("a mapping", dict),
    Any: ("any value", Any),
    NoneType: ("null", None),
}


def resolve(function: Callable[..., object], annotation: object) -> Any:
    """Return one of `function`'s annotations as a type, or `Any` if it is missing or cannot be evaluated."""
    if annotation is inspect.Parameter.empty:
        return Any
    owner = function.__init__ if inspect.isclass(function) else function
    scope = {"Dataset": Dataset} | getattr(inspect.unwrap(owner), "__globals__", {})
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["it"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any


class ValueType:
    """The union of some type hints, as a file can write it. `what` names the value in messages.

    A `lenient` type guides how a value is read, but takes any other value too, as Python does.
    """

    def __init__(self, what: str, *hints: Any, lenient: bool = False) -> None:
        self.what, self._lenient = what, lenient
        self.kinds: set[Any] = set()
        self._choices: dict[str, object] = {}  # literals and enum members, by their spelling
        self._keys: list[Any] = [int, str]
        self._items: list[Any] = []  # the hints of a list's items or a mapping's values
        for hint in hints:
            self._add(hint)
        if np.dtype in self.kinds:  # DTypeLike is a wide union, of which a file needs only the names.
            self.kinds &= {np.dtype, NoneType}
        if lenient:
            self.kinds.add(Any)

    def _add(self, hint: Any) -> None:
        origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if origin is Annotated and PATH_MARK in arguments[1:]:
            self.kinds.add(PathName)
            if list in ValueType(self.what, arguments[0]).kinds:
                self._add(list[PathName])
        elif origin in (Annotated, Union, UnionType):
            for member in arguments[:1] if origin is Annotated else arguments:
                self._add(member)
        elif type(origin).__name__ == "TypeAliasType":
            self._add(origin.__value__)
        elif origin is Literal:
            self._choices |= {str(choice): choice for choice in arguments}
        elif origin is Auto:
            self._choices |= {"auto": AUTOTUNE, "autotune": AUTOTUNE}
        elif isinstance(origin, enum.EnumMeta):
            members: Mapping[str, Any] = origin.__members__
            self._choices |= {name.lower(): member for name, member in members.items()}
        elif origin in (Self, *Dataset.__mro__[:-1]):
            self.kinds.add(Dataset)
        elif origin in (tuple, list, Sequence, Iterable, Collection):
            self.kinds.add(tuple if origin is tuple else list)
            self._items += [argument for argument in arguments if argument is not ...] or [Any]
        elif origin in (dict, Mapping):
            self.kinds.add(dict)
            self._items += arguments[1:] or [Any]
            if arguments[:1] == (str,) and not self._lenient:
                self._keys = [str]
        else:
            self.kinds.add(next((kind for kind in KINDS if kind is origin), Any))

    def __str__(self) -> str:
        names = [name for kind, (name, _) in KINDS.items() if kind in self.kinds]
        return " or ".join(dict.fromkeys([*self._choices, *names]))

    def annotation(self) -> Any:
        """Return the pydantic type that reads a node. Its validation context is a `Builder`."""
        # Pydantic checks plain data. `_validate` makes the other kinds, and None, before that.
        data = [KINDS[kind][1] for kind in (int, float, bool, str, bytes) if kind in self.kinds]
        if self.kinds & {list, tuple, dict}:
            item: Any = ValueType(f"an item of {self.what}", *self._items, lenient=self._lenient).annotation()
            if self.kinds & {list, tuple, Any}:
                data.append(tuple[item, ...] if self.kinds & {list, tuple} == {tuple} else list[item])
            if self.kinds & {dict, Any}:
                key: Any = ValueType(f"a key of {self.what}", *self._keys).annotation()
                data.append(dict[key, item])
        written = [KINDS[kind][1] for kind in KINDS if kind in self.kinds - {list, tuple, dict}]
        if self._choices:
            written.append(Literal[tuple(self._choices)])
        schema = Any if Any in self.kinds else Union[*written, *data, _PARAMETER]
        return Annotated[
            Union[*data, None], pydantic.WrapValidator(self._validate, json_schema_input_type=schema)
        ]

    def read(self, node: Node, builder: Builder) -> Any:
        """Return the value of `node`, or raise a PipelineError that names its line."""
        try:
            return pydantic.TypeAdapter(self.annotation()).validate_python(node, context=builder)
        except pydantic.ValidationError as invalid:
            error = _own_error(invalid) or invalid
            raise error from error.__cause__

    def is_nested_pipeline(self, node: Table) -> bool:
        if Dataset in self.kinds:
            return "pipeline" in node.values
        return Any in self.kinds and list(node.values) == ["pipeline"]

    def _validate(self, node: Node, check: Callable[[Any], Any], info: pydantic.ValidationInfo) -> Any:
        builder = typing.cast(Builder, info.context)
        match node:
            case PythonValue():
                return node.value
            case _ if is_null(node):
                if self.kinds & {NoneType, Any}:
                    return None
            case Scalar() | Table() if Callable in self.kinds:
                return builder.function(node)
            case _ if Options in self.kinds:
                return builder.options(node)
            case _ if TensorSpec in self.kinds:
                return self._spec(node, builder)
            case Table() if self.is_nested_pipeline(node):
                node.only(["pipeline"], "a key of a nested pipeline")
                return builder.pipeline(node.values["pipeline"])
            case Scalar():
                for spelling, choice in self._choices.items():
                    if spelling.lower() == node.text.lower():
                        return choice
                if PathName in self.kinds:
                    return _path(node)
                if np.dtype in self.kinds:
                    return _dtype(node, self.what)
        for reading in _readings(node, Any in self.kinds):
            try:
                return check(reading)
            except pydantic.ValidationError as invalid:
                if not isinstance(node, Scalar) and _own_error(invalid):
                    raise  # The list or mapping fits, and one of its items is wrong.
        if Any in self.kinds:
            return _untyped(node, builder)
        near = suggest(node.text, self._choices) if isinstance(node, Scalar) else ""
        advice = f" {near}" if near.startswith("Did") else ""
        raise node.place.error(f"{self.what} must be {self}, not {describe(node)}.{advice}")

    def _spec(self, node: Node, builder: Builder) -> object:
        if isinstance(node, Items):
            return tuple(self._spec(item, builder) for item in node.items)
        if not isinstance(node, Table):
            raise node.place.error(f"{self.what} must be {KINDS[TensorSpec][0]}, not {describe(node)}.")
        if not isinstance(dtype := node.values.get("dtype"), Scalar):
            return {key: self._spec(item, builder) for key, item in node.values.items()}
        node.only(["shape", "dtype"], "a key of a spec")
        shape = node.values.get("shape", Items(node.place, []))
        sizes = ValueType("a shape", tuple[int | None, ...] | None).read(shape, builder)
        return TensorSpec(sizes, _dtype(dtype, "a spec's dtype"))


def _own_error(invalid: pydantic.ValidationError) -> PipelineError | None:
    """Return the first PipelineError that a validator raised. Pydantic collects them, as ValueErrors."""
    causes = (problem.get("ctx", {}).get("error") for problem in invalid.errors())
    return next((cause for cause in causes if isinstance(cause, PipelineError)), None)


def _readings(node: Node, takes_any: bool) -> Iterator[object]:
    """Yield what `node` could mean, the likeliest first."""
    if isinstance(node, Items):
        yield node.items
    elif isinstance(node, Table):
        yield {node.keys[name]: value for name, value in node.values.items()}
    elif isinstance(node, Scalar) and (node.text or node.quoted):
        text, number = node.text, _number(node.text)
        if node.quoted or _ZERO_PADDED.fullmatch(text):
            yield text
        plain = _BOOLS.get(text.lower(), number)
        if plain is not None and not (node.quoted and takes_any):
            yield plain
        yield text
        if isinstance(number, float) and number.is_integer() and not takes_any:
            yield int(Decimal(text))  # `1e6` can be a whole number, and Decimal reads it exactly.
        yield text.encode(errors="surrogateescape")


def _untyped(node: Node, builder: Builder) -> object:
    """Read a value that has no type. A spelling on which YAML 1.1 and 1.2 disagree is refused."""
    if isinstance(node, PythonValue):
        return node.value
    if isinstance(node, Items):
        return [_untyped(item, builder) for item in node.items]
    if isinstance(node, Table):
        if list(node.values) == ["pipeline"]:
            return builder.pipeline(node.values["pipeline"])
        return {_key(node.keys[name]): _untyped(value, builder) for name, value in node.values.items()}
    if is_null(node):
        return None
    text, word = node.text, node.text.lower()
    if node.quoted or (plain := _BOOLS.get(word, _number(text))) is None:
        return text
    if word in ("yes", "no", "on", "off") or _ZERO_PADDED.fullmatch(text):
        raise node.place.error(
            f'{text} is ambiguous here. Write {str(plain).lower()}, or "{text}" for the text.'
        )
    return plain


def _key(node: Scalar) -> object:
    return next((each for each in _readings(node, True) if type(each) in (int, str)), "")


def _number(text: str) -> int | float | None:
    if _INT.fullmatch(text):
        return int(text)
    if _RADIX.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else None


def _path(node: Scalar) -> str:
    if not node.text or "://" in node.text:  # cache("") means a cache in memory.
        return node.text
    return os.path.join(node.place.folder, os.path.expanduser(node.text))


def _dtype(node: Scalar, what: str) -> np.dtype[np.generic]:
    try:
        return np.dtype(node.text)
    except (TypeError, ValueError, SyntaxError):
        near = suggest(node.text, np.sctypeDict)
        raise node.place.error(f"{what} must be a numpy dtype, not {describe(node)}. {near}") from None
