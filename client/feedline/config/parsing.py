"""Parses YAML into a tree.

The tree is made from the parser's events, so no tag ever constructs an object, and the limits apply
before the work that they limit is done. An alias shares its node; `params` counts the expanded size.
"""

from collections.abc import Callable, Iterator
from typing import Any

import yaml
from yaml.reader import ReaderError

from feedline.config.tree import Items, Node, Place, Scalar, Table, is_null

MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_BYTES = 1 << 20

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}


def read_file(path: str, folder: str) -> Node:
    whole = Place(path, folder)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise whole.error(f"cannot read the pipeline file: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise whole.error("a pipeline file may have at most 1 MiB. Keep data in files of its own.")
    return parse(data, whole, lambda line: Place(f"{path}:{line + 1}", folder))


def parse(data: bytes, whole: Place, place_of_line: Callable[[int], Place]) -> Node:
    """Return the one document in `data`, or a null scalar if there is none."""
    try:
        return _Composer(yaml.parse(data, _LOADER), place_of_line).document() or Scalar(whole, "")
    except ReaderError as error:
        place = place_of_line(data.count(b"\n", 0, error.position))
        raise place.error(f"this is not UTF-8 text ({error.reason}). Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        context = ""
        if error.context and error.context_mark:
            context = f" {error.context} that starts on line {error.context_mark.line + 1}"
        advice = _advice(data.split(b"\n")[: line + 1])
        raise place_of_line(line).error(f"invalid YAML: {error.problem}{context}. {advice}") from None


def _advice(lines: list[bytes]) -> str:
    """Return the likely cause of a syntax error on the last of `lines`."""
    line = lines[-1]
    if "\N{NO-BREAK SPACE}".encode() in b"".join(lines[-2:]):
        return "This line or the one before has a no-break space: type an ordinary space."
    if line.startswith(b"```"):
        return "Remove the Markdown fence (```)."
    if b"\t" in line:
        return "The line has a tab: indent with spaces."
    if b"${" in line:
        return 'Inside {...} or [...], put quotes round a parameter: "${name}".'
    if b"*" in line:
        return 'Put quotes round a pattern that starts with a star: "*.jpg".'
    return "Check the indentation, brackets and quotes."


class _Composer:
    def __init__(self, events: Iterator[Any], place_of_line: Callable[[int], Place]) -> None:
        self._events = events
        self._place_of_line = place_of_line
        self._anchors: dict[str, Node] = {}
        self._count = 0

    def document(self) -> Node | None:
        found = None
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent) or is_null(node := self._node(event, 0)):
                continue
            if found is not None:
                raise node.place.error(
                    "a second YAML document starts here. Put each pipeline in its own file."
                )
            found = node
        return found

    def _node(self, event: Any, depth: int) -> Node:
        place = self._place_of_line(event.start_mark.line)
        self._count_values(1, place)
        if depth > MAX_DEPTH:
            raise place.error(f"values are nested more than {MAX_DEPTH} deep.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise place.error(
                    f"the alias *{event.anchor} needs a finished anchor &{event.anchor} before it. "
                    "If it is text, put quotes round it."
                )
            return self._anchors[event.anchor]
        if event.tag not in _TAGS:
            tag = event.tag.replace(_STANDARD, "!!")
            raise place.error(f"the tag {tag} is not allowed. Name a function as module:function.")
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.tag in ("!", _STANDARD + "str") if event.tag else bool(event.style)
            node = Scalar(place, event.value, quoted)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Items(place, list(self._children(depth)))
        else:
            node = self._table(place, self._children(depth))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _table(self, place: Place, children: Iterator[Node]) -> Table:
        table = Table(place, {}, {})
        merged: list[Node] = []
        for key in children:
            value = next(children)
            if not isinstance(key, Scalar):
                raise key.place.error("a key must be a name. Parameters are written ${name}.")
            if key.text == "<<" and not key.quoted:
                merged += value.items if isinstance(value, Items) else [value]
                self._count_values(len(merged), place)
            elif key.text in table.keys:
                first = table.keys[key.text].place.label
                raise key.place.error(f"duplicate key {key.text!r}, first given at {first}. Keep one.")
            else:
                table.keys[key.text], table.values[key.text] = key, value
        for other in merged:
            if not isinstance(other, Table):
                raise other.place.error("only a mapping can be merged with <<.")
            self._count_values(len(other.keys), place)
            for name, key in other.keys.items():
                table.keys.setdefault(name, key)
                table.values.setdefault(name, other.values[name])
        return table

    def _count_values(self, count: int, place: Place) -> None:
        self._count += count
        if self._count > MAX_VALUES:
            raise place.error(f"the file has more than {MAX_VALUES:,} values. Keep data in files of its own.")
