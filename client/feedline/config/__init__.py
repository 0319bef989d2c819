"""Pipelines written in YAML.

`parsing` turns bytes into a `tree` that remembers its lines, and `params` fills in `${...}`. `building` then
calls the operators that `catalog` finds, and `values` reads each argument as its annotation asks.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.config.building import PipelineFile, from_yaml
    from feedline.config.schema import json_schema

__all__ = ["PipelineFile", "from_yaml", "json_schema"]


def __getattr__(name: str) -> Any:
    # Workers import this package for `folders`, and should not wait for pydantic and PyYAML.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'schema' if name == 'json_schema' else 'building'}"), name)
