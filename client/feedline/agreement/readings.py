"""What a rank has read of a pipeline, and when two ranks' records show that they disagree.

A rank may be any number of epochs ahead, or read alone, so different epochs at one moment prove nothing.
"""

from dataclasses import dataclass

MOST_READINGS = 32  # that a rank keeps of one pipeline
_LOOK = 8  # up to so many steps may be only a look at the data
_IN_STEP = 3  # collective calls within an iteration, from which ranks count as training together


@dataclass
class Reading:
    """One iteration. Elements are handed on in runs, so its number of steps is known only between two bounds."""

    epoch: int
    chosen: bool  # by `set_epoch` or a state
    least_steps: int = 0
    most_steps: int = 0
    ended: bool = False
    #: Whether the rank has counted on to the next epoch, and not come back to this one.
    left: bool = False
    #: Whether its iterator was still open then.
    was_open: bool = False
    #: Whether it was, and the rank has taken at most one step of the next epoch.
    may_go_on: bool = False
    #: How many collective calls the process group had made at its first step, and at the last that was posted.
    first_call: int = 0
    last_call: int = 0

    @property
    def is_more_than_a_look(self) -> bool:
        return self.ended or self.least_steps > _LOOK


def disagreement(rank: int, own: list[Reading], other_rank: int, others: list[Reading]) -> str | None:
    """Say how two ranks' readings, each in order, show that they are in different epochs."""
    return (
        _left_early(rank, own, other_rank, others)
        or _left_early(other_rank, others, rank, own)
        or _began_apart(rank, own, other_rank, others)
        or _in_step_apart(rank, own, other_rank, others)
    )


def _left_early(rank: int, own: list[Reading], other_rank: int, others: list[Reading]) -> str | None:
    """Ranks take equal steps, so one that stays in an epoch for longer than another is beside that one's next."""
    for staying in _since_last_chosen(own):
        theirs = [each for each in others if each.epoch == staying.epoch]
        has_caught_up = len(theirs) >= sum(each.epoch == staying.epoch for each in own)
        if not has_caught_up or theirs[-1] not in _since_last_chosen(others):
            continue
        if all(_was_left_before(each, staying) for each in theirs):
            return (
                f"rank {other_rank} left epoch {staying.epoch} after {theirs[-1].most_steps:,} of its steps and "
                f"began epoch {staying.epoch + 1}, while rank {rank} read on"
            )
    return None


def _was_left_before(reading: Reading, staying: Reading) -> bool:
    if not reading.left or reading.may_go_on or reading.chosen != staying.chosen:
        return False
    # A rank that still has its iterator may come back to it, and the others are then only a few steps further.
    margin = _LOOK if reading.was_open and not staying.ended else 0
    return staying.least_steps > reading.most_steps + margin


def _began_apart(rank: int, own: list[Reading], other_rank: int, others: list[Reading]) -> str | None:
    """A rank that is ahead has been through the other's epoch. Neither has, if only one of them has resumed."""
    for one, other in ((own, others), (others, own)):
        if not one or not one[-1].is_more_than_a_look or len(other) >= MOST_READINGS:
            return None
        if any(each.epoch == one[-1].epoch for each in other):
            return None
    return f"rank {rank} reads epoch {own[-1].epoch}, and rank {other_rank} reads epoch {others[-1].epoch}"


def _in_step_apart(rank: int, own: list[Reading], other_rank: int, others: list[Reading]) -> str | None:
    """Ranks that meet in the same collective calls train together, so neither is merely ahead."""
    if not own or not others or own[-1].first_call != others[-1].first_call:
        return None
    for latest, theirs in ((own[-1], others), (others[-1], own)):
        if latest.last_call - latest.first_call < _IN_STEP:
            return None
        for each in theirs:
            is_past = (each.ended or each.left) and each.last_call <= latest.first_call
            if each.epoch == latest.epoch and not is_past:
                return None
    return (
        f"rank {rank} reads epoch {own[-1].epoch} in step with epoch {others[-1].epoch} of rank {other_rank}"
    )


def _since_last_chosen(readings: list[Reading]) -> list[Reading]:
    """Choosing an epoch puts right whatever was wrong before."""
    return readings[max((number for number, each in enumerate(readings) if each.chosen), default=0) :]
