"""Writing a state, and joining the states of ranks that each read their own streams."""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property, reduce
from typing import Any

from feedline.checkpoint import seeds, states
from feedline.checkpoint import states as form
from feedline.checkpoint.outline import PYTHON, Outline, bare, data_digests, outline, settings_of
from feedline_engine.operators.trainers import Distribute, distribution_of, split_in
from feedline_engine.operators.tuning import options_of
from feedline_engine.plan import Node
from feedline_engine.resume import Journal
from feedline_engine.resume.tracing import is_transparent
from feedline_engine.unordered import first_relaxed
from feedline_protocol.errors import PipelineError
from feedline_protocol.plain import to_plain


def refuse_stateless(plan: Node) -> None:
    options = options_of(plan)
    if relaxed := first_relaxed(plan, options):
        raise PipelineError(
            f"{relaxed.label} has deterministic=False, and an unordered pipeline has no state. Remove that setting."
        )
    if not options.get("deterministic", True):
        raise PipelineError("an unordered pipeline has no state. Remove Options(deterministic=False).")
    if split := split_in(plan):
        raise PipelineError(f"{split.label} splits by timing, so it has no state. Use distribute instead.")


class Description:
    """The fields that stay the same through an epoch."""

    def __init__(self, fields: dict[str, Any], sources: list[tuple[Node, Outline]]) -> None:
        self._fields, self._sources = fields, sources

    @cached_property
    def as_json(self) -> str:
        """Each state parses a copy of its own. Only an epoch that is asked for a state reads all of its data."""
        for node, described in self._sources:
            described["data"] = data_digests(node)
        return json.dumps(self._fields)


def description(written: Node, prepared: Node, variables: dict[str, Any]) -> Description:
    distribute = distribution_of(written)
    sources: list[tuple[Node, Outline]] = []
    return Description(
        {
            "pipeline": outline(distribute.input if distribute else written, sources),
            "options": seed_options(written),
            "python": PYTHON,
            "salts": seeds.salts_of(prepared),
            "drawn": [f"{drawn:x}" for drawn in seeds.loose_drawn(written)],
            "variables": {name: _plain_or_noted(value) for name, value in variables.items()},
        },
        sources,
    )


def state_at(
    prepared: Node, journal: Journal, epoch: int, position: int, over: bool, described: Description
) -> dict[str, Any]:
    operator_states = journal.operator_states(position)
    state: dict[str, Any] = {"feedline_state": states.VERSION, "epoch": epoch, "position": position}
    state |= {"over": over or journal.is_over(position), "marks": operator_states}
    if distribute := distribution_of(prepared):
        ranks = {"grouping": grouping(prepared), "regrouped": distribute.regrouped}
        state["ranks"] = ranks | {"progress": journal.progress(position)}
    state.update(json.loads(described.as_json))
    return states.with_checksum(state)


def seed_options(plan: Node) -> dict[str, Any]:
    options = options_of(plan)
    return {
        name: options[name]
        for name in ("seed", "seed_globals")
        if options.get(name) is not None and options[name] is not False
    }


def grouping(plan: Node) -> list[Any]:
    """The operators from the root to `distribute`. While they stay the same, positions mean the same."""
    if isinstance(plan, Distribute):
        return [["Distribute", plan.parts, plan.remainder]]
    own = [] if is_transparent(plan) else [[plan.stored_name, settings_of(plan)]]
    return own + grouping(plan.input)


def _plain_or_noted(value: Any) -> Any:
    try:
        return to_plain(value)
    except TypeError:
        from feedline.fingerprint.sampled import sampled_fingerprint

        return {"unsaved": type(value).__name__, "content": sampled_fingerprint(value)}


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the states that all ranks took at one step into one, from which any number of ranks can resume."""
    if isinstance(states, Mapping) or not isinstance(states, Iterable) or not (given := list(states)):
        raise PipelineError(f"merge_states takes a list with each rank's state, not {states!r:.80}.")
    first, *others = every = list(map(form.checked, given))
    for number, other in enumerate(others, 1):
        if bare(other["pipeline"]) != bare(first["pipeline"]) or other["salts"] != first["salts"]:
            raise PipelineError(f"merge_states: states 0 and {number} are of different pipelines.")
        if other.get("ranks", {}).get("grouping") != first.get("ranks", {}).get("grouping"):
            raise PipelineError(
                f"merge_states: states 0 and {number} are of different numbers of ranks, or of different "
                "operators after distribute. Take them all at one step of one run."
            )
        if any(other.get(name) != first.get(name) for name in ("epoch", "position", "ranks")):
            raise PipelineError(
                f"merge_states: state 0 is at step {first['position']} of epoch {first['epoch']}, and state {number} "
                f"at step {other['position']} of epoch {other['epoch']}. Take them all at one step of one run."
            )
    return form.with_checksum(first | {"marks": reduce(_furthest, (state["marks"] for state in every))})


def _furthest(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    if one.get("known", 0) != other.get("known", 0):
        return max(one, other, key=lambda operator_states: operator_states.get("known", 0))
    return (
        other
        | one
        | {step: _furthest(one[step], other[step]) for step in one if step.isdigit() and step in other}
    )
