"""Reading a state: `fitted` runs before a plan is prepared, and `resume_point` after. Neither changes the dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from feedline import fingerprint, variable
from feedline.checkpoint import seeds
from feedline.checkpoint.outline import (
    PYTHON,
    Outline,
    data_digests,
    outline,
    sampled_fingerprints,
    settings_of,
)
from feedline.checkpoint.recording import grouping, refuse_stateless, saved_variable, seed_options
from feedline.checkpoint.states import damaged, mismatch
from feedline_engine.operators.expanding import Filter, FilterHistory
from feedline_engine.operators.joining import InStreams, Mix
from feedline_engine.operators.reading import Read, ReadSplits
from feedline_engine.operators.trainers import Distribute, distribution_of
from feedline_engine.plan import Node, Seeded, transform
from feedline_engine.resume.regrouping import regroup
from feedline_engine.resume.tracing import is_replayed, is_transparent
from feedline_protocol.errors import PipelineError
from feedline_protocol.plain import from_plain

_NOT_STRICT = "Pass strict=False to go on with the new filter."
_EDITS = {
    None: FilterHistory(0),
    "changed": FilterHistory.CHANGED_BEFORE,
    "added": FilterHistory.CHANGED_BEFORE | FilterHistory.ADDED,
}


@dataclass(frozen=True)
class Fit:
    """A plan that has been adapted to a state, and the seeds and Variables that the state brings."""

    plan: Node
    drawn: dict[int, int]  # for each seed that was drawn in this process, the state's
    variables: dict[str, Any]


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise damaged(repr(error)) from error


def fitted(plan: Node, state: dict[str, Any], strict: bool) -> Fit:
    """Check that the state is of this pipeline, and take its seeds and Variables."""
    refuse_stateless(plan)
    distribute = distribution_of(plan)
    if bool(distribute) != ("ranks" in state):
        which = "this one has distribute, and that had none" if distribute else "that had distribute"
        raise mismatch(which, "Start the epoch anew.")
    if (options := seed_options(plan)) != state["options"]:
        raise mismatch(f"it had the options {state['options']}, not {options}")
    with _reporting_damage():
        variables, differ = _variables(state["variables"], strict)
        fitter = _Fitter(strict, state["python"] == PYTHON, differ)
        head = fitter.fit(distribute.input if distribute else plan, state["pipeline"])
        pairs = zip(seeds.drawn_outside_outline(plan), map(seeds.parsed, state["drawn"]), strict=False)
        drawn = fitter.drawn | {own: saved for own, saved in pairs if own and saved}
        return Fit(_with_head(plan, head) if distribute else head, drawn, variables)


def resume_point(prepared: Node, state: dict[str, Any]) -> tuple[Node, int, dict[str, Any]]:
    """Return the plan to run, the position in it to start at, and the operator states there."""
    with _reporting_damage():
        plan = seeds.with_salts(prepared, state["salts"])
        if "ranks" in state and state["ranks"]["grouping"] != grouping(plan):
            plan = transform(plan, _regrouped)
            return plan, 0, regroup(plan, state["marks"], state["ranks"]["progress"])
        if "ranks" in state and state["ranks"]["regrouped"]:
            plan = transform(plan, _regrouped)
        return plan, state["position"], state["marks"]


def _regrouped(node: Node) -> Node:
    return replace(node, regrouped=True) if isinstance(node, Distribute) else node


def _variables(saved: dict[str, Any], strict: bool) -> tuple[dict[str, Any], bool]:
    """Return the Variables to take from a state, and whether any that keeps its present value has changed.

    If it is `strict`, each that the state could not hold must still have the same value.
    """
    present = {} if strict else variable.snapshot()
    differ = any(saved_variable(value) != saved[name] for name, value in present.items() if name in saved)
    saved = {name: plain for name, plain in saved.items() if name not in present}
    values = {}
    for name, plain in saved.items():
        if isinstance(plain, dict) and "unsaved" in plain:
            _check_unsaved_variable(name, plain)
        else:
            values[name] = from_plain(plain)
    return values, differ


def _check_unsaved_variable(name: str, saved: dict[str, Any]) -> None:
    now = fingerprint.sampled_fingerprint(variable.snapshot().get(name))
    if saved.get("content") not in (None, now):
        how = f"Variable({name!r}) has changed, and the state could not hold its {saved['unsaved']}"
        raise mismatch(how, "Assign the value that it had before resuming.")


def _with_head(plan: Node, head: Node) -> Node:
    """Return the plan with `head` as the input of its `distribute`."""
    return replace(plan, inputs=(head if isinstance(plan, Distribute) else _with_head(plan.input, head),))


@dataclass
class _Fitter:
    """Adapts a plan to go on as a state's pipeline would have, or says why it cannot."""

    strict: bool
    same_python: bool
    #: Whether a Variable now has another value, which any filter may read.
    variables_differ: bool = False
    #: For each seed that was drawn in this process, the one that the state has in its place.
    drawn: dict[int, int] = field(default_factory=dict)

    def fit(self, node: Node, saved: Outline, replayed_by: Node | None = None) -> Node:
        """`replayed_by` is a later operator, if any, that resumes by reading its input from the start."""
        if is_transparent(node):
            return replace(node, inputs=(self.fit(node.input, saved, replayed_by),))
        if type(node) is Filter and not self.strict and not node.sequential:
            if self._is_added(node, saved):
                history = FilterHistory.ADDED | FilterHistory.ADDED_NOW
                below = self.fit(node.input, saved, replayed_by)
                return replace(node, inputs=(below,), has_changed=True, history=history)
            if saved["op"] == node.stored_name and (self.variables_differ or self._differs(node, saved)):
                node, saved = replace(node, history=FilterHistory.CHANGED_NOW), saved | {"content": None}
        self._compare(node, saved)
        if isinstance(node, Filter):
            history = node.history | _EDITS[saved.get("edit")]
            node = replace(node, has_changed=bool(history), history=history)
        if isinstance(node, Seeded) and node.drawn and "drawn" in saved:
            self.drawn[node.drawn] = seeds.parsed(saved["drawn"])
        if isinstance(node, ReadSplits):
            return node
        if isinstance(node, Mix):
            return self._fit_mixture(node, saved, replayed_by)
        saved_inputs = saved.get("inputs", ())
        if len(node.inputs) != len(saved_inputs):
            raise mismatch(f"{node.label} has {len(node.inputs)} inputs, and had {len(saved_inputs)}")
        if node.inputs and is_replayed(node) and not isinstance(node, InStreams):
            replayed_by = node
        pairs = zip(node.inputs, saved_inputs, strict=True)
        return replace(node, inputs=tuple(self.fit(each, was, replayed_by) for each, was in pairs))

    def _is_added(self, node: Node, saved: Outline) -> bool:
        """Whether a filter is one more than the state has here, and is not the first of those."""
        extra_filters, below, was = 0, node, saved
        while type(below) is Filter or is_transparent(below):
            if type(below) is Filter:
                extra_filters += 1
            below = below.input
        while was["op"] == Filter.stored_name:
            extra_filters -= 1
            was = was["inputs"][0]
        return extra_filters > 0 and (was is saved or self._differs(node, saved))

    def _compare(self, node: Node, saved: Outline) -> None:
        if saved["op"] != node.stored_name:
            how = f"this one has {node.label} where that had {saved['title']}"
            raise mismatch(how, _NOT_STRICT) if isinstance(node, Filter) else mismatch(how)
        settings = settings_of(node)
        for name in {**saved["settings"], **settings}:
            if (was := saved["settings"].get(name)) != (now := settings.get(name)):
                raise mismatch(f"{node.label} has {name}={now!r:.80}, and had {was!r:.80}")
        if self._differs(node, saved):
            if isinstance(node, Filter):
                raise mismatch(f"the function or values of {node.label} have changed", _NOT_STRICT)
            what = "files or data" if isinstance(node, Read | ReadSplits) else "function or values"
            raise mismatch(
                f"the {what} of {node.label} have changed",
                "If the change leaves the number and order of elements as they were, delete that operator's "
                '"content" in state["pipeline"]. Otherwise undo it, or start the epoch anew.',
            )

    def _differs(self, node: Node, saved: Outline) -> bool:
        if not saved.get("content"):
            return False
        holds_code = not isinstance(node, Read | ReadSplits) or getattr(node, "foreign", False)
        comparable = self.same_python or not holds_code  # Bytecode differs between versions of Python.
        if comparable and set(saved["content"]).isdisjoint(sampled_fingerprints(node)):
            return True
        if "data" not in saved:
            return False
        # An object that had visibly changed in use when the state was taken is judged by its `content` alone.
        sampled, whole = data_digests(node, reread=True)
        return bool(sampled == saved["data"][0] and whole != saved["data"][1])

    def _fit_mixture(self, node: Mix, saved: Outline, replayed_by: Node | None) -> Node:
        """The state's inputs keep their places, whatever their weights are now. New ones come after them."""
        inputs = (*node.inputs, *node.zero_weighted)
        weights = [*node.weights, *(0.0 for _ in node.zero_weighted)]
        order = self._saved_order(node, inputs, saved["inputs"])
        order += [number for number in range(len(node.inputs)) if number not in order]
        weights = [weights[number] for number in order]
        if weights != saved["weights"] and self.strict:
            how = f"{node.label} has the weights {weights}, and had {saved['weights']}"
            raise mismatch(how, "Pass strict=False to go on with the new ones.")
        if weights != saved["weights"] and replayed_by:
            how = f"{node.label} has changed, but {replayed_by.label} resumes by reading it again from its start"
            raise mismatch(how, "Move that operator before the mixture.")
        pairs = zip_longest([inputs[number] for number in order], saved["inputs"])
        fitted = tuple(self.fit(each, was, replayed_by) if was else each for each, was in pairs)
        return replace(node, inputs=fitted, weights=tuple(weights), zero_weighted=())

    def _saved_order(self, node: Mix, inputs: tuple[Node, ...], saved: list[Outline]) -> list[int]:
        """Find each of a state's inputs among a mixture's: by name if all have their own, and else by place."""
        names, wanted = [_name_of(outline(each)) for each in inputs], list(map(_name_of, saved))
        if len(set(wanted)) == len(wanted) and all(name and names.count(name) == 1 for name in wanted):
            return [names.index(name) for name in wanted]
        if not self.strict and (lost := [name for name in wanted if name and name not in names]):
            advice = "To stop reading one, keep it and give it a weight of 0."
            raise mismatch(f"{node.label} has no dataset named {lost[0]!r}", advice)
        if len(inputs) < len(wanted):
            raise mismatch(f"{node.label} has {len(inputs)} datasets, and had {len(wanted)}")
        return list(range(len(wanted)))


def _name_of(described: Outline) -> str | None:
    """Return the name of a dataset's first source, or else of the first operator after it that has one."""
    return next(filter(None, map(_name_of, described.get("inputs", ()))), None) or described.get("name")
