"""Joining the states of ranks that each read their own streams."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

from feedline.checkpoints import states as form
from feedline.checkpoints.outline import bare
from feedline_protocol.errors import PipelineError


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
        return max(one, other, key=lambda marks: marks.get("known", 0))
    return (
        other
        | one
        | {step: _furthest(one[step], other[step]) for step in one if step.isdigit() and step in other}
    )
