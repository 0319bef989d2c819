"""How many threads a function gets in one worker. Workers apply this themselves, so that it acts within a task."""

from typing import NamedTuple

MOST_THREADS = 256

_GROWTH = 4
_WAITING = 0.4  # a function waits if its process computes for less than this part of the time
_COMPUTING = 0.5  # and computes if that would be so for this part even with one thread
_SHORTEST_WAIT = 0.0005
_ROW_SECONDS, _LONGEST_ROW = 0.1, 4


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    sleeps: float  # voluntary ones: a busy machine also stretches the time, but not by these


def next_threads(threads: int, calls: int, usage: Usage, seconds_alone: float) -> int:
    """`seconds_alone` is how long the quickest of these calls took."""
    sleeps_in_each = usage.sleeps >= calls and usage.seconds * threads > _SHORTEST_WAIT * calls
    if sleeps_in_each and usage.cpu_seconds < _WAITING * usage.seconds:
        return min(MOST_THREADS, _GROWTH * threads) if calls >= threads else threads
    if threads > 1 and usage.cpu_seconds / calls > _COMPUTING * seconds_alone:
        return max(1, threads // _GROWTH)
    return threads


def calls_in_a_row(threads: int, seconds_each: float) -> int:
    """How many calls each thread should make before all meet again. Meeting takes long when they are many."""
    if threads < MOST_THREADS:
        return 1
    return max(1, min(_LONGEST_ROW, int(_ROW_SECONDS / max(seconds_each, _SHORTEST_WAIT))))
