"""Writing a state, and joining the states of ranks that each read their own streams."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from feedline import fingerprint
from feedline.checkpoint import seeds
from feedline.checkpoint.outline import PYTHON, Outline, data_digests, outline, settings_of
from feedline.checkpoint.states import VERSION, checked, with_checksum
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


@dataclass
class Description:
    """The fields of a state that stay the same through an epoch."""

    fields: dict[str, Any]
    sources: list[tuple[Node, Outline]]  # each source that holds data, with its part of `fields`

    @cached_property
    def as_json(self) -> str:
        """This reads all of the sources' data, so it waits until the first state is asked for."""
        for node, described in self.sources:
            described["data"] = data_digests(node)
        return json.dumps(self.fields)


def description(written: Node, prepared: Node, variables: dict[str, Any], order: int) -> Description:
    """Describe an epoch by its plan as the user wrote it, and as it runs."""
    distribute = distribution_of(written)
    sources: list[tuple[Node, Outline]] = []
    fields = {
        "pipeline": outline(distribute.input if distribute else written, sources),
        "options": seed_options(written),
        "order": order,
        "python": PYTHON,
        "salts": seeds.salts_of(prepared),
        "drawn": [f"{drawn:x}" for drawn in seeds.drawn_outside_outline(written)],
        "variables": {name: saved_variable(value) for name, value in variables.items()},
    }
    return Description(fields, sources)


def state_at(
    prepared: Node, journal: Journal, epoch: int, position: int, over: bool, described: Description
) -> dict[str, Any]:
    operator_states = journal.operator_states(position)
    state: dict[str, Any] = {"feedline_state": VERSION, "epoch": epoch, "position": position}
    state |= {"over": over or journal.is_over(position), "marks": operator_states}
    if distribute := distribution_of(prepared):
        ranks = {"grouping": grouping(prepared), "regrouped": distribute.regrouped}
        state["ranks"] = ranks | {"progress": journal.progress(position)}
    return with_checksum(state | json.loads(described.as_json))  # Parsing gives each state its own copy.


def seed_options(plan: Node) -> dict[str, Any]:
    options = options_of(plan)
    given = {name: options.get(name) for name in ("seed", "seed_globals")}
    return {name: value for name, value in given.items() if value is not None and value is not False}


def grouping(plan: Node) -> list[Any]:
    """List the operators from the root to `distribute`. While they stay the same, positions mean the same."""
    if isinstance(plan, Distribute):
        return [["Distribute", plan.parts, plan.remainder]]
    own = [] if is_transparent(plan) else [[plan.stored_name, settings_of(plan)]]
    return own + grouping(plan.input)


def saved_variable(value: Any) -> Any:
    try:
        return to_plain(value)
    except TypeError:
        return {"unsaved": type(value).__name__, "content": fingerprint.sampled_fingerprint(value)}


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the states that all ranks took at one step into one, from which any number of ranks can resume.

    Use it with `distribute(streams=)` or `Dataset.from_streams`, where each rank follows only its own streams. One
    rank's state gives the same elements, but the other streams are then made again from where it last knew them.

    Args:
        states: The `state_dict()` of every rank, in any order.

    Raises:
        PipelineError: A state is damaged, or the states differ in their pipeline, number of ranks or step.

    Examples:
        >>> streams = Dataset.from_streams(lambda n: Dataset.counter(100 * n), 2)
        >>> ranks = [streams.distribute(rank, 2).iterator(0) for rank in range(2)]
        >>> print(*map(next, ranks))
        0 100
        >>> state = fl.merge_states([rank.state_dict() for rank in ranks])
        >>> alone = streams.distribute(0, 1).iterator(state=state)
        >>> print(next(alone), next(alone))
        1 101
    """
    given = list(states) if isinstance(states, Iterable) and not isinstance(states, Mapping) else []
    if not given:
        raise PipelineError(f"merge_states takes a list with each rank's state, not {states!r:.80}.")
    first, *others = map(checked, given)
    for number, other in enumerate(others, 1):
        if _structure(other["pipeline"]) != _structure(first["pipeline"]) or other["salts"] != first["salts"]:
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
    operator_states = reduce(_furthest, (other["marks"] for other in others), first["marks"])
    return with_checksum(first | {"marks": operator_states})


def _structure(described: Outline) -> Any:
    """Return an outline, less what may differ between the ranks of one run."""
    return described["op"], described["settings"], list(map(_structure, described.get("inputs", ())))


def _furthest(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Merge two trees of operator states. Each stream takes the state of the rank that knows the most of it."""
    if "outdated" in one or "outdated" in other:
        return other if "outdated" in one else one
    if one.get("known", 0) != other.get("known", 0):
        return max(one, other, key=lambda tree: tree.get("known", 0))
    inputs = {key: _furthest(one[key], other[key]) for key in one if key.isdigit() and key in other}
    return other | one | inputs
