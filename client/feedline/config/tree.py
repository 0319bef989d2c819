"""A pipeline file as a tree whose nodes know where they were written.

Scalars stay text until an argument takes them: only its type tells whether `010` is a number or a name.
"""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeAlias

from feedline_protocol.errors import PipelineError


@dataclass(frozen=True, slots=True)
class Place:
    """Where a value was written."""

    label: str  # "photos.yaml:7"
    folder: str  # relative paths written here start from this folder
    param: str | None = None  # the parameter that supplied the value

    def error(self, message: str) -> PipelineError:
        supplied = f" The value came from ${{{self.param}}}." if self.param else ""
        return PipelineError(f"{self.label}: {message}{supplied}")


@dataclass(frozen=True, slots=True)
class Scalar:
    place: Place
    text: str
    quoted: bool = False


@dataclass(frozen=True, slots=True)
class Items:
    place: Place
    items: list[Node]


@dataclass(frozen=True, slots=True)
class Table:
    place: Place
    values: dict[str, Node]
    keys: dict[str, Scalar]

    def only(self, known: Collection[str], what: str, advice: str = "") -> None:
        """Refuse any key that is not in `known`."""
        for name, key in self.keys.items():
            if name not in known:
                raise key.place.error(f"{name!r} is not {what}. {suggest(name, known)}{advice}")

    @classmethod
    def of(cls, place: Place, values: dict[str, Node]) -> Table:
        return cls(place, values, {name: Scalar(place, name) for name in values})


@dataclass(frozen=True, slots=True)
class PythonValue:
    """A Python object passed to `from_yaml`, which reaches its argument as it is."""

    place: Place
    value: object


Node: TypeAlias = Scalar | Items | Table | PythonValue


def is_null(node: Node) -> bool:
    if isinstance(node, PythonValue):
        return node.value is None
    return isinstance(node, Scalar) and not node.quoted and node.text in ("", "~", "null", "Null", "NULL")


def as_table(node: Node, what: str) -> Table:
    """Return `node` as a mapping. A key with nothing after it is an empty one."""
    if isinstance(node, Table):
        return node
    if is_null(node):
        return Table.of(node.place, {})
    if isinstance(node, PythonValue) and isinstance(node.value, dict):
        return Table.of(
            node.place, {str(key): PythonValue(node.place, value) for key, value in node.value.items()}
        )
    raise node.place.error(f"{what} must be a mapping such as {{key: value}}, not {describe(node)}.")


def describe(node: Node) -> str:
    match node:
        case _ if is_null(node):
            return "an empty value"
        case Scalar(text=text):
            return repr(text if len(text) <= 80 else text[:77] + "...")
        case Items():
            return "a list"
        case Table():
            return "a mapping"
        case PythonValue(value=value):
            return reprlib.repr(value)


def suggest(name: str, known: Collection[str]) -> str:
    """Return a sentence that gives the known name nearest to `name`, or else lists the choices."""
    folded = {choice.lower(): choice for choice in known}
    wanted = name.lower()
    near = difflib.get_close_matches(wanted, folded, n=1)
    near = near or [choice for choice in folded if wanted in choice.split("_")]
    if near:
        return f"Did you mean {folded[near[0]]!r}?"
    if not known:
        return "There are none."
    choices = sorted(known)
    return f"Choose from: {', '.join(choices[:60])}{', ...' if len(choices) > 60 else '.'}"
