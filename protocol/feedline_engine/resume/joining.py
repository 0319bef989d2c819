"""The resume rules of operators that take each element from one of several inputs."""

import logging
from dataclasses import replace
from itertools import chain

import numpy as np

from feedline_engine.operators.joining import Choose, Mix, Streams
from feedline_engine.operators.length_mixing import MixByLength, lengths_in
from feedline_engine.operators.picking import picked
from feedline_engine.order.index_set import NONE, IndexSet
from feedline_engine.order.resume_states import MeasureResumeState, TurnResumeState
from feedline_engine.plan import Node
from feedline_engine.resume.operator_states import OperatorState, StateMismatch, Visit, held_between
from feedline_protocol.errors import PipelineError
from feedline_protocol.hashing import Indices
from feedline_protocol.indices import places

_TURNS_AT_ONCE = 1 << 18
_ENDLESS = np.iinfo(np.int64).max


def mix(node: Mix, wanted: IndexSet, visit: Visit) -> Node:
    """The saved state stays valid when the weights change, and when inputs are added."""
    saved, inner = visit.state.saved, [visit.into(n, salted=True) for n in range(len(node.inputs))]
    counts, totals = np.zeros(len(inner), np.int64), _totals(node.inputs, inner)
    counts[: len(saved.get("counts", ()))] = saved.get("counts", ())
    exhausted = set(saved.get("exhausted", ()))
    turn, made, found = saved.get("turn", 0), int(counts.sum()), []
    while made < wanted.start:
        if node.ends_with(exhausted):
            raise StateMismatch(f"{node.label} has fewer elements than it says")
        turns = np.arange(turn, turn + min(wanted.start - made, _TURNS_AT_ONCE))
        branches = node.draws(turns, exhausted, visit.pass_)
        numbers = _numbered(branches, counts)
        served = int(np.argmax(np.append(numbers >= totals[branches], True)))
        held = held_between(wanted, made, made + served)
        found.append(np.stack([held, branches[held - made], numbers[held - made]]))
        counts += np.bincount(branches[:served], minlength=len(counts))
        exhausted.update(branches[served : served + 1].tolist())
        turn, made = turn + min(served + 1, len(turns)), made + served
    if made:
        saved |= {"turn": turn, "counts": counts, "exhausted": sorted(exhausted)}
    lead, numbers = visit.state.origins(wanted, found)
    inputs = _resumed_inputs(node, inner, lead, numbers, counts.tolist())
    return replace(node, inputs=inputs, resume_state=TurnResumeState(lead, turn, 1, frozenset(exhausted)))


def mix_by_length(node: MixByLength, wanted: IndexSet, visit: Visit) -> Node:
    saved, inner = visit.state.saved, [visit.into(n, salted=True) for n in range(len(node.inputs))]
    counts, tokens, clocks = (
        [*saved.get(name, ()), *[0] * len(inner)][: len(inner)] for name in ("counts", "lengths", "clocks")
    )
    made, found = sum(counts), []
    if made < wanted.start:
        measures = [list(chain.from_iterable(at.state.progress_events)) for at in inner]
        lengths = list(map(lengths_in, measures))
        ended = np.add(counts, list(map(len, lengths))) >= _totals(node.inputs, inner)
        which, times, _ = node.merge(clocks, lengths, ended.tolist())
        which = which[: wanted.start - made]
        if made + len(which) < wanted.start:
            raise StateMismatch(f"{node.label} has fewer elements than it says")
        held = held_between(wanted, made, wanted.start)
        found.append(np.stack([held, which[held - made], _numbered(which, np.array(counts))[held - made]]))
        taken = np.bincount(which, minlength=len(inner)).tolist()
        taken_lengths = [own[:n] for own, n in zip(lengths, taken, strict=True)]
        clocks = node.clocks_after(clocks, taken_lengths, now=int(times[len(which) - 1]))
        for n, at in enumerate(inner):
            counts[n] += taken[n]
            tokens[n] += sum(filter(None, measures[n][: taken[n]]))
            at.state.progress_events = [measures[n][taken[n] :]]
        saved |= {"counts": counts, "lengths": tokens, "clocks": clocks}
    visit.walk.counts[node.id] = tokens
    lead, numbers = visit.state.origins(wanted, found)
    inputs = _resumed_inputs(node, inner, lead, numbers, counts)
    return replace(node, inputs=inputs, resume_state=TurnResumeState(lead, 0, 1, frozenset(), tuple(clocks)))


def _resumed_inputs(
    node: Mix, inner: list[Visit], lead: Indices, numbers: Indices, counts: list[int]
) -> tuple[Node, ...]:
    """Resume each input with its held elements, and then from its count. `lead` says whose each number is."""
    return tuple(
        inner[n].resume(source, IndexSet(numbers[lead == n], counts[n]))
        for n, source in enumerate(node.inputs)
    )


def choose(node: Choose, wanted: IndexSet, visit: Visit) -> Node:
    """Read the held elements' choices again. A bad choice counts as an element of the last input."""
    state, bad = visit.state, len(node.inputs) - 1
    inner = [visit.into(n, salted=True) for n in range(bad + 1)]
    counts = np.array(state.saved.get("counts", [0] * (bad + 1)), np.int64)
    turn, made, found = state.saved.get("turn", 0), int(counts.sum()), []
    held_turns = dict(state.saved.pop("turns", ()))
    if made < wanted.start:
        choices = chain.from_iterable(state.progress_events)
        branches = np.array([bad if choice is None else choice for choice in choices], np.int64)
        numbers = _numbered(branches, counts)
        totals = np.append(_totals(node.inputs[:bad], inner[:bad]), _ENDLESS)
        giving = np.flatnonzero(numbers < totals[branches])[: wanted.start - made]
        if made + len(giving) < wanted.start:
            raise StateMismatch(f"it does not say what {node.label} chose")
        held = held_between(wanted, made, wanted.start)
        found.append(np.stack([held, branches[giving[held - made]], numbers[giving[held - made]]]))
        held_turns |= zip(held.tolist(), (turn + giving[held - made]).tolist(), strict=True)
        counts += np.bincount(branches[giving], minlength=len(counts))
        turn, state.progress_events = turn + int(giving[-1]) + 1, [branches[giving[-1] + 1 :].tolist()]
        state.saved |= {"turn": turn, "counts": counts}
    lead, numbers = state.origins(wanted, found)
    turns = np.array([held_turns[position] for position in wanted.held.tolist()], np.int64)
    if len(turns):
        state.saved["turns"] = np.stack([wanted.held, turns], axis=1)
    asked = [*(IndexSet(numbers[lead == n], int(counts[n])) for n in range(bad)), IndexSet(turns, turn)]
    inputs = (at.resume(source, part) for at, source, part in zip(inner, node.inputs, asked, strict=True))
    return replace(node, inputs=tuple(inputs), resume_state=MeasureResumeState(visit.address, len(turns)))


def streams(node: Streams, wanted: IndexSet, visit: Visit) -> Node:
    """With a step, `wanted` is a rank's share, and leaves out whole streams. Their states stay as they were."""
    count, inputs = len(node.inputs), []
    rounds, lead = np.divmod(wanted.held, count)
    for number, source in enumerate(node.inputs):
        if (number - wanted.start) % wanted.step:
            inputs.append(picked(source, IndexSet.only(NONE)))
            if source.id in visit.walk.edited:  # Only its own rank will know where the change took effect.
                visit.state.children[number] = OperatorState({"outdated": 1})
        else:
            own = IndexSet(rounds[lead == number], -((number - wanted.start) // count))
            inputs.append(_catching_up(source, own, visit.into(number, salted=True)))
    resume_state = TurnResumeState(lead, wanted.start, wanted.step, frozenset())
    return replace(node, inputs=tuple(inputs), resume_state=resume_state)


def _catching_up(node: Node, wanted: IndexSet, visit: Visit) -> Node:
    """A stream that another rank was reading is known only up to an earlier position, so it replays from there."""
    state, known = visit.state, visit.state.saved.get("known", 0)
    if visit.walk.restoring:
        state.resumed_at = wanted.start
    is_edited = node.id in visit.walk.edited and not node.indexed
    if "outdated" in state.saved or (is_edited and known != wanted.start):
        raise PipelineError(
            f"this state does not cover stream {visit.address[-1]}, which cannot be made again, since a filter has "
            "changed. Resume from fl.merge_states of all the ranks' states."
        )
    if node.indexed or known == wanted.start or wanted.start > state.resumed_at:
        if wanted.start:
            state.saved["known"] = wanted.start
        return visit.resume(node, wanted)
    if visit.walk.restoring:
        logging.getLogger("feedline").warning(
            "This state does not cover stream %d, so %d of its elements are made again and dropped. "
            "Resume from fl.merge_states of all the ranks' states to spare that.",
            visit.address[-1],
            wanted.first - known,
        )
    return picked(visit.resume(node, IndexSet.onward(known)), wanted.after(known))


def _totals(inputs: tuple[Node, ...], inner: list[Visit]) -> Indices:
    totals = (visit.total(node) for node, visit in zip(inputs, inner, strict=True))
    return np.array([_ENDLESS if total is None else total for total in totals], np.int64)


def _numbered(branches: Indices, counts: Indices) -> Indices:
    """Return the position in its branch of each turn's element, after `counts` from each branch."""
    numbers = np.empty(len(branches), np.int64)
    for branch, turns in places(branches):
        numbers[turns] = counts[branch] + np.arange(len(turns))
    return numbers
