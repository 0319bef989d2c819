"""Finding the element that kills workers.

After a death the job runs carefully: workers announce each call. A call that goes on killing them is given up.
"""

import signal
from collections import Counter
from typing import NamedTuple

Call = tuple[int, int]  # a node, and an element's key

_STRIKES_FOR_A_CALL = 6
_DEATHS_OUTSIDE_CALLS = 8  # in a row, with no task finishing in between


class Death(NamedTuple):
    report: str
    #: Whether the cause may lie in the machine or the moment rather than in the element.
    passing: bool
    strikes: int

    @classmethod
    def of(cls, status: int, last_words: str, time_out: str | None) -> "Death":
        """A time-out has happened once before its call is known. SIGKILL may have come from outside, by chance."""
        if time_out:
            return cls(time_out, True, _STRIKES_FOR_A_CALL)
        stack = last_words.partition("\nExtension modules:")[0]
        killed = status == -signal.SIGKILL
        return cls(
            f"{describe_exit(status)}.\n{stack}".rstrip(), killed, _STRIKES_FOR_A_CALL // (3 if killed else 2)
        )


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    name = signal.Signals(-status).name if -status in signal.valid_signals() - {*range(32, 128)} else -status
    return f"was killed by {name}" + (", perhaps for lack of memory" if status == -signal.SIGKILL else "")


class CrashLog:
    def __init__(self) -> None:
        self._strikes: Counter[Call] = Counter()
        self._deaths_outside = 0
        self._given_up: dict[Call, tuple[str, bool]] = {}

    @property
    def poisoned(self) -> tuple[tuple[int, int, str, bool], ...]:
        return tuple((*call, *verdict) for call, verdict in self._given_up.items())

    @property
    def hopeless(self) -> bool:
        return self._deaths_outside >= _DEATHS_OUTSIDE_CALLS

    def record_death(self, call: Call | None, careful: bool, death: Death) -> None:
        if call is None:
            self._deaths_outside += careful
            return
        self._strikes[call] += death.strikes
        if self._strikes[call] >= _STRIKES_FOR_A_CALL:
            self._given_up[call] = (
                f"each worker that tried it died. The last one {death.report}",
                death.passing,
            )

    def record_success(self) -> None:
        self._deaths_outside = 0
