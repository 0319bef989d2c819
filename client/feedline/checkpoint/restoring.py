"""Reading a state, in two steps: before a plan is prepared, and after. Neither changes the dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from feedline import variable
from feedline.checkpoint import seeds, states
from feedline.checkpoint.outline import PYTHON, Fitter, misfit
from feedline.checkpoint.recording import grouping, refuse_stateless, seed_options
from feedline_engine.operators.trainers import Distribute, distribution_of
from feedline_engine.plan import Node, transform
from feedline_engine.resume.regrouping import regroup
from feedline_protocol.errors import PipelineError
from feedline_protocol.plain import from_plain


@dataclass(frozen=True)
class Fit:
    plan: Node
    drawn: dict[int, int]  # for each seed that was drawn in this process, the state's
    variables: dict[str, Any]


@contextmanager
def _reading() -> Iterator[None]:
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
        raise misfit(which, "Start the epoch anew.")
    if (options := seed_options(plan)) != state["options"]:
        raise misfit(f"it had the options {state['options']}, not {options}")
    with _reading():
        fitter = Fitter(strict, state["python"] == PYTHON)
        head = fitter.fit(distribute.input if distribute else plan, state["pipeline"])
        loose = zip(seeds.loose_drawn(plan), map(seeds.parsed, state["drawn"]), strict=False)
        drawn = fitter.drawn | {own: saved for own, saved in loose if own and saved}
        return Fit(_with_head(plan, head) if distribute else head, drawn, _variables(state["variables"]))


def placed(prepared: Node, state: dict[str, Any]) -> tuple[Node, int, dict[str, Any]]:
    """Return the plan to run, the position in it to start at, and the marks there."""
    with _reading():
        plan, position, operator_states = (
            seeds.with_salts(prepared, state["salts"]),
            state["position"],
            state["marks"],
        )
        if "ranks" not in state:
            return plan, position, operator_states
        ranks = state["ranks"]
        changed = ranks["grouping"] != grouping(plan)
        if changed or ranks["regrouped"]:
            plan = transform(
                plan, lambda node: replace(node, regrouped=True) if isinstance(node, Distribute) else node
            )
        return (
            (plan, 0, regroup(plan, operator_states, ranks["progress"]))
            if changed
            else (plan, position, operator_states)
        )


def _variables(saved: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for name, plain in saved.items():
        if isinstance(plain, dict) and "unsaved" in plain:
            _check_unchanged(name, plain)
        else:
            values[name] = from_plain(plain)
    return values


def _check_unchanged(name: str, noted: dict[str, str]) -> None:
    """A state could not hold this Variable's value, so the present one must be the same."""
    from feedline.fingerprint.sampled import sampled_fingerprint

    if "content" in noted and noted["content"] != sampled_fingerprint(variable.snapshot().get(name)):
        raise misfit(
            f"Variable({name!r}) has changed, and the state could not hold its {noted['unsaved']}",
            "Assign the value that it had before resuming.",
        )


def _with_head(plan: Node, head: Node) -> Node:
    return replace(plan, inputs=(head if isinstance(plan, Distribute) else _with_head(plan.input, head),))
