"""Reading a state, in two steps: before a plan is prepared, and after. Neither changes the dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from feedline import fingerprint, variable
from feedline.checkpoint import seeds, states
from feedline.checkpoint.outline import PYTHON, Fitter, mismatch
from feedline.checkpoint.recording import grouping, refuse_stateless, saved_variable, seed_options
from feedline_engine.operators.trainers import Distribute, distribution_of
from feedline_engine.plan import Node, transform
from feedline_engine.resume.regrouping import regroup
from feedline_protocol.errors import PipelineError
from feedline_protocol.plain import from_plain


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
        raise states.damaged(repr(error)) from error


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
        fitter = Fitter(strict, state["python"] == PYTHON, differ)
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
        if not (isinstance(plain, dict) and "unsaved" in plain):
            values[name] = from_plain(plain)
        elif plain.get("content") not in (
            None,
            fingerprint.sampled_fingerprint(variable.snapshot().get(name)),
        ):
            how = f"Variable({name!r}) has changed, and the state could not hold its {plain['unsaved']}"
            raise mismatch(how, "Assign the value that it had before resuming.")
    return values, differ


def _with_head(plan: Node, head: Node) -> Node:
    return replace(plan, inputs=(head if isinstance(plan, Distribute) else _with_head(plan.input, head),))
