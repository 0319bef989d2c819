"""Makes the JSON Schema of a pipeline file, with which editors complete and check one."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Union

from pydantic import Field, TypeAdapter

from feedline.config import catalog
from feedline.config.values import FUNCTION_KEYS, KINDS, PIPELINE, ValueType, mapping
from feedline.dataset import Dataset
from feedline.options import Options


def json_schema() -> dict[str, Any]:
    """Return a draft-07 schema, the version that YAML editors support, with every source and operator."""
    keys = {"name": str | float, "params": dict | None, "options": ValueType("", Options | None).annotation()}
    groups = {name: mapping(name, _options(group.FIELDS)) for name, group in Options.GROUPS.items()}
    parts = {  # One model holds them all, so that they share their definitions.
        "file": mapping("File", keys | {"pipeline": PIPELINE}, ["pipeline"]),
        "options": mapping("AllOptions", _options(Options.FIELDS) | groups),
        "source": _step("Source", [each for each in catalog.everything() if each.is_source]),
        "operator": _step("Operator", [each for each in catalog.everything() if not each.is_source]),
    }
    schema = TypeAdapter(mapping("Parts", parts)).json_schema(ref_template="#/definitions/{model}")
    definitions, steps = schema["$defs"], schema["properties"]
    definitions["Options"] = definitions.pop("AllOptions")
    # Pydantic has no type for a list whose first item differs from the rest.
    definitions["Pipeline"] = {
        "type": "array",
        "minItems": 1,
        "items": [steps["source"]],
        "additionalItems": steps["operator"],
    }
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Feedline pipeline"}
    return {**definitions.pop("File"), **header, "definitions": definitions}


def _options(fields: Mapping[str, object]) -> dict[str, Any]:
    return {name: catalog.option_type(name, default).annotation() for name, default in fields.items()}


def _step(title: str, operators: list[catalog.Operator]) -> Any:
    """Return the type of a step: a bare name, or a mapping of one name to its arguments."""
    bare = tuple(each.name for each in operators if not each.required)
    named = {each.name: _arguments(each) for each in operators}
    return Literal[bare] | mapping(title, named, minProperties=1, maxProperties=1)


def _arguments(operator: catalog.Operator) -> Any:
    """Return the type of what follows a step's name: keywords, the first argument alone, or nothing."""
    types = {name: value.annotation() for name, value in operator.arguments.items()}
    for each in operator.parameters:
        if isinstance(each.default, int | float | str):
            types[each.name] = Annotated[types[each.name], Field(json_schema_extra={"default": each.default})]
    required, function = set(operator.required), operator.first_function
    either = {"anyOf": [{"required": ["fn"]}, {"required": [function]}]} if function in required else {}
    keys = FUNCTION_KEYS | types if function else types
    forms = [mapping(operator.name, keys, required - {function}, **either)]
    if (first := next(iter(types), None)) and required <= {first}:
        forms.append(Annotated[types[first], Field(json_schema_extra={"not": {"type": "object"}})])
        forms += [KINDS[kind][1] for kind in (Dataset, Options) if kind in operator.arguments[first].kinds]
    if not required:
        forms.append(None)
    summary = (inspect.getdoc(operator.function) or "").partition("\n")[0]
    return Annotated[Union[*forms], Field(description=summary)]
