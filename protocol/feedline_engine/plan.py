"""A plan is an immutable tree of nodes, one for each operator. This module defines what every node provides."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Callable, Iterator
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

from feedline_engine.spec_inference import InferredSpec
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices, Pass, mix
from feedline_protocol.refs import Refs

AUTOTUNE = -1
INFINITE = -1
UNKNOWN = -2
MAX_DEPTH = 200
MAX_NODES = 20_000
MAX_LENGTH = 2**63 - 1
# Planning, resuming or running a pipeline takes up to this much of Python's stack.
_FRAMES_PER_OPERATOR, _OTHER_FRAMES = 10, 500

# A field decides its operator's output, and so counts in fingerprints and states, unless it has one of these marks.
#: The field is a label, says how the operator runs, or is worked out from the others.
NO_EFFECT = {"no_effect": True}
#: The field has no effect, and is not sent with the plan, so it need not be a plain value.
LOCAL = {"no_effect": True, "local": True}
#: The field decides the output, but may differ when a state is resumed. A rank is an example.
RESUMABLE = {"resumable": True}

OPERATORS: dict[str, type[Node]] = {}


class Payload:
    """Wraps a user's function or source. Workers unpickle it, and the coordinator knows only its id."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Payload, (self.value,)


@dataclass_transform(field_specifiers=(field,), frozen_default=True, kw_only_default=True, eq_default=False)
def with_fields(cls: type[Any]) -> Any:
    """Make a node class a dataclass. Use this for a base class, and `operator` for a class that plans contain."""
    # Generating methods and a docstring for each class would slow every import, so all share Node's methods.
    cls.__doc__ = cls.__doc__ or cls.__name__
    made = dataclass(init=False, kw_only=True, eq=False, repr=False, match_args=False)(cls)
    declared = fields(made)
    made._names = {f.name for f in declared}
    made._factories = {f.name: f.default_factory for f in declared if f.default_factory is not MISSING}
    made._required = {f.name for f in declared if f.default is MISSING} - made._factories.keys()
    made._output_fields = [f.name for f in declared if not f.metadata.get("no_effect")]
    made._fixed_fields = [f.name for f in declared if not f.metadata]
    made.sent_fields = [f.name for f in declared[2:] if not f.metadata.get("local")]  # Not inputs or payload.
    made.stored_name = vars(cls).get("stored_name", cls.__name__)
    return made


@dataclass_transform(field_specifiers=(field,), frozen_default=True, kw_only_default=True, eq_default=False)
def operator(cls: type[Any]) -> Any:
    """Make a node class a dataclass, and register it so that the daemon can decode it."""
    OPERATORS[cls.__name__] = made = with_fields(cls)
    return made


@with_fields
class Node:
    """An operator and its inputs. Every field but `inputs` and `payload` is a plain msgpack value."""

    inputs: tuple[Node, ...] = field(default=(), metadata=NO_EFFECT)  # Each has its own fingerprint.
    payload: Payload | None = field(default=None, metadata=RESUMABLE)  # A state has its sampled fingerprint.
    title: str = field(default="", metadata=NO_EFFECT)  # The call that made it, such as "batch(64)".
    name: str | None = field(default=None, metadata=NO_EFFECT)
    site: str = field(default="", metadata=NO_EFFECT)  # The file and line of that call.
    id: int = field(default=-1, metadata=NO_EFFECT)  # `bind` sets this and `call_number`.
    call_number: int = field(default=0, metadata=NO_EFFECT)  # Its number among the nodes that `calls_user`.
    #: A random number, drawn when the user makes the operator. It tells one operator that is used twice from
    #: two equal ones, and seeds the function's draws if the pipeline has no seed.
    nonce: int = field(default=0, metadata=NO_EFFECT)

    #: The operator's name in fingerprints and states. It is the class's, unless that has changed since a release.
    stored_name: ClassVar[str]
    sent_fields: ClassVar[list[str]]
    _output_fields: ClassVar[list[str]]
    _fixed_fields: ClassVar[list[str]]
    #: Whether the operator calls a user's function.
    calls_user: ClassVar[bool] = False
    #: Whether its input must give the same elements in any pipeline, as a cache's input must.
    isolates_input: ClassVar[bool] = False
    #: Whether the payload is made by Feedline from the rest of the plan, so that fingerprints skip it.
    payload_is_derived: ClassVar[bool] = False
    #: Whether descriptions of the pipeline leave out its inputs, which the user did not write.
    hides_inputs: ClassVar[bool] = False
    #: Whether it pairs its inputs' elements by position, so that a shuffle in two of them must give one order.
    pairs_inputs: ClassVar[bool] = False

    if not TYPE_CHECKING:

        def __init__(self, **values):
            if not self._required <= values.keys() <= self._names:
                raise TypeError(
                    f"{type(self).__name__} takes the fields {sorted(self._names)}, not {sorted(values)}"
                )
            made = {name: make() for name, make in self._factories.items() if name not in values}
            vars(self).update(made, **values)

        def __setattr__(self, name, value):
            raise FrozenInstanceError(f"cannot assign to {name!r}: a plan is immutable")

    def settings(self, resuming: bool = False) -> dict[str, Any]:
        """Return the fields that decide the output. Caches, shares and states all compare these.

        With `resuming`, return only those that must be equal for a state to resume.
        """
        names = self._fixed_fields if resuming else self._output_fields
        return {name: getattr(self, name) for name in names}

    @property
    def input(self) -> Node:
        return self.inputs[0]

    @property
    def user(self) -> Any:
        """The value inside the payload."""
        assert self.payload is not None
        return self.payload.value

    @property
    def short_label(self) -> str:
        return self.name or self.title

    @property
    def label(self) -> str:
        label = f"{self.title} {self.name!r}" if self.name and self.name != self.title else self.title
        return f"{label} at {self.site}" if self.site else label

    @cached_property
    def cardinality(self) -> int:
        if (length := self.count()) > MAX_LENGTH:
            raise PipelineError(
                f"{self.label} would have {length:,} elements, and the limit is 2**63 - 1. For a dataset with no "
                "end, use repeat() with no count."
            )
        return length

    @cached_property
    def indexed(self) -> bool:
        """Whether `locate` works: any position can be read without reading those before it."""
        return self.can_locate and all(node.indexed for node in self.inputs)

    @property
    def can_locate(self) -> bool:
        """Whether `locate` works if the inputs are indexed. By default it does wherever it is defined."""
        return type(self).locate is not Node.locate

    @property
    def accepts_any_order(self) -> bool:
        """Whether `deterministic=False` may reorder its input without making its output wrong."""
        return False

    @property
    def sequential(self) -> bool:
        """Whether one process must see every input in order, because a function keeps state."""
        return False

    @property
    def remembers_input(self) -> bool:
        """Whether it remembers too much of its input for a checkpoint, so that resuming replays it."""
        return False

    @property
    def is_internal(self) -> bool:
        """Whether Feedline added the operator, so that descriptions of the pipeline leave it out."""
        return False

    @property
    def ends_stage(self) -> bool:
        """Whether its elements are made and stored by a stage of their own, before others can use them."""
        return self.sequential

    @property
    def by_position(self) -> bool:
        """Whether it is a cache that makes each element when that is first read, in whatever order."""
        return False

    @property
    def keeps_positions(self) -> bool:
        """Whether each element is made from the input's at the same position, and from nothing else."""
        return False

    @property
    def runs_user_code(self) -> bool:
        """Whether it calls a user's function, or reads a source that a user wrote."""
        return self.calls_user

    @property
    def guards_results(self) -> bool:
        """Whether the user's code may return an object that it will write to again."""
        return self.calls_user

    def fused(self) -> Iterator[Node]:
        """Yield the operators that a task runs to make this one's elements from stored rows."""
        if not self.ends_stage:
            yield self
            for node in self.inputs:
                yield from node.fused()

    @cached_property
    def depth(self) -> int:
        return 1 + max((node.depth for node in self.inputs), default=0)

    @cached_property
    def extent(self) -> int:
        """The number of nodes in the plan that ends here."""
        return 1 + sum(node.extent for node in self.inputs)

    def iterate(self, runtime: Any, pass_: Pass) -> Iterator[Any]:
        """Yield the elements one by one. This defines the operator's output, and debug mode runs it.

        It takes a `Runtime` and yields `Item`s. Both are defined in runtime.py, which imports this module.
        """
        raise NotImplementedError

    def count(self) -> int:
        """Return the number of elements, or INFINITE or UNKNOWN. Callers read `cardinality`, which caches it."""
        return UNKNOWN

    def locate(self, positions: Indices, pass_: Pass) -> Refs:
        """Return references that say how to make the elements at `positions`, without making them."""
        raise NotImplementedError

    def infer_spec(self, inputs: list[InferredSpec]) -> InferredSpec:
        return inputs[0]

    def seed_for_inputs(self, seed: int | None) -> int | None:
        """Return the seed that the operators before this one use as `Options.seed`."""
        return seed

    def describe(self, record: int) -> str:
        """Name one of a source's records."""
        return f"index {record}"

    def note(self) -> str:
        """Return what `explain()` prints beside the operator's name."""
        return ""

    def chain(self) -> str:
        """Describe the pipeline on one line."""
        if self.is_internal:
            return self.input.chain()
        if self.hides_inputs:
            return self.short_label
        inputs = ", ".join(node.chain() for node in self.inputs)
        if len(self.inputs) > 1:
            return f"{self.short_label}({inputs})"
        return f"{inputs}.{self.short_label}" if inputs else self.short_label

    def walk(self) -> Iterator[Node]:
        """Yield the inputs, each after its own, and then this node."""
        for node in self.inputs:
            yield from node.walk()
        yield self


@with_fields
class Seeded(Node):
    """An operator that draws random numbers from `salt`, which `bind` sets."""

    seed: int | None = None
    #: A random seed, used only if neither the operator nor the pipeline has one.
    drawn: int = field(default_factory=lambda: secrets.randbits(63), metadata=RESUMABLE)
    salt: int = field(default=0, metadata=NO_EFFECT)

    #: Whether later operators that have no seed use this one's.
    shares_seed: ClassVar[bool] = False

    @property
    def decides_order(self) -> bool:
        """Whether its draws choose or reorder elements, rather than only change their values."""
        return not self.keeps_positions


class HasPlan:
    """The part of a Dataset that operators need when a user's function returns one."""

    _plan: Node

    def _prepared_plan(self, fallback_seed: int | None = None) -> Node:
        raise NotImplementedError


def check_size(plan: Node, factor: int = 1) -> None:
    """Refuse a plan that is past the limits, and let this process recurse as deeply as one within them needs.

    `factor` leaves room for the operators that compiling adds.
    """
    if plan.depth > factor * MAX_DEPTH or plan.extent > factor * MAX_NODES:
        raise PipelineError(
            f"{plan.label} makes the pipeline {plan.depth} operators deep and {plan.extent:,} in all; the "
            f"limits are {MAX_DEPTH} and {MAX_NODES:,}. Join steps into one function."
        )
    if (frames := plan.depth * _FRAMES_PER_OPERATOR + _OTHER_FRAMES) > sys.getrecursionlimit():
        sys.setrecursionlimit(frames)


def bind(plan: Node, seed: int | None, fallback_seed: int | None = None) -> Node:
    """Number a plan's nodes in the order of `walk`, and settle their seeds.

    `seed` is `Options.seed`. `fallback_seed` replaces each operator's `drawn` seed.
    """
    return _Binder(seed, fallback_seed).visit(plan)[0]


@dataclass
class _Binder:
    seed: int | None
    fallback_seed: int | None
    nodes: int = 0
    random_nodes: int = 0
    user_nodes: int = 0
    #: Inside a zip, the salt of each shuffle, so that one which is in both branches gives one order.
    paired: dict[tuple[int, int], int] | None = None

    def visit(self, node: Node) -> tuple[Node, int | None]:
        """Return the bound node, and the seed that later operators inherit from it."""
        binder = _Binder(self.seed, self.fallback_seed, self.nodes) if node.isolates_input else self
        own_seed, binder.seed = self.seed, node.seed_for_inputs(self.seed)
        paired = self.paired
        if node.pairs_inputs and paired is None:
            self.paired = {}
        visited = [binder.visit(child) for child in node.inputs]
        self.paired = paired
        self.seed, self.nodes = own_seed, binder.nodes
        upstream = next((seed for _, seed in visited if seed is not None), None)
        changes: dict[str, Any] = {"inputs": tuple(child for child, _ in visited), "id": self.nodes}
        self.nodes += 1
        if node.calls_user:
            changes["call_number"] = self.user_nodes = self.user_nodes + 1
        if isinstance(node, Seeded):
            self.random_nodes += 1
            if node.seed is not None:
                # Shuffles with equal seeds give equal orders, so that zipped datasets stay aligned.
                changes["salt"] = mix(node.seed, 0 if node.shares_seed else self.random_nodes)
                upstream = node.seed if node.shares_seed else upstream
            else:
                seeds = self.seed, upstream, self.fallback_seed, node.drawn
                changes["salt"] = mix(next(seed for seed in seeds if seed is not None), self.random_nodes)
            if paired is not None and node.nonce and node.decides_order:
                changes["salt"] = paired.setdefault((node.nonce, node.extent), changes["salt"])
        return replace(node, **changes), upstream


def transform(plan: Node, change: Callable[[Node], Node]) -> Node:
    """Apply `change` to every node, after its inputs."""
    inputs = tuple(transform(node, change) for node in plan.inputs)
    return change(plan if inputs == plan.inputs else replace(plan, inputs=inputs))


def inferred_spec_of(plan: Node) -> InferredSpec:
    return plan.infer_spec([inferred_spec_of(node) for node in plan.inputs])
