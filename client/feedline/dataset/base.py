"""What every Dataset has: a plan, a count of epochs, facts and iteration."""

import os
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self, TypeVar

from feedline import checks, variable
from feedline.checkpoint.states import checked
from feedline.compile.distributing import check_follower, with_rank
from feedline.compile.file_order import follow_files, with_indexes
from feedline.compile.function_copies import for_trial
from feedline.compile.passes import prepare, prepare_nested
from feedline.compile.rewrites import Rewriter
from feedline.dataset.classes import common_class_names
from feedline.feed import Feed
from feedline.iteration.epoch import Epoch, Origin, SourceState
from feedline.iteration.epoch_counter import EpochCounter, Upcoming
from feedline.iteration.iterator import HasSpec, Iterator
from feedline.iteration.remainders import check_steps
from feedline.session.connection import with_reconnect
from feedline.sources.memory import Items
from feedline_engine.operators.mapping import Map
from feedline_engine.operators.reading import Read, ReadSplits
from feedline_engine.operators.trainers import Share
from feedline_engine.operators.tuning import WithOptions, destination_of, options_of
from feedline_engine.plan import (
    INFINITE,
    UNKNOWN,
    HasPlan,
    Node,
    Payload,
    check_size,
    inferred_spec_of,
    transform,
)
from feedline_engine.reporting.explain import explain
from feedline_engine.runtime import inside_pipeline, is_inside_pipeline
from feedline_protocol.errors import PipelineError
from feedline_protocol.generators import global_generators_kept

Result = TypeVar("Result")

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

#: Where the operators that are being made were written, if not in Python.
stated_site: ContextVar[str | None] = ContextVar("stated_site", default=None)


class DatasetBase(HasPlan, HasSpec):
    def __init__(self, plan: Node, parents: Sequence["DatasetBase"] = ()) -> None:
        check_size(plan)
        self._plan = plan
        self._source_states: tuple[SourceState, ...] = tuple(
            {e: None for p in parents for e in p._source_states}
        ) or (SourceState(),)
        if parents and not is_inside_pipeline():  # a function may build a dataset for each element
            self._counter = EpochCounter([parent._counter for parent in parents])
        self._address: str | None = next((p._address for p in parents if p._address), None)
        #: The name of each label. Datasets made from this one inherit it.
        self.class_names: list[Any] | None = common_class_names(parents)

    @cached_property
    def _counter(self) -> EpochCounter:
        """A source's, made when it is first needed: windows are many, and seldom need one."""
        counter: EpochCounter = vars(self).setdefault("_counter", EpochCounter())  # threads may race
        return counter

    @classmethod
    def _make(
        cls,
        kind: Callable[..., Node],
        parents: Sequence["DatasetBase"],
        title: str,
        name: str | None,
        **fields: Any,
    ) -> Self:
        if name is not None and not isinstance(name, str):
            raise PipelineError(f"the name of {title} must be a string, not {name!r:.80}.")
        inputs = tuple(parent._plan for parent in parents)
        node = kind(
            inputs=inputs, title=title, name=name, site=_call_site(), nonce=secrets.randbits(63), **fields
        )
        if not isinstance(node, WithOptions) and (
            last := next(filter(None, map(destination_of, inputs)), None)
        ):
            raise PipelineError(
                f"{node.label} cannot come after {last.label}, which must be last. Move it before."
            )
        check_follower(node)
        return cls(node, parents)

    def _then(self, kind: type[Node], title: str, name: str | None, **fields: Any) -> Self:
        return self._make(kind, [self], title, name, **fields)

    def _with_plan(self, plan: Node, parents: Sequence["DatasetBase"] = ()) -> Self:
        return type(self)(plan, parents or [self])

    def _bound(self, fallback_seed: int | None = None) -> Node:
        return (
            prepare(self._plan, self._map_all)
            if fallback_seed is None
            else prepare_nested(self._plan, fallback_seed)
        )

    def _map_all(self, fn: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call `fn` on each tuple of arguments, in the workers."""
        if len(arguments) < 2:
            return [fn(*one) for one in arguments]
        listed = Read(title="parts", payload=Payload(Items(list(arguments))), length=len(arguments))
        work = type(self)(Map(inputs=(listed,), title="indexing", payload=Payload((fn, None))))
        work._address = self._address
        return list(work.iterator())

    def __iter__(self) -> Iterator:
        return self.iterator()

    def as_numpy_iterator(self) -> Iterator:
        return self.iterator()

    def iterator(
        self, epoch: int | None = None, state: Mapping[str, Any] | None = None, strict: bool = True
    ) -> Iterator:
        """Start the next epoch; or the given one, which leaves the count alone; or go on from a state.

        Without `strict`, a mixture's weights may have changed since the state, and datasets been added to it.
        """
        number = None if epoch is None else checks.integer(epoch, "epoch", 0)
        return Iterator(self)._start(self, number, None if state is None else checked(state), strict)

    def _begin(self, epoch: int | None, state: Any, strict: bool) -> tuple[Epoch, Feed]:
        if state and epoch not in (None, state["epoch"]):
            raise PipelineError(
                f"the state is of epoch {state['epoch']}, not {epoch}. Give only one of the two."
            )
        if epoch is not None and not state:
            return self._open(epoch, None, None, strict)
        with self._counter.starting(self._plan, state["epoch"] if state else None) as counted:
            started = self._open(counted.epoch, counted, state, strict)
        for source_state in self._source_states:
            source_state.started += 1
        return started

    def _open(self, number: int, counted: Upcoming | None, state: Any, strict: bool) -> tuple[Epoch, Feed]:
        origin = Origin(self._plan, self._source_states, self._address, self._map_all)

        def attempt() -> tuple[Epoch, Feed]:
            begun = Epoch(origin, number, counted, state, strict)
            return begun, begun.open(begun.start)

        return with_reconnect(options_of(self._plan).get("reconnect", 0), attempt)

    @property
    def _upcoming_epoch(self) -> int:
        return self._counter.upcoming(self._plan).epoch

    @checks.alias("n", "epoch")
    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter` of this dataset, and of each that is derived from it, read this epoch."""
        self._counter.choose(self._plan, checks.integer(epoch, "epoch", 0))

    def peek(self, n: int = 1) -> list[Any]:
        """Return the first `n` elements of the next epoch, without starting it or joining a share."""
        alone = self._with_plan(
            transform(self._plan, lambda node: node.input if isinstance(node, Share) else node)
        )
        with alone.iterator(self._upcoming_epoch) as iterator:
            return list(islice(iterator, checks.integer(n, "peek's n", 0)))

    def apply(self, transformation_func: Callable[[Self], Result]) -> Result:
        return transformation_func(self)

    def cardinality(self) -> int:
        """The number of elements, or INFINITE_CARDINALITY or UNKNOWN_CARDINALITY.

        For files that need an index to tell, this makes one.
        """
        return self._measurable().cardinality

    def _measurable(self) -> Node:
        plan = transform(transform(self._plan, follow_files), partial(with_rank, only_size=True))
        return with_indexes(plan, self._map_all, lambda other: other.cardinality != UNKNOWN)

    def __len__(self) -> int:
        check_steps(plan := self._measurable())  # a framework would skip an epoch of length 0 unread
        if (count := plan.cardinality) < 0:
            why = "is endless" if count == INFINITE else "has a length that only reading it can tell"
            raise TypeError(f"this dataset {why}, so it has no len(). See cardinality().")
        return count

    def __bool__(self) -> bool:
        return True

    @cached_property
    def element_spec(self) -> Any:
        """The elements' structure, with a TensorSpec for each leaf.

        After a function without `output_signature`, this calls a copy of it here on a few real and made-up inputs.
        """
        shield = nullcontext() if has_certain_spec(self._plan) else global_generators_kept()
        with shield, inside_pipeline(variable.snapshot()):
            return inferred_spec_of(transform(self._plan, for_trial)).spec

    @property
    def structure(self) -> Any:
        return self.element_spec

    def explain(self) -> str:
        """Describe the stages that the daemon runs, and the operators that are fused in each, and the rewrites."""
        rewriter = Rewriter(self._plan)
        lines = explain(prepare(self._plan, self._map_all, rewriter=rewriter))
        rewrites = [f"  {name:<32} {', '.join(labels)}" for name, labels in rewriter.applied.items()]
        return "\n".join([*lines, "Rewrites:" if rewrites else "Rewrites: none", *rewrites])

    def fingerprint(self) -> str:
        """A hash of the pipeline's operators, functions and data. It is the same in every process."""
        from feedline.fingerprint import fingerprint

        return fingerprint(self._plan)

    def __repr__(self) -> str:
        return f"<Dataset {self._plan.chain()}>"

    def _repr_html_(self) -> str:
        from feedline.dataset.notebook import as_html

        def known_spec() -> str:
            if "element_spec" in vars(self) or has_certain_spec(self._plan):
                return repr(self.element_spec)
            return "not known yet; element_spec infers it by running a few elements"

        return as_html(self._plan, known_spec)


def has_certain_spec(plan: Node) -> bool:
    """Whether a plan's spec follows from its sources' own, with nothing run and nothing guessed."""
    return not any(
        node.calls_user or (isinstance(node, Read | ReadSplits) and node.user.spec() is None)
        for node in plan.walk()
    )


def _call_site() -> str:
    if stated := stated_site.get():
        return stated
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
