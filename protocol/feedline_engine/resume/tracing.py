"""The walk from a plan's root, the table of resume rules, and the rules that need only arithmetic and lengths."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from feedline_engine.kinds import Elementwise, Expanding, GroupingByValue
from feedline_engine.operators.batching import Batch
from feedline_engine.operators.expanding import Interleave
from feedline_engine.operators.filtering import IgnoreErrors
from feedline_engine.operators.joining import Choose, Concatenate, Mix, Streams, Zip
from feedline_engine.operators.length_mixing import MixByLength, WithLength
from feedline_engine.operators.ordering import BlockShuffle, Reordering, Repeat, Shuffle, Slice
from feedline_engine.operators.picking import Counted, NewFilter, picked
from feedline_engine.operators.trainers import Distribute, Share
from feedline_engine.operators.tuning import PassThrough
from feedline_engine.operators.windowing import Window, is_located
from feedline_engine.order.index_set import EVERYTHING, IndexSet
from feedline_engine.order.resume_states import (
    MeasureResumeState,
    RankResumeState,
    RepeatResumeState,
    ShareResumeState,
)
from feedline_engine.plan import Node
from feedline_engine.resume import buffering, expanding, joining
from feedline_engine.resume.operator_states import OperatorState, Visit, Walk
from feedline_protocol.indices import runs

_LOOK_BACK = 32  # After `distribute`, `ignore_errors` looks this far back for a substitute.


def is_transparent(node: Node) -> bool:
    """Whether adding or removing the operator leaves the operator states unchanged."""
    idle = isinstance(node, Slice) and node.is_prefix and node.stop is None
    return idle or isinstance(node, PassThrough) or (isinstance(node, Share) and node.is_internal)


def is_replayed(node: Node) -> bool:
    """Whether resuming reads the operator from its start and drops what was already given."""
    return not is_transparent(node) and _rule_for(node) is None


def _rule_for(node: Node) -> Callable[[Any, IndexSet, Visit], Node] | None:
    if node.sequential or node.remembers_input:
        return None
    return next((_RULES[kind] for kind in type(node).__mro__ if kind in _RULES), None)


def trace(node: Node, wanted: IndexSet, visit: Visit) -> Node:
    """Return a plan of the wanted elements. `wanted` may ask for nothing that an earlier walk did not."""
    visit.walk.held += len(wanted.held)
    visit.walk.reached[node.id] = wanted.start
    if is_located(node) and node.id not in visit.walk.edited:
        return picked(node, wanted)
    if is_transparent(node):
        if isinstance(node, Share):
            return _share(node, wanted, visit)
        return replace(node, inputs=(trace(node.input, wanted, visit),))
    total = visit.total(node)
    ended = total is not None and wanted.start >= total
    if ended:
        wanted = wanted.before(total or 0).unstopped()
        visit.state.saved["total"] = total
    rule = _rule_for(node)
    made = rule(node, wanted, visit) if rule else picked(node, wanted)
    if ended:
        made = picked(made, IndexSet.onward(0, stop=len(wanted.held)))
    return Counted(inputs=(made,), id=node.id, wanted=wanted, address=visit.address)


def _batch(node: Batch, wanted: IndexSet, visit: Visit) -> Node:
    members, _ = runs(wanted.held * node.size, np.full(len(wanted.held), node.size))
    return visit.with_input(node, IndexSet(members, wanted.start * node.size))


def _with_length(node: WithLength, wanted: IndexSet, visit: Visit) -> Node:
    return visit.with_input(node, wanted, resume_state=MeasureResumeState(visit.address, len(wanted.held)))


def _zip(node: Zip, wanted: IndexSet, visit: Visit) -> Node:
    inputs = (visit.into(number).resume(each, wanted) for number, each in enumerate(node.inputs))
    return replace(node, inputs=tuple(inputs))


def _distribute(node: Distribute, wanted: IndexSet, visit: Visit) -> Node:
    """Nothing that this saves depends on the rank, so one rank's state serves all.

    Rounds start at `origin`. The input has been read up to `reached`, perhaps by another number of ranks.
    """
    saved = visit.state.saved
    origin = saved.get("origin", 0)
    first = origin + wanted.first * node.parts
    reached = max(saved.get("reached", 0), origin + wanted.start * node.parts)
    if reached:
        saved["reached"] = reached
    if node.divides_streams:
        held = np.arange(first + node.part, reached, node.parts)
        own = IndexSet(held, first + node.part + len(held) * node.parts, node.parts)
        resumed = visit.with_input(node, own, part=0, parts=1)
    else:
        is_shared = isinstance(node.input, Share) and node.input.is_internal
        unshared = node.input.input if is_shared else node.input
        resume_state = RankResumeState(first, unshared, 0 if wanted.start else saved.get("least", 0))
        resumed = visit.with_input(node, IndexSet.spanning(first, reached), resume_state=resume_state)
    return picked(resumed, wanted.after(wanted.first))


def _ignore_errors(node: IgnoreErrors, wanted: IndexSet, visit: Visit) -> Node:
    if not node.per_rank:
        return buffering.group_by_value(node, wanted, visit)
    first = max(0, wanted.first - _LOOK_BACK)
    inputs = IndexSet.spanning(first, wanted.start)
    return picked(visit.with_input(node, inputs, looking_back=(first, wanted.start)), wanted.after(first))


def _share(node: Share, wanted: IndexSet, visit: Visit) -> Node:
    """Resume from the first held element, so that all readers want the same consecutive rows."""
    if node.mode == "split" and not visit.walk.restoring:  # Its reader knows nothing of what comes before.
        visit.walk.splits[node.id, visit.address] = wanted
        return node
    source = visit.resume(node.input, IndexSet.spanning(wanted.first, wanted.start))
    begins = (wanted.first, wanted.start, visit.state.save()) if visit.walk.restoring and wanted.start else ()
    resume_state = ShareResumeState(visit.address, hashlib.sha256(repr(begins).encode()).hexdigest())
    return picked(replace(node, inputs=(source,), resume_state=resume_state), wanted.after(wanted.first))


def _window(node: Window, wanted: IndexSet, visit: Visit) -> Node:
    first = min(wanted.first, max(0, wanted.start - 1))
    seen = (wanted.start - 1) * node.shift + node.span if wanted.start else 0
    return picked(visit.with_input(node, IndexSet.spanning(first * node.shift, seen)), wanted.after(first))


def _slice(node: Slice, wanted: IndexSet, visit: Visit) -> Node:
    upcoming = node.start + wanted.start * node.step
    seen = upcoming - node.step + 1 if wanted.start else 0
    source = visit.into().resume(node.input, IndexSet(node.start + wanted.held * node.step, seen))
    lead, used = len(wanted.held), visit.state.saved.get("used", 0)
    stop = None if node.stop is None else lead + max(0, node.stop - used - seen)
    return picked(source, IndexSet(np.arange(lead), lead + upcoming - seen, node.step, stop))


def _repeat(node: Repeat, wanted: IndexSet, visit: Visit) -> Node:
    state, begun = visit.state, {}
    first = number = state.saved.get("pass", 0)
    start = state.saved.get("start", 0)
    while True:
        inner = visit.into(number, salted=True)
        total, rest = inner.total(node.input), wanted.after(start)
        if total is None or rest.start <= total or number + 1 == node.times:
            if rest.start or inner.state.saved or inner.state.children:
                begun[number] = inner.resume(node.input, rest)
            break
        if begun or rest.first < total:
            begun[number] = inner.resume(node.input, rest.before(total).unstopped())
        else:
            first = number + 1
            state.saved |= {"pass": first, "start": start + total}
        number, start = number + 1, start + total
    visit.walk.counts[node.id] = number
    state.children = {step: children for step, children in state.children.items() if step >= first}

    def fresh(number: int) -> Node:
        apart = replace(visit, state=OperatorState(), walk=Walk(trace, visit.walk.restoring))
        return apart.into(number, salted=True).resume(node.input, EVERYTHING)

    return replace(node, resume_state=RepeatResumeState(first, begun, fresh))


def _concatenate(node: Concatenate, wanted: IndexSet, visit: Visit) -> Node:
    inputs = []
    for branch, source in enumerate(node.inputs):
        inner = visit.into(branch, salted=True)
        total = inner.total(source)
        if total is not None and wanted.start > total:
            own, wanted = wanted.before(total).unstopped(), wanted.after(total)
        else:
            own, wanted = wanted, EVERYTHING
        inputs.append(inner.resume(source, own))
    return replace(node, inputs=tuple(inputs))


#: Each rule returns a plan that makes only the wanted elements. An operator takes the rule of its nearest base
#: class. One without a rule is replayed, which is correct but slow.
_RULES: dict[type[Node], Callable[[Any, IndexSet, Visit], Node]] = {
    Elementwise: lambda node, wanted, visit: visit.with_input(node, wanted, numbering=wanted),
    Expanding: expanding.expand,
    GroupingByValue: buffering.group_by_value,
    Reordering: buffering.reorder,
    Batch: _batch,
    BlockShuffle: buffering.block_shuffle,
    Choose: joining.choose,
    Concatenate: _concatenate,
    Distribute: _distribute,
    IgnoreErrors: _ignore_errors,
    Interleave: expanding.interleave,
    Mix: joining.mix,
    MixByLength: joining.mix_by_length,
    NewFilter: expanding.new_filter,
    Repeat: _repeat,
    Share: lambda node, wanted, visit: _share(node, wanted, visit.into()),
    Shuffle: buffering.shuffle,
    Slice: _slice,
    Streams: joining.streams,
    Window: _window,
    WithLength: _with_length,
    Zip: _zip,
}
