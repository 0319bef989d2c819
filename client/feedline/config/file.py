"""A whole pipeline file: its name, parameters, options and steps."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import feedline as fl
from feedline.config import folders
from feedline.config.building import Builder
from feedline.config.options import options_value
from feedline.config.params import Expander, from_python
from feedline.config.reading import read_file
from feedline.config.tree import Node, Scalar, Table, as_table, describe, is_null, suggest


def from_yaml(path: str | os.PathLike[str], /, **params: object) -> fl.Dataset:
    """The pipeline in a YAML file, with `params` in place of the file's defaults.

    Paths in the file are relative to it, and paths in `params` to the current folder. The modules that
    the file names are imported, so load only files that you would run.
    """
    return PipelineFile(path).build({name: from_python(name, value) for name, value in params.items()})[1]


class PipelineFile:
    """A file that has been read. None of its code runs before `build`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._folder = os.path.dirname(os.path.abspath(self.path))
        root = read_file(self.path, self._folder)
        if not isinstance(root, Table):
            seen = "the file is empty" if is_null(root) else f"the file holds {describe(root)}"
            raise root.place.error(f"{seen}. It needs the key `pipeline:`, with a list of steps under it.")
        root.only(["name", "params", "options", "pipeline"], "a key of a pipeline file")
        if "pipeline" not in root.values:
            raise root.place.error("the key `pipeline:` is missing. Add it, with a list of steps under it.")
        self._root = root
        self.params = as_table(root.values["params"], "`params:`").values if "params" in root.values else {}

    def build(self, overrides: Mapping[str, Node]) -> tuple[str, fl.Dataset]:
        """The pipeline's name and its dataset."""
        for name in overrides.keys() - self.params.keys():
            place = self._root.keys.get("params", self._root).place
            raise place.error(f"{name!r} is not listed under `params:`. {suggest(name, self.params)}")
        expander = Expander(self.params, overrides)
        parts = {key: expander.expand(node) for key, node in self._root.values.items() if key != "params"}
        named = parts.get("name", Scalar(self._root.place, Path(self.path).stem, quoted=True))
        if not isinstance(named, Scalar) or is_null(named) or not named.text:
            raise named.place.error(f"`name:` must be text, not {describe(named)}.")
        folders.refresh(self._folder)
        builder = Builder(self._folder)
        options = options_value(parts["options"], builder.value) if "options" in parts else None
        dataset = builder.pipeline(parts["pipeline"])
        return named.text, dataset if options is None else dataset.with_options(options)
