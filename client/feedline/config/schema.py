"""The JSON Schema of a pipeline file, for editors to complete and check one."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import feedline as fl
from feedline.config import catalog
from feedline.config.catalog import Argument, Operator
from feedline.config.kinds import Accepts, Kind
from feedline.config.options import option_accepts

Schema = dict[str, Any]

_KEYWORDS: Schema = {"type": ["object", "null"]}
_FUNCTION_NAME: Schema = {"type": "string", "pattern": r"^[^\s:]+:[^\s:]+$|\$\{"}
_FUNCTION_KEYS: Schema = {"fn": _FUNCTION_NAME, "with": _KEYWORDS, "kwargs": _KEYWORDS}
_PARAMETER: Schema = {"$ref": "#/definitions/parameter"}
_PIPELINE: Schema = {"$ref": "#/definitions/pipeline"}
_KINDS: dict[Kind, Schema] = {
    Kind.INT: {"type": "integer"},
    Kind.FLOAT: {"type": "number"},
    Kind.BOOL: {"type": "boolean"},
    Kind.TEXT: {"type": ["string", "number"]},
    Kind.BYTES: {"type": "string"},
    Kind.AUTO: {"const": "auto"},
    Kind.PATH: {"type": ["string", "number"]},
    Kind.DTYPE: {"type": "string"},
    Kind.FUNCTION: {"$ref": "#/definitions/function"},
    Kind.DATASET: {"$ref": "#/definitions/dataset"},
    Kind.OPTIONS: {"$ref": "#/definitions/options"},
    Kind.SPEC: {"type": ["object", "array"]},
    Kind.NONE: {"type": "null"},
}


def json_schema() -> Schema:
    """A draft-07 schema, the version that YAML editors support, with every operator installed now."""
    operators = catalog.everything()
    groups = {name: _options(group.FIELDS, {}) for name, group in fl.Options.GROUPS.items()}
    keys = {
        "name": _KINDS[Kind.TEXT],
        "params": _KEYWORDS,
        "options": {"anyOf": [_KINDS[Kind.OPTIONS], _KINDS[Kind.NONE], _PARAMETER]},
        "pipeline": _PIPELINE,
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Feedline pipeline",
        **_mapping(keys, ["pipeline"]),
        "definitions": {
            "pipeline": {
                "type": "array",
                "minItems": 1,
                "items": [{"$ref": "#/definitions/source"}],
                "additionalItems": {"$ref": "#/definitions/operator"},
            },
            "source": _step([each for each in operators if each.is_source]),
            "operator": _step([each for each in operators if not each.is_source]),
            "dataset": _mapping({"pipeline": _PIPELINE}, ["pipeline"]),
            "function": {"anyOf": [_FUNCTION_NAME, _mapping(_FUNCTION_KEYS, ["fn"])]},
            "options": _options(fl.Options.FIELDS, groups),
            "parameter": {"type": "string", "pattern": r"\$\{[^{}]+\}"},
        },
    }


def _mapping(properties: Schema, required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _options(fields: Mapping[str, object], sections: Schema) -> Schema:
    return _mapping(
        {name: _value(option_accepts(name, each)) for name, each in fields.items()} | sections, []
    )


def _step(operators: list[Operator]) -> Schema:
    bare = [each.name for each in operators if not _required(each)]
    named = _mapping({each.name: _operator(each) for each in operators}, [])
    return {"anyOf": [*([{"enum": bare}] if bare else []), named | {"minProperties": 1, "maxProperties": 1}]}


def _required(operator: Operator) -> list[str]:
    return [each.name for each in operator.arguments.values() if each.required]


def _operator(operator: Operator) -> Schema:
    required = _required(operator)
    properties = {name: _argument(each) for name, each in operator.arguments.items()}
    function, first = operator.first_function, operator.first
    if function is None:
        forms = [_mapping(properties, required)]
    else:
        others = [name for name in required if name != function.name]
        forms = [_mapping(_FUNCTION_KEYS | properties, others)]
        if function.required:
            forms[0]["anyOf"] = [{"required": [name]} for name in sorted({"fn", function.name})]
    if first is not None and set(required) <= {first.name}:
        forms.append({"allOf": [_argument(first), {"not": {"type": "object"}}]})
        forms += [_KINDS[kind] for kind in (Kind.DATASET, Kind.OPTIONS) if kind in first.accepts]
    if not required:
        forms.append(_KINDS[Kind.NONE])
    return {"description": (inspect.getdoc(operator.function) or "").partition("\n\n")[0], "anyOf": forms}


def _argument(argument: Argument) -> Schema:
    value = _value(argument.accepts)
    if argument.variadic:
        return {"anyOf": [value, {"type": "array", "items": value}]}
    return value | {"default": argument.default} if isinstance(argument.default, int | float | str) else value


def _value(accepts: Accepts) -> Schema:
    if Kind.ANY in accepts:
        return {}
    forms = [schema for kind, schema in _KINDS.items() if kind in accepts]
    if accepts.choices:
        forms.append({"enum": list(accepts.choices)})
    if Kind.LIST in accepts or Kind.TUPLE in accepts:
        forms.append({"type": "array", "items": _value(accepts.members)})
    if Kind.MAPPING in accepts:
        forms.append({"type": "object", "additionalProperties": _value(accepts.members)})
    return {"anyOf": [*forms, _PARAMETER]}
