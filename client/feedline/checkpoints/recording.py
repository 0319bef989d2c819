"""Writing a state."""

import json
from functools import cached_property
from typing import Any

from feedline.checkpoints import seeds, states
from feedline.checkpoints.outline import PYTHON, Outline, data_digests, outline, settings_of
from feedline_protocol.errors import PipelineError
from feedline_protocol.operators.trainers import Distribute, distribution_of, split_in
from feedline_protocol.operators.tuning import options_of
from feedline_protocol.overtaking import first_relaxed
from feedline_protocol.plain import to_plain
from feedline_protocol.plan import Node
from feedline_protocol.resuming import Journal
from feedline_protocol.resuming.tracing import is_transparent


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
    marks = journal.marks(position)
    state: dict[str, Any] = {"feedline_state": states.VERSION, "epoch": epoch, "position": position}
    state |= {"over": over or journal.is_over(position), "marks": marks}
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
    own = [] if is_transparent(plan) else [[type(plan).__name__, settings_of(plan)]]
    return own + grouping(plan.input)


def _plain_or_noted(value: Any) -> Any:
    try:
        return to_plain(value)
    except TypeError:
        from feedline.fingerprint.likeness import likeness

        return {"unsaved": type(value).__name__, "content": likeness(value)}
