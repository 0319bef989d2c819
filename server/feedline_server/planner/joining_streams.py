"""Streams that read several inputs, or several passes of one."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

import numpy as np

from feedline_engine.operators.joining import FIRST_TURN, Choose, TakingTurns, Zip
from feedline_engine.operators.length_mixing import MixByLength, lengths_in
from feedline_engine.order.index_set import NONE
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.indices import places
from feedline_protocol.refs import Merged, Refs, Stored, Zipped, join
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import Backlog, OneToOneStream, Stream

_LEAST_LOOK_AHEAD = 256
_FEW_BRANCHES, _FIRST_QUOTA = 8, 4
_FLAT_TURNS = 16  # Many branches of stored rows are merged ahead, by up to so many turns of each.


def _take(backlog: Backlog, count: int) -> Refs:
    refs = backlog.take(count)
    assert refs is not None
    return refs


class ZipStream(Stream):
    def __init__(self, node: Zip, sources: list[Stream]) -> None:
        super().__init__(*sources)
        self._node, self._waiting = node, [Backlog() for _ in sources]

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        pairs = list(zip(self._waiting, self.inputs, strict=True))
        for waiting, source in pairs:
            waiting.fill(source, limit)
        count = min(limit, *map(len, self._waiting))
        parts = tuple(_take(waiting, count) for waiting in self._waiting if count)
        if any(source.ended and not waiting for waiting, source in pairs):
            self.close()
        return Zipped(self._node.id, parts) if count else None


class ChainStream(Stream):
    """Reads streams one after another, and opens each only when the one before has ended.

    Each comes with whether the chain ends if that stream is empty, as an endless repeat must.
    """

    def __init__(self, streams: Iterator[tuple[Stream, bool]], scope: Scope) -> None:
        super().__init__()
        self._streams, self._scope, self._is_last = streams, scope, False
        self._open_next()
        self.gives_stored_rows = any(stream.gives_stored_rows and not stream.ended for stream in self.inputs)

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        refs = self.inputs[0].pull(limit)
        self._is_last &= refs is None
        if self.inputs[0].ended:
            self.inputs.pop().close()
            self._open_next()
            self._scope.needs_another_pull = True
        return refs

    def _open_next(self) -> None:
        if self._is_last or (upcoming := next(self._streams, None)) is None:
            self.ended = True
        else:
            stream, self._is_last = upcoming
            self.inputs.append(stream)


class BranchStream(OneToOneStream):
    """Tags references with their branch, so that those of a concatenation's inputs can be joined."""

    def __init__(self, source: Stream, branch: int) -> None:
        super().__init__(source)
        self._branch = branch

    def made_of(self, refs: Refs, first: int) -> Refs:
        return Merged(np.full(len(refs), self._branch), np.arange(len(refs)), {self._branch: refs})


class _ChoiceStream(Stream):
    """Takes each element from the branch that a sequence of choices names."""

    def __init__(self, node: Choose | TakingTurns, branches: list[Stream], scope: Scope) -> None:
        super().__init__(*branches)
        self._id, self._ends_with, self._scope = node.id, node.ends_with, scope
        self._branches, self._waiting = branches, [Backlog() for _ in branches]
        self._exhausted: set[int] = set()
        self._look_ahead = _LEAST_LOOK_AHEAD  # The choices to look at. It follows what the branches serve.
        self._ready, self._ready_branches, self._is_over = Backlog(), NONE, False
        self._blocked: int | None = None  # the branch that had nothing for its turn
        #: Whether the chosen rows are joined into one run, as `_flat` does.
        self._is_flat = (
            isinstance(node, TakingTurns)
            and len(branches) > _FEW_BRANCHES
            and all(branch.gives_stored_rows for branch in branches)
        )

    def _peek(self, limit: int) -> Indices | None:
        """Return the next choices, or None if there are no more. A bad choice is one past the last branch."""
        raise NotImplementedError

    def _advance(self, count: int) -> Refs | None:
        """Use up choices. Return them as references, if they are elements."""
        raise NotImplementedError

    def pull(self, limit: int) -> Refs | None:
        if not self._ready and not self._is_over and not self._is_still_blocked():
            self._choose(limit)
        refs = self._ready.take(limit)
        if self._is_over and not self._ready:
            self.close()
        if refs is not None and self._is_flat:
            branches, counts = np.unique(self._ready_branches[: len(refs)], return_counts=True)
            self._ready_branches = self._ready_branches[len(refs) :]
            keys = zip(repeat(self._id), branches.tolist())
            self._scope.meter.turns.update(dict(zip(keys, counts.tolist(), strict=True)))
        return refs

    def _is_still_blocked(self) -> bool:
        """Going through many branches is costly, so that waits until the one that had nothing has something."""
        if self._blocked is None or len(self._branches) <= _FEW_BRANCHES:
            return False
        waiting, branch = self._waiting[self._blocked], self._branches[self._blocked]
        waiting.fill(branch, 1)
        return not waiting and not branch.ended

    def _choose(self, limit: int) -> None:
        choices = self._peek(self._look_ahead if self._is_flat else min(limit, self._look_ahead))
        if choices is None:
            self._is_over = True
            return
        served = len(choices)  # The choices are served up to the first whose branch has nothing for it.
        for branch, turns in places(choices):
            if branch < len(self._branches) and branch not in self._exhausted:
                self._waiting[branch].fill(self._branches[branch], len(turns))
                if len(self._waiting[branch]) < len(turns):
                    served = min(served, int(turns[len(self._waiting[branch])]))
        self._look_ahead = max(_LEAST_LOOK_AHEAD, 4 * served, self._look_ahead // 2)
        if self._is_flat:
            self._look_ahead = min(self._look_ahead, max(limit, _FLAT_TURNS * len(self._branches)))
        kept = np.flatnonzero(~np.isin(choices[:served], list(self._exhausted)))
        blocked = int(choices[served]) if served < len(choices) else None
        found_empty = blocked is not None and self._branches[blocked].ended
        chosen = self._advance(served + found_empty)

        def part(branch: int, turns: Indices) -> Refs:
            if branch < len(self._branches):
                return _take(self._waiting[branch], len(turns))
            assert chosen is not None
            return chosen[kept[turns]]

        if len(kept):
            merged = Merged.of(choices[kept], part, self._id)
            self._ready.add(_flat(merged) if self._is_flat else merged)
            self._ready_branches = merged.which
        if len(choices):
            self._blocked = None if found_empty else blocked
        if found_empty and blocked is not None:
            self._exhausted.add(blocked)
            self._is_over = self._ends_with(self._exhausted)
        self._scope.needs_another_pull |= served > 0 or found_empty

    def close(self) -> None:
        super().close()
        self._ready, self._waiting, self._is_over = Backlog(), [], True


def _flat(merged: Merged) -> Refs:
    """Return the same stored rows as one run of references, which costs the same to cut for any number of branches."""
    starts = np.zeros(max(merged.parts) + 1, np.int64)
    starts[list(merged.parts)] = np.cumsum([0, *map(len, merged.parts.values())])[:-1]
    rows = join([replace(part, measures=None) for part in merged.parts.values() if isinstance(part, Stored)])
    return rows[starts[merged.which] + merged.within]


class TurnStream(_ChoiceStream):
    def __init__(self, node: TakingTurns, branches: list[Stream], pass_: Pass, scope: Scope) -> None:
        super().__init__(node, branches, scope)
        self._node, self._pass, self._state = node, pass_, node.resume_state or FIRST_TURN
        self._lead, self._turn = self._state.lead, self._state.turn

    def _peek(self, limit: int) -> Indices | None:
        if len(self._lead):
            return self._lead[:limit]
        self._exhausted |= self._state.exhausted
        if self._ends_with(self._exhausted):
            return None
        turns = self._turn + self._state.step * np.arange(limit)
        return self._node.draws(turns, self._exhausted, self._pass)

    def _advance(self, count: int) -> None:
        if len(self._lead):
            self._lead = self._lead[count:]
        else:
            self._turn += self._state.step * count


class LengthTurnStream(_ChoiceStream):
    def __init__(self, node: MixByLength, branches: list[Stream], scope: Scope) -> None:
        super().__init__(node, branches, scope)
        self._node, self._clocks = node, node.first_clocks()
        self._lead = (node.resume_state or FIRST_TURN).lead
        self._quotas = [_FIRST_QUOTA if weight else 0 for weight in node.weights]  # the rows to have at hand
        self._turns: tuple[Indices, Indices, list[Indices]] = NONE, NONE, []

    def _peek(self, limit: int) -> Indices | None:
        if len(self._lead):
            return self._lead[:limit]
        lengths = []
        for waiting, branch, quota in zip(self._waiting, self._branches, self._quotas, strict=True):
            waiting.fill(branch, quota)
            rows = waiting.peek(len(waiting))
            if isinstance(rows, Stored) and rows.measures is not None:
                lengths.append(lengths_in(rows.measures.tolist()))
            else:
                lengths.append(NONE)
        ended = [branch.ended for branch in self._branches]
        which, times, awaited = self._node.merge(self._clocks, lengths, ended)
        if awaited is not None and len(which) < limit and len(lengths[awaited]) >= self._quotas[awaited]:
            self._quotas[awaited] *= 2
        self._turns, self._blocked = (which, times, lengths), awaited
        return which[:limit] if len(which) or awaited is not None else None

    def _advance(self, count: int) -> None:
        if len(self._lead):
            self._lead = self._lead[count:]
        elif count:
            which, times, lengths = self._turns
            counts = np.bincount(which[:count], minlength=len(lengths))
            taken = [own[:n] for own, n in zip(lengths, counts, strict=True)]
            self._clocks = self._node.clocks_after(self._clocks, taken, int(times[count - 1]))


class ChooseStream(_ChoiceStream):
    def __init__(self, node: Choose, branches: list[Stream], measured: Stream, scope: Scope) -> None:
        super().__init__(node, branches, scope)
        self.inputs.append(measured)
        self._measured, self._choices = measured, Backlog()

    def _peek(self, limit: int) -> Indices | None:
        self._choices.fill(self._measured, limit)
        choices = self._choices.peek(limit)
        if not isinstance(choices, Stored) or choices.measures is None:
            return None if self._measured.ended else np.empty(0, np.int64)
        return np.array([len(self._branches) if choice is None else choice for choice in choices.measures])

    def _advance(self, count: int) -> Refs | None:
        return self._choices.take(count)
