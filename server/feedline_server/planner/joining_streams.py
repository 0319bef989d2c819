"""Streams with several inputs."""

from collections.abc import Callable

import numpy as np

from feedline_engine.operators.joining import FIRST_TURN, Choose, TakingTurns, Zip
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.refs import Merged, Refs, Stored, Zipped, places
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import Backlog, Stream

_LEAST_REACH = 256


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
        refs = (
            Zipped(self._node.id, tuple(_take(waiting, count) for waiting in self._waiting))
            if count
            else None
        )
        if any(source.ended and not waiting for waiting, source in pairs):
            self.close()
        return refs


class ChainStream(Stream):
    """Each of `count` streams in turn. One is opened when the last has ended."""

    def __init__(self, count: int, open_branch: Callable[[int], Stream], scope: Scope) -> None:
        super().__init__(open_branch(0))
        self._count, self._open_branch, self._scope, self._branch = count, open_branch, scope, 0

    def pull(self, limit: int) -> Refs | None:
        if self.ended:
            return None
        branch, refs = self._branch, self.inputs[0].pull(limit)
        if self.inputs[0].ended:
            self.inputs.pop().close()
            self._branch += 1
            self.ended, self._scope.unfinished = self._branch == self._count, True
            if not self.ended:
                self.inputs.append(self._open_branch(self._branch))
        return refs and Merged(np.full(len(refs), branch), np.arange(len(refs)), {branch: refs})


class _ChoiceStream(Stream):
    """Takes each element from the branch that a sequence of choices names."""

    def __init__(self, node: Choose | TakingTurns, branches: list[Stream], scope: Scope) -> None:
        super().__init__(*branches)
        self._id, self._ends_with, self._scope = node.id, node.ends_with, scope
        self._branches, self._waiting = branches, [Backlog() for _ in branches]
        self._exhausted: set[int] = set()
        self._reach = _LEAST_REACH  # choices to look at: not many more than the branches have been serving

    def _peek(self, limit: int) -> Indices | None:
        """Return the next choices, or None if there are no more. One past the last branch is a bad choice."""
        raise NotImplementedError

    def _advance(self, count: int) -> Refs | None:
        """Use up choices. Return them as references, if they are elements."""
        raise NotImplementedError

    def pull(self, limit: int) -> Refs | None:
        if self.ended or (choices := self._peek(min(limit, self._reach))) is None:
            self.close()
            return None
        served = len(choices)
        for branch, turns in places(choices):
            if branch < len(self._branches) and branch not in self._exhausted:
                self._waiting[branch].fill(self._branches[branch], len(turns))
                if len(self._waiting[branch]) < len(turns):
                    served = min(served, int(turns[len(self._waiting[branch])]))
        self._reach = max(_LEAST_REACH, 4 * served, self._reach // 2)
        kept = np.flatnonzero(~np.isin(choices[:served], list(self._exhausted)))
        blocked = int(choices[served]) if served < len(choices) else None
        found_empty = blocked is not None and self._branches[blocked].ended
        chosen = self._advance(served + found_empty)

        def part(branch: int, turns: Indices) -> Refs:
            if branch < len(self._branches):
                return _take(self._waiting[branch], len(turns))
            assert chosen is not None
            return chosen[kept[turns]]

        refs = Merged.of(choices[kept], part, self._id) if len(kept) else None
        if found_empty and blocked is not None:
            self._exhausted.add(blocked)
            if self._ends_with(self._exhausted):
                self.close()
        self._scope.unfinished |= served > 0 or found_empty
        return refs


class TurnStream(_ChoiceStream):
    def __init__(self, node: TakingTurns, branches: list[Stream], reading: Pass, scope: Scope) -> None:
        super().__init__(node, branches, scope)
        self._node, self._reading, self._resume_state = node, reading, node.resume_state or FIRST_TURN
        self._lead, self._turn = self._resume_state.lead, self._resume_state.turn

    def _peek(self, limit: int) -> Indices | None:
        if len(self._lead):
            return self._lead[:limit]
        self._exhausted |= self._resume_state.exhausted
        if self._ends_with(self._exhausted):
            return None
        turns = self._turn + self._resume_state.step * np.arange(limit)
        return self._node.draws(turns, self._exhausted, self._reading)

    def _advance(self, count: int) -> None:
        if len(self._lead):
            self._lead = self._lead[count:]
        else:
            self._turn += self._resume_state.step * count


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
