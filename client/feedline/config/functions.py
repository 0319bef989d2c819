"""Reads a function argument, which is written `module:function` or `{fn:, with:, kwargs:}`."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import secrets
import sys
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from feedline.config import folders
from feedline.config.tree import Node, Place, PythonValue, Scalar, Table, as_table, describe, suggest
from feedline.config.values import FUNCTION_KEYS, Builder, ValueType, resolve
from feedline.stored_names import is_ours


def read_function(node: Node, folder: str, builder: Builder) -> Callable[..., Any]:
    parts = {"fn": node}
    if isinstance(node, Table):
        node.only(FUNCTION_KEYS, "a key of a function")
        if "fn" not in node.values:
            raise node.place.error("the function is missing: add `fn: module:function`.")
        parts = node.values
    target, local = parts["fn"], False
    function: Callable[..., Any]
    if isinstance(target, PythonValue) and callable(target.value):
        function, module, name = target.value, "", getattr(target.value, "__name__", "the function")
    else:
        module, name = _split(target)
        local = folders.provides(folder, module.partition(".")[0])
        function = _attribute(_module(module, local, folder, target.place), name, folder, target.place)
    factory_arguments, keywords = None, {}
    if "with" in parts:
        factory_arguments = _keywords(as_table(parts["with"], "`with:`"), function, name, builder)
        _require_all(function, factory_arguments, name, parts["with"].place)
    elif _is_our_factory(function):
        raise target.place.error(
            f"{name} makes a function, so it must be called: write {{fn: {module}:{name}, with: {{...}}}}, "
            "with `with: {}` if it needs no arguments."
        )
    if "kwargs" in parts:
        receiver = None if "with" in parts else function
        keywords = _keywords(as_table(parts["kwargs"], "`kwargs:`"), receiver, name, builder)
    with _user_code(f"calling {name}", folder, target.place):
        if not local:
            return folders.bind(function, factory_arguments, keywords)
        found = folders.FolderFunction(
            folder, module, name, secrets.token_hex(8), factory_arguments, keywords
        )
        _ = found.function  # A factory that fails is reported here, with its line.
        return found


def _split(node: Node) -> tuple[str, str]:
    text = node.text if isinstance(node, Scalar) else ""
    module, _, name = text.partition(":")
    if all(part.isidentifier() for part in [*module.split("."), *name.split(".")]):
        if not module.endswith(".py"):
            return module, name
        text = f"{module.removesuffix('.py')}.{name}"
    dotted = "." in text and all(part.isidentifier() for part in text.split("."))
    near = f" Did you mean {':'.join(text.rsplit('.', 1))!r}?" if dotted else ""
    raise node.place.error(f"a function is written module:function, not {describe(node)}.{near}")


def _module(name: str, local: bool, folder: str, place: Place) -> ModuleType:
    load = functools.partial(folders.load, folder) if local else importlib.import_module
    with _user_code(f"importing {name}", folder, place):
        try:
            return load(name)
        except ModuleNotFoundError as error:
            missing = folders.plain_name(error.name or "", folder)
            if not f"{name}.".startswith(f"{missing}."):
                raise  # The module is there, but one that it imports is not.
    parent = missing.rpartition(".")[0]
    search = getattr(load(parent), "__path__", []) if parent else [folder, *sys.path]
    known = [each.name for each in pkgutil.iter_modules(search, f"{parent}." if parent else "")]
    near = suggest(missing, known if parent else [*known, "feedline"])
    if not parent and not near.startswith("Did"):  # A list of every installed module would not help.
        near = "Put it there, or install it."
    raise place.error(f"there is no module {missing!r} in {folder} or on the import path. {near}")


def _attribute(module: ModuleType, name: str, folder: str, place: Place) -> Callable[..., Any]:
    found: object = module
    owner = folders.plain_name(module.__name__, folder)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [each for each in getattr(found, "__all__", dir(found)) if not each.startswith("_")]
            raise place.error(f"{owner} has no {part!r}. {suggest(part, known)}")
        found, owner = getattr(found, part), part
    if not callable(found):
        raise place.error(f"{name} must be a function, but its type is {type(found).__name__}.")
    return found


def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # None has no signature, nor have many functions that are written in C.
        return None


def _is_our_factory(function: Callable[..., Any]) -> bool:
    """Whether this is a function of Feedline's that returns a function, as those of `ops` and `vision` do."""
    if not (inspect.isfunction(function) and is_ours(function.__module__)):
        return False
    returned = resolve(function, inspect.signature(function).return_annotation)
    if inspect.isclass(returned):
        return "__call__" in dir(returned)
    return Callable in ValueType("", returned).kinds


def _keywords(table: Table, function: Any, name: str, builder: Builder) -> dict[str, object]:
    """Read keyword arguments by `function`'s annotations, which are enforced only if it is Feedline's."""
    hints: dict[str, list[Any]] = {}
    if signature := _signature(function):
        for each in signature.parameters.values():
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                hints[each.name] = [resolve(function, each.annotation)]
                if isinstance(each.default, bool):
                    hints[each.name].append(bool)
        if not any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values()):
            table.only(hints, f"an argument of {name}")
    lenient = not is_ours(getattr(function, "__module__", None))
    return {
        key: ValueType(f"{name}'s {key}", *hints.get(key, [Any]), lenient=lenient).read(node, builder)
        for key, node in table.values.items()
    }


def _require_all(function: Callable[..., Any], given: dict[str, object], name: str, place: Place) -> None:
    try:
        if signature := _signature(function):
            signature.bind(**given)
    except TypeError as error:
        raise place.error(
            f"`with:` calls {name} to make a function: {error}. Add it, or use `kwargs:` to pass keywords "
            "along with each element."
        ) from None


@contextlib.contextmanager
def _user_code(doing: str, folder: str, place: Place) -> Iterator[None]:
    """Report a failure in the user's code with the pipeline's line and the last line of theirs."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [
            each for each in traceback.extract_tb(error.__traceback__) if each.filename.startswith(folder)
        ]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        reason = folders.plain_name(f"{type(error).__name__}: {error}", folder)
        raise place.error(f"{doing} failed{where}: {reason}") from error
