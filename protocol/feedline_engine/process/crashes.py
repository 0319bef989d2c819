"""Finding the element that kills workers.

After a death the job runs carefully: workers announce each call. A call that goes on killing them is given up.
"""

import re
import signal
from collections import Counter
from typing import NamedTuple

#: In place of an exit status, for an actor that went with its node or its bridge.
CUT_OFF = -1000
Call = tuple[int, int]  # a node and an element's key, or a DataLoader's batch and a place in it

_STRIKES_FOR_A_CALL = 6
_DEATHS_OUTSIDE_CALLS = 8  # in a row, with no task finishing in between
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)
# One thread in what faulthandler writes.
_THREAD = re.compile(
    r"^(Current thread|Thread|Stack)\b.*\(most recent call first\):\n((?:  .*\n)*)", re.MULTILINE
)
_CALLER = re.compile(r"/feedline_(engine|protocol)/|/feedline/torch/loader/")
_OWN_FRAME = re.compile(r'File ".*/feedline_(protocol|server)/')


class Death(NamedTuple):
    report: str
    #: Whether the cause may lie in the machine or the moment rather than in the element.
    passing: bool
    strikes: int

    @classmethod
    def of(cls, status: int, last_words: str, time_out: str | None) -> "Death":
        """A time-out has happened once before its call is known. A kill may have come from outside, by chance."""
        if time_out:
            return cls(time_out, True, _STRIKES_FOR_A_CALL)
        said = _THREAD.sub("", last_words.partition("\nExtension modules:")[0]).strip()
        report = "\n".join(filter(None, [f"{describe_exit(status)}.", said, users_stack(last_words)]))
        killed = status in _FROM_OUTSIDE
        return cls(report, killed, _STRIKES_FOR_A_CALL // (3 if killed else 2))


def users_stack(dump: str) -> str:
    """The user's frames in faulthandler's output: those of the crashed thread, else of each that is in a call."""
    stacks: list[tuple[str, str]] = []
    for title, text in _THREAD.findall(dump):
        frames = text.splitlines()
        # Frames above ours are the user's only if an operator made the call.
        callers = [n for n, frame in enumerate(frames) if _CALLER.search(frame)]
        if callers or title == "Stack" or (title == "Current thread" and "Fatal Python error" in dump):
            called = frames[: callers[0]] if callers else frames
            shown = [frame for frame in called if not _OWN_FRAME.search(frame)] or frames[:1]
            stacks.append((title if "Fatal Python error" in dump else "", "\n".join(reversed(shown))))
    crashed = [stack for title, stack in stacks if title == "Current thread"]
    return "\n  In another thread:\n".join(crashed or dict.fromkeys(stack for _, stack in stacks))


def describe_exit(status: int) -> str:
    if status == CUT_OFF:
        return "was lost with its Ray node, or with the link to Ray"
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
                f"no worker that tried it came through. The last one {death.report}",
                death.passing,
            )

    def record_success(self) -> None:
        self._deaths_outside = 0
