"""The rules by which two ranks' histories show that they read different epochs.

A rank may be any number of epochs ahead, or read alone, so different epochs at one moment prove nothing.
"""

from dataclasses import dataclass

MOST_ITERATIONS = 32  # A rank's history of one pipeline keeps so many.
_PEEK_STEPS = 8  # An iteration of up to so many steps may be only a peek at the data.
_IN_STEP_CALLS = 3  # After so many collective calls in an iteration, ranks count as training together.


@dataclass
class Iteration:
    """One `iter` of a dataset. Elements are handed on in runs, so only bounds on its steps are known."""

    epoch: int
    chosen: bool  # by `set_epoch` or a state
    least_steps: int = 0
    most_steps: int = 0
    ended: bool = False
    #: Whether the rank has counted on to the next epoch, and not come back to this one.
    left: bool = False
    #: Whether its iterator was still open then.
    was_open: bool = False
    #: Whether the iterator was open, and the rank has taken at most one step of the next epoch.
    may_go_on: bool = False
    #: How many collective calls the process group had made at the first step, and at the last comparison.
    first_call: int = 0
    last_call: int = 0


def find_disagreement(
    rank: int, own: list[Iteration], other_rank: int, others: list[Iteration]
) -> str | None:
    """Say how two ranks' iterations, each in order, show that they are in different epochs."""
    return (
        _left_early(rank, own, other_rank, others)
        or _left_early(other_rank, others, rank, own)
        or _began_apart(rank, own, other_rank, others)
        or _in_step_apart(rank, own, other_rank, others)
    )


def _left_early(rank: int, own: list[Iteration], other_rank: int, others: list[Iteration]) -> str | None:
    """Ranks take equal steps, so one that reads on in an epoch that another has left is an epoch behind it."""
    for staying in _since_last_chosen(own):
        theirs = [each for each in others if each.epoch == staying.epoch]
        has_caught_up = len(theirs) >= sum(each.epoch == staying.epoch for each in own)
        if not has_caught_up or theirs[-1] not in _since_last_chosen(others):
            continue
        if all(_was_left_sooner(each, staying) for each in theirs):
            return (
                f"rank {other_rank} left epoch {staying.epoch} after {theirs[-1].most_steps:,} of its steps and "
                f"began epoch {staying.epoch + 1}, while rank {rank} read on"
            )
    return None


def _was_left_sooner(iteration: Iteration, staying: Iteration) -> bool:
    if not iteration.left or iteration.may_go_on or iteration.chosen != staying.chosen:
        return False
    # A rank that still has its iterator may come back to it, and the others are then only a few steps further.
    margin = _PEEK_STEPS if iteration.was_open and not staying.ended else 0
    return staying.least_steps > iteration.most_steps + margin


def _began_apart(rank: int, own: list[Iteration], other_rank: int, others: list[Iteration]) -> str | None:
    """A rank that is merely ahead has read the other's epoch. If neither has, only one resumed or set its epoch."""
    for one, other in ((own, others), (others, own)):
        is_more_than_a_peek = one and (one[-1].ended or one[-1].least_steps > _PEEK_STEPS)
        if not is_more_than_a_peek or len(other) >= MOST_ITERATIONS:
            return None
        if any(each.epoch == one[-1].epoch for each in other):
            return None
    return f"rank {rank} reads epoch {own[-1].epoch}, and rank {other_rank} reads epoch {others[-1].epoch}"


def _in_step_apart(rank: int, own: list[Iteration], other_rank: int, others: list[Iteration]) -> str | None:
    """Ranks that meet in the same collective calls train together, so neither is merely ahead."""
    if not own or not others or own[-1].first_call != others[-1].first_call:
        return None
    for latest, theirs in ((own[-1], others), (others[-1], own)):
        if latest.last_call - latest.first_call < _IN_STEP_CALLS:
            return None
        for each in theirs:
            is_past = (each.ended or each.left) and each.last_call <= latest.first_call
            if each.epoch == latest.epoch and not is_past:
                return None
    return (
        f"rank {rank} reads epoch {own[-1].epoch} in step with epoch {others[-1].epoch} of rank {other_rank}"
    )


def _since_last_chosen(iterations: list[Iteration]) -> list[Iteration]:
    """`set_epoch` or a resume mends any earlier disagreement, so only later iterations count."""
    last = max((number for number, each in enumerate(iterations) if each.chosen), default=0)
    return iterations[last:]
