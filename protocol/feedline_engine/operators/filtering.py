"""Operators that keep or drop elements by what came before."""

import hashlib
from collections.abc import Mapping
from dataclasses import field, replace
from typing import Any

import numpy as np

from feedline_engine.kinds import SelectingByValue
from feedline_engine.order.groupers import Group, Grouper, Skip
from feedline_engine.plan import LOCAL, NO_EFFECT, UNKNOWN, Seeded, operator
from feedline_engine.runtime import Item, Runtime
from feedline_engine.spec_inference import InferredSpec
from feedline_protocol.elements.collate import Allocate, as_array
from feedline_protocol.elements.specs import TensorSpec
from feedline_protocol.elements.structure import call, is_nested
from feedline_protocol.failure import Failure
from feedline_protocol.hashing import Pass, mix


@operator
class TakeWhile(SelectingByValue):
    calls_user = True

    def measure(self, value: Any) -> bool:
        return bool(call(self.user, value))

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        return _UntilFalse()


class _UntilFalse(Grouper):
    def add(self, row: Any, measure: bool) -> list[Group]:
        self.stopped = not measure
        return [([row], 0)] if measure else []


@operator
class Unique(SelectingByValue):
    remembers_input = True

    def measure(self, value: Any) -> int | bytes:
        content = int(value) if isinstance(value, int | np.integer) else _content(value)
        if type(content) is int and abs(content) < 1 << 63:
            return content
        return hashlib.blake2b(repr(content).encode(), digest_size=16).digest()

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        return _FirstOfEach()


def _content(leaf: Any) -> Any:
    """Return a form of the value whose repr is the same for equal values."""
    if isinstance(leaf, Mapping):
        return {key: _content(leaf[key]) for key in sorted(leaf, key=repr)}
    if is_nested(leaf):
        return list(map(_content, leaf))
    array = as_array(leaf)
    if array.dtype.kind == "O" and not all(isinstance(part, str | bytes | int | None) for part in array.flat):
        raise TypeError(
            f"cannot compare a {type(leaf).__name__}. Map each element to text, numbers or arrays first."
        )
    if array.dtype.kind == "O" or not array.ndim:
        plain = array.tolist()
        is_whole = isinstance(plain, bool) or (isinstance(plain, float) and plain.is_integer())
        return int(plain) if is_whole else plain
    return array.dtype.str, array.shape, hashlib.blake2b(array.tobytes()).digest()


class _FirstOfEach(Grouper):
    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Any] = set()

    def add(self, row: Any, measure: Any) -> list[Group]:
        if measure in self._seen:
            return []
        self._seen.add(measure)
        return [([row], 0)]


@operator
class IgnoreErrors(SelectingByValue):
    warn: bool = False
    limit: int | None = None
    replaces: bool = False
    #: After `distribute` one rank's checkpoint serves all, so nothing may depend on how many this rank has skipped.
    per_rank: bool = field(default=False, metadata=NO_EFFECT)
    #: With `per_rank`, it resumes a little early to find a substitute. These are that position and the first new one.
    looking_back: tuple[int, int] = field(default=(0, 0), metadata=LOCAL)

    def measured(self, runtime: Runtime, item: Item) -> str | bool:
        return item.value.summary if type(item.value) is Failure else True

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        return _Skipper(self, skip)

    def process(self, runtime: Runtime, first: Item, members: list[Any], number: int, alloc: Allocate) -> Any:
        (value,) = members
        if type(value) is not Failure:
            return value
        if number:
            why = f"has already skipped its limit of {self.limit}"
        else:
            why = "found no element to put in its place"
        return replace(value, reason=f"{value.reason} ({self.label} {why})")

    def count(self) -> int:
        return self.input.cardinality if self.replaces else UNKNOWN


class _Skipper(Grouper):
    """Drops or replaces failures. The substitute is the last good element, or at the start the first."""

    def __init__(self, node: IgnoreErrors, skip: Skip) -> None:
        self._node, self._skip = node, skip
        self._skipped = 0
        self._position, self._new_from = node.looking_back
        self._last_good: list[Any] = []
        self._unreplaced: list[Any] = []

    def add(self, row: Any, measure: str | bool) -> list[Group]:
        self._position += 1
        if isinstance(measure, str):
            if self._skipped == self._node.limit:
                return [([row], 1)]
            if self._position > self._new_from:
                self._skipped += 1
                self._skip(measure, self._node.warn)
            if self._node.replaces and not self._last_good:
                self._unreplaced.append(row)
            number = self._position if self._node.per_rank else self._skipped
            return [(self._last_good, number)] if self._last_good else []
        if not self._node.replaces:
            return [([row], 0)]
        unreplaced, self._unreplaced, self._last_good = len(self._unreplaced), [], [row]
        return [([row], number) for number in range(unreplaced, -1, -1)]

    def finish(self) -> list[Group]:
        unreplaced, self._unreplaced = self._unreplaced, []
        return [([row], 0) for row in unreplaced]

    def save(self) -> tuple[list[Any], list[Any]]:
        return self._last_good + self._unreplaced, [self._skipped, len(self._last_good)]

    def restore(self, rows: list[Any], notes: list[Any]) -> None:
        self._skipped, good = notes
        self._last_good, self._unreplaced = rows[:good], rows[good:]


@operator
class RejectionResample(SelectingByValue, Seeded):
    """The payload is a function that returns an element's class. Outputs are (class, element) pairs."""

    target: tuple[float, ...]
    initial: tuple[float, ...] | None

    calls_user = True

    def measure(self, value: Any) -> int:
        label = int(call(self.user, value))
        if not 0 <= label < len(self.target):
            raise ValueError(f"the class is {label}, but target_dist has classes 0 to {len(self.target) - 1}")
        return label

    def grouper(self, pass_: Pass, skip: Skip) -> Grouper:
        return _Rejecter(self, mix(self.salt, pass_.order))

    def combine(self, members: list[Any], number: int, allocate: Allocate) -> Any:
        return np.int32(number), members[0]

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        examples = [(np.int32(0), example) for example in inputs[0].examples]
        return InferredSpec((TensorSpec((), np.int32), inputs[0].spec), examples)


class _Rejecter(Grouper):
    _PRIOR = 10  # The estimate of the distribution starts from this many elements of each class.
    _ESTIMATE_EVERY = 16
    saved = ("_turn", "_counts", "_chances")

    def __init__(self, node: RejectionResample, salt: int) -> None:
        super().__init__()
        self._node, self._salt, self._turn = node, salt, 0
        self._counts = [self._PRIOR] * len(node.target)
        self._chances: list[float] = []

    def add(self, row: Any, measure: int) -> list[Group]:
        if not self._turn or (self._node.initial is None and self._turn % self._ESTIMATE_EVERY == 0):
            pairs = zip(self._node.target, self._node.initial or self._counts, strict=True)
            ratios = [wanted / found if found else 0.0 for wanted, found in pairs]
            scale = 2.0**64 / (max(ratios) or 1)
            self._chances = [ratio * scale for ratio in ratios]
        self._counts[measure] += 1
        self._turn += 1
        return [([row], measure)] if mix(self._salt, self._turn) < self._chances[measure] else []
