"""Takes parameters from Python and the command line, and fills in `${name}`."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

from feedline.config.parsing import MAX_BYTES, MAX_DEPTH, MAX_VALUES, parse
from feedline.config.tree import Items, Node, Place, PythonValue, Scalar, Table, describe, is_null, suggest

_USE = re.compile(r"\$\$\{|\$\{([^{}]*)\}")


def from_python(name: str, value: object) -> Node:
    place = Place(f"from_yaml({name}=...)", os.getcwd())
    if isinstance(value, str | os.PathLike):
        return Scalar(place, os.fspath(value), quoted=True)
    return PythonValue(place, value)


def from_shell(name: str, text: str) -> Node:
    """Return the value of `--set name=text`. Only brackets and quotes make it YAML: `a #1` is text."""
    place = Place(f"--set {name}", os.getcwd())
    if text[:1] + text[-1:] in ("[]", "{}", '""', "''"):
        return parse(os.fsencode(text), place, lambda _line: place)
    return Scalar(place, text)


class Expander:
    """Fills in parameters, and refuses a tree that aliases or parameters make huge."""

    def __init__(self, defaults: Mapping[str, Node], overrides: Mapping[str, Node]) -> None:
        self._defaults = defaults
        self._overrides = overrides
        self._expanding: list[str] = []
        self._values = 0
        self._characters = 0

    def expand(self, node: Node, depth: int = 0) -> Node:
        self._check_limits(node, depth)
        match node:
            case Items():
                return Items(node.place, [self.expand(item, depth + 1) for item in node.items])
            case Table():
                values = {name: self.expand(value, depth + 1) for name, value in node.values.items()}
                return Table(node.place, values, node.keys)
            case Scalar() if "${" in node.text:
                return self._fill(node, depth)
        return node

    def _fill(self, node: Scalar, depth: int) -> Node:
        whole = _USE.fullmatch(node.text)
        if whole and whole[1] is not None:
            value = self._value(whole[1], node.place, depth)
            return replace(value, place=Place(node.place.label, value.place.folder, whole[1]))
        folder = node.place.folder

        def text_of(use: re.Match[str]) -> str:
            nonlocal folder
            if use[1] is None:
                return "${"
            value = self._value(use[1], node.place, depth)
            if use.start() == 0:  # A path is relative to wherever its first part was written.
                folder = value.place.folder
            if isinstance(value, Items | Table) or is_null(value):
                raise node.place.error(f"{use[0]} is {describe(value)}, which cannot be part of a text.")
            return value.text if isinstance(value, Scalar) else str(value.value)

        text = _USE.sub(text_of, node.text)
        return Scalar(Place(node.place.label, folder), text, node.quoted)

    def _value(self, name: str, place: Place, depth: int) -> Node:
        if name in self._overrides:
            self._check_limits(self._overrides[name], depth)
            return self._overrides[name]
        if name not in self._defaults:
            raise place.error(f"${{{name}}} is not listed under `params:`. {suggest(name, self._defaults)}")
        if name in self._expanding:
            raise place.error(f"parameters refer to each other: {' -> '.join([*self._expanding, name])}.")
        self._expanding.append(name)
        value = self.expand(self._defaults[name], depth + 1)
        self._expanding.pop()
        return value

    def _check_limits(self, node: Node, depth: int) -> None:
        self._values += 1
        self._characters += len(node.text) if isinstance(node, Scalar) else 0
        if self._values > MAX_VALUES or self._characters > 16 * MAX_BYTES:
            raise node.place.error(
                f"aliases and parameters expand to more than {MAX_VALUES:,} values or 16 MiB of text."
            )
        if depth > MAX_DEPTH:
            raise node.place.error(f"aliases and parameters nest values more than {MAX_DEPTH} deep.")
