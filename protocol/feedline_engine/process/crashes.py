"""Finds the element that kills workers, and describes how a worker died.

After a death, a job's workers announce each call. Each further death gives that call strikes, and a call with too
many fails its element.
"""

import re
import signal
from collections import Counter
from typing import NamedTuple

#: The exit status of a Ray actor that was lost with its node or with the Ray driver.
LOST_WITH_NODE = -1000
Call = tuple[int, int]  # This is a node and an element's key, or a DataLoader's batch and a place in it.

_MAX_STRIKES = 6
_MAX_DEATHS_OUTSIDE_CALLS = 8  # The count starts again whenever a task finishes.
_EXTERNAL_KILLS = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)
# This matches one thread's title and stack in faulthandler's output.
_THREAD = re.compile(r"(?m)^(Current thread|Thread|Stack)\b.*\(most recent call first\):\n((?:  .*\n)*)")
_CALLER = re.compile(r"/feedline_(engine|protocol)/|/feedline/torch/loader/")


class Death(NamedTuple):
    report: str
    #: Whether the cause may be transient or local to this machine, rather than the element.
    transient: bool
    strikes: int

    @classmethod
    def of(cls, status: int, stderr: str, timeout_report: str | None) -> "Death":
        """Weigh a death. A call fails after one timeout, two crashes or three kills, which may be by chance."""
        if timeout_report:
            return cls(timeout_report, True, _MAX_STRIKES)
        printed = _THREAD.sub("", stderr.partition("\nExtension modules:")[0]).strip()
        report = "\n".join(filter(None, [f"{describe_exit(status)}.", printed, users_stack(stderr)]))
        killed = status in _EXTERNAL_KILLS
        return cls(report, killed, _MAX_STRIKES // (3 if killed else 2))


def users_stack(dump: str) -> str:
    """Return the user's frames in faulthandler's output: of the crashed thread, or else of each that is in a call."""
    stacks: list[tuple[str, str]] = []
    for title, text in _THREAD.findall(dump):
        frames = text.splitlines()
        # Frames above ours are the user's only if an operator made the call.
        callers = [n for n, frame in enumerate(frames) if _CALLER.search(frame)]
        if callers or title == "Stack" or (title == "Current thread" and "Fatal Python error" in dump):
            called = frames[: callers[0]] if callers else frames
            shown = [frame for frame in called if "/feedline_server/" not in frame] or frames[:1]
            stacks.append((title if "Fatal Python error" in dump else "", "\n".join(reversed(shown))))
    crashed = [stack for title, stack in stacks if title == "Current thread"]
    return "\n  In another thread:\n".join(crashed or dict.fromkeys(stack for _, stack in stacks))


def describe_exit(status: int) -> str:
    if status == LOST_WITH_NODE:
        return "was lost with its Ray node, or with the link to Ray"
    if status >= 0:
        return f"exited with code {status}"
    name = next((each.name for each in signal.Signals if each == -status), -status)
    return f"was killed by {name}" + (", perhaps for lack of memory" if status == -signal.SIGKILL else "")


class CrashLog:
    """Counts the deaths of one job's workers, by the call that each was making."""

    def __init__(self) -> None:
        self._strikes: Counter[Call] = Counter()
        self._deaths_outside = 0
        self._fatal_calls: dict[Call, tuple[str, bool]] = {}

    @property
    def given_up_calls(self) -> tuple[tuple[int, int, str, bool], ...]:
        return tuple((*call, *failure) for call, failure in self._fatal_calls.items())

    @property
    def has_too_many_deaths(self) -> bool:
        return self._deaths_outside >= _MAX_DEATHS_OUTSIDE_CALLS

    def record_death(self, call: Call | None, announcing: bool, death: Death) -> None:
        if call is None:
            self._deaths_outside += announcing
            return
        self._strikes[call] += death.strikes
        if self._strikes[call] >= _MAX_STRIKES:
            reason = f"no worker that tried it survived. The last one {death.report}"
            self._fatal_calls[call] = reason, death.transient

    def record_success(self) -> None:
        self._deaths_outside = 0
