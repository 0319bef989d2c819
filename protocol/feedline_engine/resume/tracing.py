"""The walk from a plan's root, and the rules that need no more than arithmetic and lengths."""

import hashlib
from dataclasses import replace

import numpy as np

from feedline_engine.kinds import Elementwise, Expanding, GroupingByValue, Parallel
from feedline_engine.operators.batching import Batch
from feedline_engine.operators.expanding import Interleave
from feedline_engine.operators.filtering import IgnoreErrors
from feedline_engine.operators.joining import Choose, Concatenate, Mix, Streams, Zip
from feedline_engine.operators.ordering import Repeat, Shuffle, Slice
from feedline_engine.operators.picking import Counted, picked
from feedline_engine.operators.trainers import AMONG_RANKS, Distribute, Share
from feedline_engine.operators.tuning import PassThrough
from feedline_engine.operators.windowing import Window, is_located
from feedline_engine.order.index_set import EVERYTHING, IndexSet
from feedline_engine.order.resume_states import RepeatResumeState, ShareResumeState
from feedline_engine.plan import Node
from feedline_engine.resume import buffering, expanding, joining, ranks
from feedline_engine.resume.operator_states import OperatorState, Place
from feedline_protocol.refs import runs


def is_transparent(node: Node) -> bool:
    """Whether it may come and go without a change to the marks."""
    idle = isinstance(node, Slice) and (node.start, node.stop, node.step) == (0, None, 1)
    return idle or isinstance(node, PassThrough) or (isinstance(node, Share) and node.mode == AMONG_RANKS)


def is_replayed(node: Node) -> bool:
    """Whether resuming reads it from its start: it holds its whole input, or a function's state."""
    if isinstance(node, Parallel):
        return node.sequential or (isinstance(node, GroupingByValue) and not node.saves_grouper)
    return not isinstance(
        node, PassThrough | Share | Slice | Repeat | Shuffle | Zip | Concatenate | Mix | Streams
    )


def trace(node: Node, wanted: IndexSet, place: Place) -> Node:
    """Return a plan of the wanted elements. `wanted` may ask for nothing that an earlier walk did not."""
    if is_located(node):
        return picked(node, wanted)
    if is_transparent(node):
        return (
            _share(node, wanted, place)
            if isinstance(node, Share)
            else replace(node, inputs=(trace(node.input, wanted, place),))
        )
    total = place.total(node)
    if ended := total is not None and wanted.start >= total:
        wanted = wanted.before(total or 0).unstopped()
        place.mark.facts["total"] = total
    made = picked(node, wanted) if is_replayed(node) else _by_kind(node, wanted, place)
    if ended:
        made = picked(made, IndexSet.onward(0, stop=len(wanted.held)))
    return Counted(inputs=(made,), id=node.id, wanted=wanted, address=place.address)


def _by_kind(node: Node, wanted: IndexSet, place: Place) -> Node:
    match node:
        case Distribute():
            return ranks.distribute(node, wanted, place)
        case IgnoreErrors(per_rank=True):
            return ranks.substitutes(node, wanted, place)
        case Elementwise():
            return replace(node, inputs=(place.into().resume(node.input, wanted),), numbering=wanted)
        case Interleave():
            return expanding.interleave(node, wanted, place)
        case Expanding():
            return expanding.expand(node, wanted, place)
        case GroupingByValue():
            return buffering.group_by_value(node, wanted, place)
        case Batch():
            members, _ = runs(wanted.held * node.size, np.full(len(wanted.held), node.size))
            inner = IndexSet(members, wanted.start * node.size)
            return replace(node, inputs=(place.into().resume(node.input, inner),))
        case Window():
            return _window(node, wanted, place)
        case Slice():
            return _slice(node, wanted, place)
        case Shuffle():
            return buffering.shuffle(node, wanted, place)
        case Repeat():
            return _repeat(node, wanted, place)
        case Concatenate():
            return _concatenate(node, wanted, place)
        case Mix():
            return joining.mix(node, wanted, place)
        case Choose():
            return joining.choose(node, wanted, place)
        case Streams():
            return joining.streams(node, wanted, place)
        case Share():
            return _share(node, wanted, place.into())
    assert isinstance(node, Zip)
    return replace(
        node, inputs=tuple(place.into(n).resume(each, wanted) for n, each in enumerate(node.inputs))
    )


def _share(node: Share, wanted: IndexSet, place: Place) -> Node:
    """Readers have one run of rows, whatever their own buffers held."""
    source = place.resume(node.input, IndexSet.spanning(wanted.first, wanted.start))
    begins = (wanted.first, wanted.start, place.mark.save()) if place.opening and wanted.start else ()
    resume_state = ShareResumeState(place.address, hashlib.sha256(repr(begins).encode()).hexdigest())
    return picked(replace(node, inputs=(source,), resume_state=resume_state), wanted.after(wanted.first))


def _window(node: Window, wanted: IndexSet, place: Place) -> Node:
    first = min(wanted.first, max(0, wanted.start - 1))
    seen = (wanted.start - 1) * node.shift + node.span if wanted.start else 0
    source = place.into().resume(node.input, IndexSet.spanning(first * node.shift, seen))
    return picked(replace(node, inputs=(source,)), wanted.after(first))


def _slice(node: Slice, wanted: IndexSet, place: Place) -> Node:
    upcoming = node.start + wanted.start * node.step
    seen = upcoming - node.step + 1 if wanted.start else 0
    source = place.into().resume(node.input, IndexSet(node.start + wanted.held * node.step, seen))
    lead, used = len(wanted.held), place.mark.facts.get("used", 0)
    stop = None if node.stop is None else lead + max(0, node.stop - used - seen)
    return picked(source, IndexSet(np.arange(lead), lead + upcoming - seen, node.step, stop))


def _repeat(node: Repeat, wanted: IndexSet, place: Place) -> Node:
    mark, begun = place.mark, {}
    first = number = mark.facts.get("pass", 0)
    start = mark.facts.get("start", 0)
    while True:
        inner = place.into(number, salted=True)
        total, rest = inner.total(node.input), wanted.after(start)
        if total is None or rest.start <= total or number + 1 == node.times:
            if rest.start or inner.mark.facts or inner.mark.below:
                begun[number] = inner.resume(node.input, rest)
            break
        if begun or rest.first < total:
            begun[number] = inner.resume(node.input, rest.before(total).unstopped())
        else:
            first, mark.facts["pass"], mark.facts["start"] = number + 1, number + 1, start + total
        number, start = number + 1, start + total
    mark.below = {step: below for step, below in mark.below.items() if step >= first}

    def fresh(number: int) -> Node:
        return replace(place, mark=OperatorState()).into(number, salted=True).resume(node.input, EVERYTHING)

    return replace(node, resume_state=RepeatResumeState(first, begun, fresh))


def _concatenate(node: Concatenate, wanted: IndexSet, place: Place) -> Node:
    inputs = []
    for branch, source in enumerate(node.inputs):
        inner = place.into(branch, salted=True)
        total = inner.total(source)
        passed = total is not None and wanted.start > total
        inputs.append(inner.resume(source, wanted.before(total or 0).unstopped() if passed else wanted))
        wanted = wanted.after(total or 0) if passed else EVERYTHING
    return replace(node, inputs=tuple(inputs))
