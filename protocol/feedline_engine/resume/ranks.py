"""Resuming `distribute`. Nothing that it records depends on the rank, so one rank's marks serve all."""

from dataclasses import replace

import numpy as np

from feedline_engine.operators.filtering import IgnoreErrors
from feedline_engine.operators.picking import picked
from feedline_engine.operators.trainers import AMONG_RANKS, Distribute, Share
from feedline_engine.order.index_set import IndexSet
from feedline_engine.order.resume_states import RankResumeState
from feedline_engine.plan import Node
from feedline_engine.resume.operator_states import Place

_LOOK_BACK = 32  # elements among which the last sound one is sought


def distribute(node: Distribute, wanted: IndexSet, place: Place) -> Node:
    """Rounds start at `origin`. Its input has been read up to `reached`, which a former grouping may have passed."""
    facts, inner = place.mark.facts, place.into()
    origin = facts.get("origin", 0)
    first = origin + wanted.first * node.parts
    reached = max(facts.get("reached", 0), origin + wanted.start * node.parts)
    if reached:
        facts["reached"] = reached
    if node.divides_streams:
        held = np.arange(first + node.part, reached, node.parts)
        own = IndexSet(held, first + node.part + len(held) * node.parts, node.parts)
        resumed = replace(node, inputs=(inner.resume(node.input, own),), part=0, parts=1)
    else:
        source = inner.resume(node.input, IndexSet.spanning(first, reached))
        shared = isinstance(node.input, Share) and node.input.mode == AMONG_RANKS
        least = 0 if wanted.start else facts.get("least", 0)
        resume_state = RankResumeState(first, node.input.input if shared else node.input, least)
        resumed = replace(node, inputs=(source,), resume_state=resume_state)
    return picked(resumed, wanted.after(wanted.first))


def substitutes(node: IgnoreErrors, wanted: IndexSet, place: Place) -> Node:
    first = max(0, wanted.first - _LOOK_BACK)
    source = place.into().resume(node.input, IndexSet.spanning(first, wanted.start))
    return picked(replace(node, inputs=(source,), looking_back=(first, wanted.start)), wanted.after(first))
