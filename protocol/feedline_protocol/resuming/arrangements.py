"""Resuming an operator that forms groups by value. Its arranger runs again here, on positions in place of rows."""

from dataclasses import replace
from itertools import chain
from numbers import Real

import numpy as np

from feedline_protocol.courses import ArrangerCourse
from feedline_protocol.kinds import Arranging
from feedline_protocol.plan import Node
from feedline_protocol.resuming.marks import Misfit, Place
from feedline_protocol.wanted import Wanted


def arrange(node: Arranging, wanted: Wanted, place: Place) -> Node:
    facts, held = place.mark.facts, set(wanted.held.tolist())
    if place.opening and "notes" in facts:
        _check_notes(node, place)
    if wanted.start > facts.get("made", 0):
        _advance(node, wanted.start, held, place)
    groups = [group for group in facts.pop("groups", ()) if group[0] >= wanted.start or group[0] in held]
    if groups:
        facts["groups"] = groups
    waiting = facts.get("waiting", [])
    needed = sorted({*waiting, *chain.from_iterable(members for _, _, members in groups)})
    numbers = {position: number for number, position in enumerate(needed)}
    course = ArrangerCourse(
        place.address,
        len(needed),
        [([numbers[member] for member in members], number) for _, number, members in groups],
        [numbers[row] for row in waiting],
        facts.get("notes"),
    )
    source = place.into().resume(node.input, Wanted(np.array(needed, np.int64), facts.get("offered", 0)))
    return replace(node, inputs=(source,), course=course)


def _check_notes(node: Arranging, place: Place) -> None:
    """Otherwise the daemon would be the first to read them."""
    facts, arranger = place.mark.facts, node.arranger(place.reading, lambda *_: None)
    pairs = zip(arranger.save()[1], facts["notes"], strict=False)
    if any(isinstance(fresh, Real) and not isinstance(saved, Real) for fresh, saved in pairs):
        raise Misfit(f"the notes of {node.label} are {facts['notes']!r:.80}")
    arranger.restore(list(facts["waiting"]), facts["notes"])


def _advance(node: Arranging, goal: int, held: set[int], place: Place) -> None:
    mark = place.mark
    arranger = node.arranger(place.reading, lambda *_: None)
    if "notes" in mark.facts:
        arranger.restore(mark.facts["waiting"], mark.facts["notes"])
    made, offered, kept = (
        mark.facts.get("made", 0),
        mark.facts.get("offered", 0),
        mark.facts.get("groups", []),
    )
    measures, offer = chain.from_iterable(mark.news), arranger.offer
    while made < goal:
        if (measure := next(measures, measures)) is not measures:
            groups = offer(offered, measure)
            offered += 1
        elif not (groups := arranger.finish()):
            raise Misfit(f"it does not say what {node.label} made of its input")
        for members, number in groups:
            if made >= goal or made in held:
                kept.append([made, number, list(members)])
            made += 1
    waiting, notes = arranger.save()
    mark.facts |= {"made": made, "offered": offered, "groups": kept, "waiting": waiting, "notes": notes}
    mark.news = [list(measures)]
