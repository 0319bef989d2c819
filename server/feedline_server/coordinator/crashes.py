"""Finding the element that kills workers.

After a death the job runs carefully: workers announce each call. A call that then kills two is given up.
"""

import signal
from collections import Counter

Call = tuple[int, int]  # a node, and an element's key

_DEATHS_IN_ONE_CALL = 2
_DEATHS_OUTSIDE_CALLS = 8  # in a row, with no task finishing in between


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    name = signal.Signals(-status).name if -status in signal.valid_signals() - {*range(32, 128)} else -status
    return f"was killed by {name}" + (", perhaps for lack of memory" if status == -signal.SIGKILL else "")


class CrashLog:
    def __init__(self) -> None:
        self._deaths: Counter[Call | None] = Counter()
        self._given_up: dict[Call, tuple[str, bool]] = {}

    @property
    def poisoned(self) -> tuple[tuple[int, int, str, bool], ...]:
        return tuple((*call, *verdict) for call, verdict in self._given_up.items())

    @property
    def hopeless(self) -> bool:
        return self._deaths[None] >= _DEATHS_OUTSIDE_CALLS

    def record_death(self, call: Call | None, careful: bool, how: str, passing: bool) -> None:
        self._deaths[call] += careful
        if call and self._deaths[call] >= _DEATHS_IN_ONE_CALL:
            self._given_up[call] = f"each worker that tried it died. The last one {how}", passing

    def record_success(self) -> None:
        self._deaths.pop(None, None)
