"""Pipelines written in YAML.

`reading` turns bytes into a tree that remembers its lines, `params` fills in `${...}`, and `building`
calls the operators that `catalog` finds, reading each argument as its annotation asks (`kinds`).
"""

from feedline.config.file import PipelineFile, from_yaml
from feedline.config.schema import json_schema

__all__ = ["PipelineFile", "from_yaml", "json_schema"]
