"""Looks at many files before an epoch: here if that is quick, and otherwise in the workers."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from time import perf_counter
from typing import TypeVar

from feedline.dataset import Dataset
from feedline.debug import runs_in_place
from feedline.io.files import File
from feedline_protocol.errors import PipelineError

Given = TypeVar("Given")
Found = TypeVar("Found")

_AT_ONCE = 16
_WORTH_WORKERS = 0.75  # seconds, which is about what starting them takes
_LONG_ENOUGH_TO_TELL = 0.05  # seconds
_TASK_SECONDS = 0.05


def map_files(fn: Callable[[Given], Found], items: Sequence[Given], waits: bool = False) -> list[Found]:
    """Return `fn` of each item. `fn` must not raise. With `waits`, as for requests, threads make many calls at once."""
    run = partial(_in_threads if waits else _in_turn, fn)
    found = run(items[:_AT_ONCE])  # These pay for imports and connections, so they are not timed.
    first, began = len(found), perf_counter()
    while len(found) < len(items):
        found += run(items[len(found) : len(found) + _AT_ONCE * (1 + len(found) // 256)])
        spent = perf_counter() - began
        each, rest = spent / (len(found) - first), len(items) - len(found)
        if spent > _LONG_ENOUGH_TO_TELL and rest * each > _WORTH_WORKERS and not runs_in_place():
            size = max(_AT_ONCE, int(_TASK_SECONDS / each))
            groups = [(items[start : start + size],) for start in range(len(found), len(items), size)]
            return [*found, *chain.from_iterable(Dataset.range(0)._map_all(run, groups))]
    return found


def read_headers(read: Callable[[File], Found], files: Sequence[File]) -> list[Found]:
    """Return `read` of each file, or raise the first PipelineError that it raises."""
    headers = []
    for header in map_files(partial(_or_error, read), files, waits=files[0].remote):
        if isinstance(header, PipelineError):
            raise header from None
        headers.append(header)
    return headers


def _or_error(read: Callable[[File], Found], file: File) -> Found | PipelineError:
    try:
        return read(file)
    except PipelineError as error:
        return PipelineError(str(error))  # The original's traceback would keep its frames alive.


def _in_turn(fn: Callable[[Given], Found], items: Sequence[Given]) -> list[Found]:
    return list(map(fn, items))


def _in_threads(fn: Callable[[Given], Found], items: Sequence[Given]) -> list[Found]:
    if len(items) < 2:
        return _in_turn(fn, items)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(fn, items))
