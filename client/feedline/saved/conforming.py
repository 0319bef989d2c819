"""A saved dataset that `load` was given a spec for."""

from dataclasses import dataclass
from typing import Any

from feedline.saved.shelf import Shelf
from feedline_protocol.hashing import Indices
from feedline_protocol.source import Source
from feedline_protocol.specs import conform


@dataclass
class Conforming(Source):
    shelf: Shelf
    declared: Any

    frozen = True

    def __len__(self) -> int:
        return len(self.shelf)

    def read(self, indices: Indices) -> list[Any]:
        return [conform(value, self.declared) for value in self.shelf.read(indices)]

    def describe(self, index: int) -> str:
        return self.shelf.describe(index)

    def spec(self) -> Any:
        return self.declared
