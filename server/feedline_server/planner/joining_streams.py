"""Streams that read several inputs, or several passes of one."""

from collections.abc import Iterator

import numpy as np

from feedline_engine.operators.joining import FIRST_TURN, Choose, TakingTurns, Zip
from feedline_protocol.hashing import Indices, Pass
from feedline_protocol.indices import places
from feedline_protocol.refs import Merged, Refs, Stored, Zipped
from feedline_server.planner.scope import Scope
from feedline_server.planner.stream import Backlog, OneForOne, Stream

_LEAST_LOOK_AHEAD = 256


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


class BranchStream(OneForOne):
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

    def _peek(self, limit: int) -> Indices | None:
        """Return the next choices, or None if there are no more. A bad choice is one past the last branch."""
        raise NotImplementedError

    def _advance(self, count: int) -> Refs | None:
        """Use up choices. Return them as references, if they are elements."""
        raise NotImplementedError

    def pull(self, limit: int) -> Refs | None:
        if self.ended or (choices := self._peek(min(limit, self._look_ahead))) is None:
            self.close()
            return None
        served = len(choices)
        for branch, turns in places(choices):
            if branch < len(self._branches) and branch not in self._exhausted:
                self._waiting[branch].fill(self._branches[branch], len(turns))
                if len(self._waiting[branch]) < len(turns):
                    served = min(served, int(turns[len(self._waiting[branch])]))
        self._look_ahead = max(_LEAST_LOOK_AHEAD, 4 * served, self._look_ahead // 2)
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
        self._scope.needs_another_pull |= served > 0 or found_empty
        return refs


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
