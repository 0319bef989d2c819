"""The core of Dataset: its plan, its count of epochs, starting an iterator, and describing itself."""

import os
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self, TypeVar

from feedline import checks, variable
from feedline.checkpoint.states import checked
from feedline.compile.distributing import check_after_distribute, with_rank
from feedline.compile.file_order import follow_files, with_indexes
from feedline.compile.function_copies import for_trial
from feedline.compile.passes import prepare, prepare_nested
from feedline.compile.rewrites import Rewriter
from feedline.feed import Feed
from feedline.iteration.epoch import Epoch, EpochInputs, SourceState, check_steps
from feedline.iteration.epoch_counter import EpochCount, EpochCounter
from feedline.iteration.iterator import Iterator
from feedline.iteration.origins import Origin, origins_after
from feedline.iteration.specs import HasSpec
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
_LONGEST_CELL = 20_000  # characters in one cell of a notebook's table

#: The file and line that errors should name for new operators. Pipeline files set it, having no Python caller.
stated_site: ContextVar[str | None] = ContextVar("stated_site", default=None)


class DatasetBase(HasPlan, HasSpec):
    def __init__(self, plan: Node, parents: Sequence["DatasetBase"] = ()) -> None:
        check_size(plan)
        self._plan = plan
        inherited = dict.fromkeys(state for parent in parents for state in parent._source_states)
        self._source_states: tuple[SourceState, ...] = tuple(inherited) or (SourceState(),)
        if parents and not is_inside_pipeline():  # A function may build a dataset for each element.
            self._counter = EpochCounter([parent._counter for parent in parents])
        self._address: str | None = next((parent._address for parent in parents if parent._address), None)
        self.class_names: list[Any] | None = common_class_names(parents)[0]

    @cached_property
    def _counter(self) -> EpochCounter:
        """A source makes its counter on first use, because windows are many and seldom need one."""
        counter: EpochCounter = vars(self).setdefault("_counter", EpochCounter())  # Threads may race.
        return counter

    @classmethod
    def _make(
        cls, kind: Callable[..., Node], parents: Sequence[Any], title: str, name: str | None, **fields: Any
    ) -> Self:
        """Return a dataset whose plan is a new operator of class `kind`, with the parents' plans as inputs."""
        if name is not None and not isinstance(name, str):
            raise PipelineError(f"the name of {title} must be a string, not {name!r:.80}.")
        inputs = tuple(parent._plan for parent in parents)
        node = kind(
            inputs=inputs, title=title, name=name, site=_call_site(), nonce=secrets.randbits(63), **fields
        )
        last = next(filter(None, map(destination_of, inputs)), None)
        if last and not isinstance(node, WithOptions):
            raise PipelineError(
                f"{node.label} cannot come after {last.label}, which must be last. Move it before."
            )
        check_after_distribute(node)
        return cls(node, parents)

    def _then(self, kind: type[Node], title: str, name: str | None, **fields: Any) -> Self:
        """Return this dataset followed by one more operator. `title` is how errors and `explain` show it."""
        return self._make(kind, [self], title, name, **fields)

    def _with_plan(self, plan: Node, parents: Sequence["DatasetBase"] = ()) -> Self:
        return type(self)(plan, parents or [self])

    def _prepared_plan(self, fallback_seed: int | None = None) -> Node:
        """Return the plan, ready to run. The engine gives a seed for a dataset that a function has returned."""
        if fallback_seed is None:
            return prepare(self._plan, self._map_all)
        return prepare_nested(self._plan, fallback_seed)

    def _map_all(self, fn: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call `fn` on each tuple of arguments, in the workers. Readers build their indexes this way."""
        if len(arguments) < 2:
            return [fn(*one) for one in arguments]
        listed = Read(title="parts", payload=Payload(Items(list(arguments))), length=len(arguments))
        work = type(self)(Map(inputs=(listed,), title="indexing", payload=Payload((fn, None))))
        work._address = self._address
        return list(work.iterator())

    def apply(self, transformation_func: Callable[[Self], Result]) -> Result:
        """Return `transformation_func(dataset)`, so that steps of your own can be chained.

        Args:
            transformation_func: Takes this dataset, and usually returns another.
        """
        return transformation_func(self)

    # Iteration

    def iterator(
        self, epoch: int | None = None, state: Mapping[str, Any] | None = None, strict: bool = True
    ) -> Iterator:
        """Start the next epoch, as `iter(dataset)` does, or a given epoch, or resume from a state.

        Args:
            epoch: The epoch to read. The dataset's own count of epochs is left alone.
            state: What `Iterator.state_dict` returned. The next `iter` then reads the epoch after it.
            strict: False accepts a new or changed `filter`, and a mixture's new weights or datasets. It also keeps each
                Variable's present value. Nothing that was delivered comes again.

        Examples:
            >>> print(*Dataset.range(5).shuffle(seed=7).iterator(epoch=3))
            4 1 0 2 3
        """
        number = checks.optional_integer(epoch, "epoch", 0)
        return Iterator(self)._start(self, number, None if state is None else checked(state), strict)

    def __iter__(self) -> Iterator:
        return self.iterator()

    def as_numpy_iterator(self) -> Iterator:
        """Start the next epoch. This is tf.data's name for `iter(dataset)`."""
        return self.iterator()

    def make_one_shot_iterator(self) -> Iterator:
        """Start the next epoch. This is TensorFlow 1's name for `iter(dataset)`."""
        return self.iterator()

    def make_initializable_iterator(self, shared_name: str | None = None) -> Iterator:
        """Return an iterator that has not started. Each call of its `initializer` starts the next epoch.

        Args:
            shared_name: Accepted for tf.data's sake, and unused.
        """
        return Iterator(self)

    @checks.alias("n", "epoch")
    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter` reads, for this dataset and all that are derived from it.

        Args:
            epoch: The epoch's number, from 0. It may also be given as `n`.
        """
        self._counter.choose(self._plan, checks.integer(epoch, "epoch", 0))

    def peek(self, n: int = 1) -> list[Any]:
        """Return a list of the next epoch's first elements, without counting the epoch or joining a share.

        Args:
            n: How many elements to return, at most.

        Examples:
            >>> Dataset.from_sequence(["a", "b", "c"]).peek(2)
            ['a', 'b']
        """
        unshared = transform(self._plan, lambda node: node.input if isinstance(node, Share) else node)
        with self._with_plan(unshared).iterator(self._upcoming_epoch) as iterator:
            return list(islice(iterator, checks.integer(n, "peek's n", 0)))

    def origins(
        self, step: int, epoch: int | None = None, state: Mapping[str, Any] | None = None
    ) -> list[Origin]:
        """List the source records behind one element, through filters, mixtures, shuffles, packing and batches.

        Nothing is recorded while you train. This runs the pipeline up to that step, as `Iterator.skip` does.

        Args:
            step: The element's number in its epoch, from 0. After `distribute`, it is this rank's.
            epoch: The epoch. The default is that of `state`, or else 0.
            state: A checkpoint from that step or an earlier one, to start from.

        Examples:
            >>> print(*Dataset.range(9, name="digits").shuffle(seed=7).batch(2).origins(step=1), sep="; ")
            digits: index ...; digits: index ...
        """
        saved = None if state is None else checked(state)
        step = checks.integer(step, "origins' step", 0)
        number = _epoch_of(checks.optional_integer(epoch, "epoch", 0), saved) or 0
        first = saved["position"] if saved else 0
        if first > step:
            raise PipelineError(
                f"the state is of step {first:,}, which is after step {step:,}. Give an earlier one."
            )
        # The state's seeds must not reach this dataset's own epochs.
        copies = tuple(
            replace(each, restored_seeds=dict(each.restored_seeds)) for each in self._source_states
        )
        inputs = EpochInputs(self._plan, copies, self._address, self._map_all)
        begun = Epoch(inputs, number, count=None, state=saved, strict=True)
        return origins_after(begun, step - first, step, self._map_all)

    @property
    def _upcoming_epoch(self) -> int:
        return self._counter.upcoming(self._plan).epoch

    def _begin(self, epoch: int | None, state: Any, strict: bool) -> tuple[Epoch, Feed]:
        """Start the given epoch, or that of the state, or else the next."""
        _epoch_of(epoch, state)  # This refuses an epoch that is not the state's.
        inputs = EpochInputs(self._plan, self._source_states, self._address, self._map_all)
        seconds = options_of(self._plan).get("reconnect")
        with_reconnect = partial(self._source_states[0].with_reconnect, seconds)

        def start(number: int, count: EpochCount | None) -> tuple[Epoch, Feed]:
            begun = Epoch(inputs, number, count, state, strict)
            return begun, begun.open(begun.start)

        if epoch is not None and not state:
            return with_reconnect(partial(start, epoch, None))
        with self._counter.starting(self._plan, state["epoch"] if state else None) as count:
            started = with_reconnect(partial(start, count.epoch, count))
        for source_state in self._source_states:
            source_state.epochs_started += 1
        return started

    # Descriptions

    def cardinality(self) -> int:
        """Return the number of elements, or `fl.INFINITE_CARDINALITY` or `fl.UNKNOWN_CARDINALITY`.

        `len(dataset)` is the same number, but raises a `TypeError` in those two cases. Both build an index
        of the files, if the count needs one.
        """
        return self._plan_with_lengths().cardinality

    def __len__(self) -> int:
        plan = self._plan_with_lengths()
        check_steps(plan)  # A framework would skip an epoch of length 0 unread, and never see the error.
        if (count := plan.cardinality) < 0:
            why = "is endless" if count == INFINITE else "has a length that only reading it can tell"
            raise TypeError(f"this dataset {why}, so it has no len(). See cardinality().")
        return count

    def __bool__(self) -> bool:
        return True

    def _plan_with_lengths(self) -> Node:
        plan = transform(transform(self._plan, follow_files), partial(with_rank, only_size=True))
        return with_indexes(plan, self._map_all, lambda other: other.cardinality != UNKNOWN)

    @cached_property
    def element_spec(self) -> Any:
        """The elements' structure, with an `fl.TensorSpec` or `fl.DatasetSpec` for each leaf.

        After a function without `output_signature`, this calls a copy of that function in this process, on a few
        real and made-up inputs.

        Examples:
            >>> Dataset.range(9).map(lambda n: np.zeros((n, 2), np.float32)).padded_batch(4).element_spec
            TensorSpec(shape=(None, None, 2), dtype=float32)
        """
        generators_kept = nullcontext() if has_certain_spec(self._plan) else global_generators_kept()
        with generators_kept, inside_pipeline(variable.snapshot()):
            return inferred_spec_of(transform(self._plan, for_trial)).spec

    @property
    def structure(self) -> Any:
        """Another name for `element_spec`."""
        return self.element_spec

    def explain(self) -> str:
        """Describe the stages that the daemon would run, the operators fused in each, and the rewrites."""
        rewriter = Rewriter(self._plan)
        lines = explain(prepare(self._plan, self._map_all, rewriter=rewriter))
        rewrites = [f"  {name:<32} {', '.join(labels)}" for name, labels in rewriter.applied.items()]
        return "\n".join([*lines, "Rewrites:" if rewrites else "Rewrites: none", *rewrites])

    def fingerprint(self) -> str:
        """Return a hash of the pipeline's operators, functions and data. It is the same in every process."""
        from feedline.fingerprint import fingerprint

        return fingerprint(self._plan)

    def __repr__(self) -> str:
        return f"<Dataset {self._plan.chain()}>"

    def _repr_html_(self) -> str:
        """Return a table for a notebook. This calls no user's function, builds no index and needs no daemon."""
        plan = self._plan
        sizes = {INFINITE: "endless", UNKNOWN: "not known yet; see cardinality()"}

        def known_spec() -> str:
            if "element_spec" in vars(self) or has_certain_spec(plan):
                return repr(self.element_spec)
            return "not known yet; element_spec infers it by running a few elements"

        rows = (
            _html_row("Dataset", plan.chain),
            _html_row("Elements", lambda: sizes.get(plan.cardinality) or f"{plan.cardinality:,}"),
            _html_row("Spec", known_spec),
            _html_row("Stages", lambda: "\n".join(explain(transform(plan, with_rank)))),
        )
        note = (
            "These are the stages as written. <code>explain()</code> shows them after indexing and rewrites."
        )
        return f"<table>{''.join(rows)}</table><p><small>{note}</small></p>"


def _epoch_of(epoch: int | None, state: Any) -> int | None:
    if state and epoch not in (None, state["epoch"]):
        raise PipelineError(f"the state is of epoch {state['epoch']}, not {epoch}. Give only one of the two.")
    return state["epoch"] if state else epoch


def has_certain_spec(plan: Node) -> bool:
    """Whether a plan's spec follows from its sources' own, with nothing run and nothing guessed."""
    return not any(
        node.calls_user or (isinstance(node, Read | ReadSplits) and node.user.spec() is None)
        for node in plan.walk()
    )


def common_class_names(datasets: Iterable[DatasetBase]) -> tuple[list[Any] | None, str | None]:
    """Return the list that names all the datasets' labels, and how two lists conflict. At least one is None.

    A list that is the start of another agrees with it.
    """
    named = [dataset.class_names for dataset in datasets if dataset.class_names is not None]
    if not named:
        return None, None
    longest = max(named, key=len)
    for names in named:
        if names is not longest:
            for label, (one, other) in enumerate(zip(names, longest, strict=False)):
                if one != other:
                    return None, f"label {label} is {one!r:.80} in one and {other!r:.80} in another"
    return longest, None


def _call_site() -> str:
    """Return the file and line of the nearest caller outside Feedline."""
    if stated := stated_site.get():
        return stated
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def _html_row(title: str, describe: Callable[[], str]) -> str:
    from html import escape  # Only notebooks need it.

    try:
        text = describe()
    except Exception as error:  # A broken pipeline must still be shown.
        text = f"not known: {error}"
    text = text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}..."
    style = 'style="text-align: left; vertical-align: top"'
    return f"<tr><th {style}>{title}</th><td {style}><pre>{escape(text)}</pre></td></tr>"
