"""A tree of steps to a Dataset."""

from __future__ import annotations

from typing import Any

import feedline as fl
from feedline.config import catalog
from feedline.config.catalog import FUNCTION_KEYS, Operator
from feedline.config.functions import function_value
from feedline.config.kinds import Accepts, Kind
from feedline.config.options import options_value
from feedline.config.scalars import mismatch, scalar_value
from feedline.config.tree import Given, Items, Node, Place, Scalar, Table, describe, is_null, suggest
from feedline.dataset.base import stated_site

_KEY = Accepts({Kind.INT, Kind.TEXT})
_SHAPE = Accepts({Kind.TUPLE, Kind.NONE}, inner=Accepts({Kind.INT, Kind.NONE}))


class Builder:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def pipeline(self, node: Node) -> fl.Dataset:
        if not isinstance(node, Items):
            raise node.place.error(
                f"`pipeline:` must be a list of steps, each starting with '- ', not {describe(node)}."
            )
        dataset = None
        for step in node.items:
            dataset = self._step(step, dataset)
        if dataset is None:
            raise node.place.error("`pipeline:` has no steps. Start with a source, such as `- range: 10`.")
        return dataset

    def value(self, node: Node, accepts: Accepts, what: str) -> Any:
        """`node` as the argument `what`."""
        if isinstance(node, Given):
            return node.value
        if not is_null(node):
            if Kind.FUNCTION in accepts and not isinstance(node, Items):
                return function_value(node, self._folder, self.value)
            if Kind.OPTIONS in accepts:
                return options_value(node, self.value)
            if Kind.SPEC in accepts:
                return self._spec(node, what)
        if isinstance(node, Scalar):
            return scalar_value(node, accepts, what)
        if isinstance(node, Items):
            if accepts.kinds & {Kind.LIST, Kind.TUPLE, Kind.ANY}:
                items = [self.value(item, accepts.members, f"an item of {what}") for item in node.items]
                return tuple(items) if Kind.TUPLE in accepts and Kind.LIST not in accepts else items
        elif _is_nested(node, accepts):
            node.only(["pipeline"], "a key of a nested pipeline")
            return self.pipeline(node.values["pipeline"])
        elif accepts.kinds & {Kind.MAPPING, Kind.ANY}:
            return {
                scalar_value(node.keys[key], _KEY, "a key"): self.value(
                    item, accepts.members, f"{what}.{key}"
                )
                for key, item in node.values.items()
            }
        raise mismatch(node, accepts, what)

    def _step(self, step: Node, dataset: fl.Dataset | None) -> fl.Dataset:
        name, given = _name_and_arguments(step)
        operator = _operator(name, is_first=dataset is None)
        positional: list[object] = [] if dataset is None else [dataset]
        keywords: dict[str, object] = {}
        nodes = _arguments(operator, given)
        for index, argument in enumerate(operator.arguments.values()):
            what = f"{operator.name}'s {argument.name}"
            if (node := nodes.get(argument.name)) is None:
                if argument.required:
                    raise name.place.error(f"{operator.name} needs {argument.name}: {argument.accepts}.")
            elif argument.variadic:
                for earlier in list(operator.arguments.values())[:index]:
                    positional.append(keywords.pop(earlier.name, earlier.default))
                positional += [self.value(item, argument.accepts, what) for item in _spread(node)]
            else:
                keywords[argument.name] = self.value(node, argument.accepts, what)
        return _call(operator, positional, keywords, name.place)

    def _spec(self, node: Node, what: str) -> object:
        if isinstance(node, Items):
            return tuple(self._spec(item, what) for item in node.items)
        if not isinstance(node, Table):
            raise mismatch(node, Accepts({Kind.SPEC}), what)
        if not isinstance(node.values.get("dtype"), Scalar):
            return {key: self._spec(item, what) for key, item in node.values.items()}
        node.only(["shape", "dtype"], "a key of a spec")
        shape = self.value(node.values["shape"], _SHAPE, "a shape") if "shape" in node.values else ()
        return fl.TensorSpec(shape, self.value(node.values["dtype"], Accepts({Kind.DTYPE}), "a spec's dtype"))


def _is_nested(table: Table, accepts: Accepts) -> bool:
    if Kind.DATASET in accepts:
        return "pipeline" in table.values
    return Kind.ANY in accepts and list(table.values) == ["pipeline"]


def _name_and_arguments(step: Node) -> tuple[Scalar, Node]:
    if isinstance(step, Scalar) and not is_null(step):
        if ":" in step.text:
            raise step.place.error(f"put a space after the colon: `{step.text.replace(':', ': ', 1)}`.")
        return step, Scalar(step.place, "")
    if not isinstance(step, Table) or not step.keys:
        raise step.place.error(f"a step must be `name` or `name: arguments`, not {describe(step)}.")
    name, *others = step.keys.values()
    if others:
        raise others[0].place.error(
            f"a step has one name, but {others[0].text!r} stands beside {name.text!r}. Indent it further "
            "to make it an argument, or put '- ' before it to make it a step."
        )
    return name, step.values[name.text]


def _operator(name: Scalar, is_first: bool) -> Operator:
    operator = catalog.find(name.text)
    if operator is not None and operator.is_source == is_first:
        return operator
    if operator is not None and not is_first:
        raise name.place.error(
            f"{name.text} is a source, so it must be the first step. To use two sources, nest a `pipeline:`."
        )
    known = [each.name for each in catalog.everything() if each.is_source == is_first]
    if operator is not None:
        raise name.place.error(
            f"{name.text} needs a source before it. Start with one of: {', '.join(known)}."
        )
    what = "a source" if is_first else "an operator"
    raise name.place.error(f"{describe(name)} is not {what}. {suggest(name.text, known)}")


def _arguments(operator: Operator, given: Node) -> dict[str, Node]:
    """The step's arguments by name."""
    if is_null(given):
        return {}
    first = operator.first
    if first is None:
        raise given.place.error(f"{operator.name} takes no arguments.")
    if not isinstance(given, Table) or (
        list(given.values) == ["pipeline"] and _is_nested(given, first.accepts)
    ):
        return {first.name: given}
    function = operator.first_function
    known = [*operator.arguments, *(FUNCTION_KEYS if function else ())]
    takes_mapping = first.accepts.kinds & {Kind.ANY, Kind.MAPPING, Kind.OPTIONS, Kind.DATASET}
    if Kind.OPTIONS in first.accepts and first.name not in given.values:
        return {first.name: given}
    advice = f" If the mapping is itself the first argument, put it under `{first.name}:`."
    given.only(known, f"an argument of {operator.name}", advice if takes_mapping else "")
    nodes = {name: node for name, node in given.values.items() if name in operator.arguments}
    flat = given.part([key for key in FUNCTION_KEYS if key not in operator.arguments])
    if function is not None and flat.values:
        if function.name in nodes:
            if "fn" in flat.values:
                raise flat.keys["fn"].place.error(f"`fn` and `{function.name}` are one argument. Keep one.")
            flat.values["fn"], flat.keys["fn"] = nodes[function.name], Scalar(given.place, "fn")
        nodes[function.name] = flat
    return nodes


def _spread(node: Node) -> list[Node]:
    if isinstance(node, Given) and isinstance(node.value, list | tuple):
        return [Given(node.place, value) for value in node.value]
    return node.items if isinstance(node, Items) else [node]


def _call(
    operator: Operator, positional: list[object], keywords: dict[str, object], place: Place
) -> fl.Dataset:
    token = stated_site.set(place.label)
    try:
        return operator.function(*positional, **keywords)
    except fl.PipelineError as error:
        raise place.error(str(error)) from error.__cause__
    except Exception as error:
        raise place.error(f"{operator.name} failed: {type(error).__name__}: {error}") from error
    finally:
        stated_site.reset(token)
