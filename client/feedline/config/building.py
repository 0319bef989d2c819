"""Builds the Dataset that a pipeline file describes."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feedline.config import catalog, folders
from feedline.config.functions import read_function
from feedline.config.params import Expander, from_python
from feedline.config.parsing import read_file
from feedline.config.tree import Items, Node, Scalar, Table, as_table, describe, is_null, suggest
from feedline.config.values import FUNCTION_KEYS
from feedline.dataset import Dataset
from feedline.dataset.base import stated_site
from feedline.options import Options
from feedline_protocol.errors import PipelineError


def from_yaml(path: str | os.PathLike[str], /, **params: object) -> Dataset:
    """Load the pipeline in a YAML file.

    The modules that the file names are imported, so load only files that you would run.

    Args:
        path: The file. Paths in it are relative to its folder.
        **params: Values of any type for its `params:`. Paths in them are relative to the current folder.

    Raises:
        PipelineError: The file has a mistake. The message names the line.

    Examples:
        >>> with open("count.yaml", "w") as file:
        ...     print('{params: {n: 2}, pipeline: [range: "${n}", batch: 2]}', file=file)
        >>> print(*fl.from_yaml("count.yaml", n=3))
        [0 1] [2]
    """
    return PipelineFile(path).build({name: from_python(name, value) for name, value in params.items()})[1]


class PipelineFile:
    """A file that has been parsed. None of its code runs before `build`."""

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

    def build(self, overrides: Mapping[str, Node]) -> tuple[str, Dataset]:
        """Return the pipeline's name and its dataset."""
        for name in overrides.keys() - self.params.keys():
            place = self._root.keys.get("params", self._root).place
            raise place.error(f"{name!r} is not listed under `params:`. {suggest(name, self.params)}")
        expander = Expander(self.params, overrides)
        parts = {key: expander.expand(node) for key, node in self._root.values.items() if key != "params"}
        named = parts.get("name", Scalar(self._root.place, Path(self.path).stem, quoted=True))
        if not isinstance(named, Scalar) or is_null(named) or not named.text:
            raise named.place.error(f"`name:` must be text, not {describe(named)}.")
        folders.refresh(self._folder)
        options = self.options(parts["options"]) if "options" in parts else None
        dataset = self.pipeline(parts["pipeline"])
        return named.text, dataset if options is None else dataset.with_options(options)

    def function(self, node: Node) -> object:
        return read_function(node, self._folder, self)

    def options(self, node: Node) -> Options:
        options, table = Options(), as_table(node, "`options:`")
        for name, key in table.keys.items():
            group, _, setting = name.partition(".")
            if setting and group in Options.GROUPS:
                raise key.place.error(f"in a file, {name} is nested: write `{group}: {{{setting}: ...}}`.")
        self._set_options(options, table, "an option")
        return options

    def _set_options(self, group: Any, table: Table, what: str) -> None:
        subgroups = getattr(type(group), "GROUPS", {})
        table.only([*group.FIELDS, *subgroups], what)
        for name, node in table.values.items():
            if name in subgroups:
                self._set_options(getattr(group, name), as_table(node, f"`{name}:`"), f"an option of {name}")
                continue
            value = catalog.option_type(name, group.FIELDS[name]).read(node, self)
            try:
                setattr(group, name, value)
            except PipelineError as error:
                raise node.place.error(str(error)) from None

    def pipeline(self, node: Node) -> Dataset:
        if not isinstance(node, Items):
            raise node.place.error(
                f"`pipeline:` must be a list of steps, each starting with '- ', not {describe(node)}."
            )
        if not node.items:
            raise node.place.error("`pipeline:` has no steps. Start with a source, such as `- range: 10`.")
        dataset = self._step(node.items[0])
        for step in node.items[1:]:
            dataset = self._step(step, dataset)
        return dataset

    def _step(self, step: Node, *inputs: Dataset) -> Dataset:
        name, given = _name_and_arguments(step)
        operator = _operator(name, is_first=not inputs)
        nodes = _arguments(operator, given)
        call = inspect.Signature(operator.parameters).bind_partial()
        for each in operator.parameters:
            if each.name in nodes:
                value = operator.arguments[each.name].read(nodes[each.name], self)
                is_one_of_many = each.kind == each.VAR_POSITIONAL and not isinstance(value, list | tuple)
                call.arguments[each.name] = [value] if is_one_of_many else value
            elif each.name in operator.required:
                raise name.place.error(f"{name.text} needs {each.name}: {operator.arguments[each.name]}.")
        call.apply_defaults()
        token = stated_site.set(name.place.label)
        try:
            return operator.function(*inputs, *call.args, **call.kwargs)
        except PipelineError as error:
            raise name.place.error(str(error)) from error.__cause__
        except Exception as error:
            raise name.place.error(f"{name.text} failed: {type(error).__name__}: {error}") from error
        finally:
            stated_site.reset(token)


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


def _operator(name: Scalar, is_first: bool) -> catalog.Operator:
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


def _arguments(operator: catalog.Operator, given: Node) -> dict[str, Node]:
    """Return a step's arguments by name. All that is not a mapping of keywords is the first argument."""
    if is_null(given):
        return {}
    if not operator.arguments:
        raise given.place.error(f"{operator.name} takes no arguments.")
    first, first_type = next(iter(operator.arguments.items()))
    if (
        not isinstance(given, Table)
        or (len(given.values) == 1 and first_type.is_nested_pipeline(given))
        or (Options in first_type.kinds and first not in given.values)
    ):
        return {first: given}
    function = operator.first_function
    known = [*operator.arguments, *(FUNCTION_KEYS if function else ())]
    advice = f" If the mapping is itself the first argument, put it under `{first}:`."
    takes_mapping = first_type.kinds & {Any, dict, Options, Dataset}
    given.only(known, f"an argument of {operator.name}", advice if takes_mapping else "")
    nodes = dict(given.values)
    described = {key: nodes.pop(key) for key in given.values if key not in operator.arguments}
    if function and described:
        if function in nodes:
            if "fn" in described:
                raise given.keys["fn"].place.error(f"`fn` and `{function}` are one argument. Keep one.")
            described["fn"] = nodes[function]
        nodes[function] = Table.of(given.place, described)
    return nodes
